/* virtio-blk: what the device says of itself, and how a chain of buffers becomes a disk request. */
#include "export/vhost/virtio.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    SECTOR_SHIFT = 9,
    PAGE_BYTES = 4096,
    OFFERED_SEGMENTS = 126,     /* with a header and a status, they fill QEMU's default ring of 128 */
    MAX_ZERO_SECTORS = 1 << 22, /* 2 GiB */
    UNSUPPORTED = -ENOSYS,      /* unlike EOPNOTSUPP, no store fails with it */
    /* Buffers may overlap, so even a small guest can ask for 4 GiB at once. Linux stays below this unless tuned. */
    BULK_BYTES = 2 << 20,
};

void vhost_block_init(struct vhost_block *block, struct disk *disk, const char *name, uint32_t logical_bytes)
{
    *block = (struct vhost_block){.disk = disk, .logical_bytes = logical_bytes};
    memcpy(block->serial, name, strnlen(name, sizeof block->serial));
}

/* Only whole sectors count: the bytes of a last, partial sector are out of the guest's reach. The count may grow. */
static uint64_t count_sectors(const struct vhost_block *block)
{
    return disk_size(block->disk) >> SECTOR_SHIFT;
}

uint64_t vhost_block_features(const struct vhost_block *block)
{
    uint64_t always = FEATURE(VIRTIO_BLK_F_SEG_MAX) | FEATURE(VIRTIO_BLK_F_BLK_SIZE) | FEATURE(VIRTIO_BLK_F_TOPOLOGY) |
                      FEATURE(VIRTIO_BLK_F_MQ) | FEATURE(VIRTIO_BLK_F_FLUSH) | FEATURE(VIRTIO_BLK_F_CONFIG_WCE);
    if (disk_is_read_only(block->disk))
        return always | FEATURE(VIRTIO_BLK_F_RO);
    return always | FEATURE(VIRTIO_BLK_F_DISCARD) | FEATURE(VIRTIO_BLK_F_WRITE_ZEROES);
}

struct virtio_blk_config vhost_block_config(const struct vhost_block *block, bool write_back)
{
    /* The topology counts in logical blocks, and all else in sectors of 512 bytes. */
    uint16_t blocks_per_page = (uint16_t)(PAGE_BYTES / block->logical_bytes);
    return (struct virtio_blk_config){
        .capacity = htole64(count_sectors(block)),
        .seg_max = htole32(OFFERED_SEGMENTS),
        .blk_size = htole32(block->logical_bytes),
        .physical_block_exp = (uint8_t)__builtin_ctz(blocks_per_page),
        .min_io_size = htole16(blocks_per_page),
        .wce = write_back,
        .num_queues = htole16(VHOST_MAX_QUEUES),
        .max_discard_sectors = htole32(MAX_ZERO_SECTORS),
        .max_discard_seg = htole32(1),
        .discard_sector_alignment = htole32(PAGE_BYTES >> SECTOR_SHIFT),
        .max_write_zeroes_sectors = htole32(MAX_ZERO_SECTORS),
        .max_write_zeroes_seg = htole32(1),
        .write_zeroes_may_unmap = 1,
    };
}

/* What is left of a chain, as one run of bytes: descriptors may divide a request anywhere. */
struct body {
    struct iovec *next, *end;
    uint64_t readable_bytes, writable_bytes; /* without the status */
};

static struct iovec advance(struct body *body, size_t length)
{
    struct iovec part = {body->next->iov_base, MIN(length, body->next->iov_len)};
    *body->next = (struct iovec){(char *)part.iov_base + part.iov_len, body->next->iov_len - part.iov_len};
    if (body->next->iov_len == 0)
        body->next++;
    return part;
}

static bool take(struct body *body, void *to, size_t length)
{
    if (body->readable_bytes < length)
        return false;
    body->readable_bytes -= length;
    for (size_t done = 0; done < length;) {
        struct iovec part = advance(body, length - done);
        memcpy((char *)to + done, part.iov_base, part.iov_len);
        done += part.iov_len;
    }
    atomic_signal_fence(memory_order_seq_cst); /* or the compiler could fetch a field again after it was checked */
    return true;
}

static int set_range(const struct vhost_block *block, struct disk_request *request, uint64_t sector, uint64_t sectors)
{
    uint64_t capacity = count_sectors(block);
    if (sector > capacity || sectors > capacity - sector)
        return -EINVAL;
    request->offset = sector << SECTOR_SHIFT;
    request->length = sectors << SECTOR_SHIFT;
    return 0;
}

static int decode_transfer(const struct vhost_block *block, const struct body *body, uint64_t sector,
                           struct vhost_block_request *request)
{
    bool reads = request->disk.op == DISK_READ;
    uint64_t length = reads ? body->writable_bytes : body->readable_bytes;
    if ((reads ? body->readable_bytes : body->writable_bytes) || length % (1 << SECTOR_SHIFT) || length >= UINT32_MAX)
        return -EINVAL;
    size_t list_bytes = (size_t)(body->end - body->next) * sizeof *body->next;
    struct iovec *segments = list_bytes <= sizeof request->few_segments ? request->few_segments : malloc(list_bytes);
    if (!segments)
        return -ENOMEM;
    request->disk.segments = memcpy(segments, body->next, list_bytes);
    request->data_bytes = (uint32_t)body->writable_bytes;
    if (length > BULK_BYTES)
        request->disk.flags |= DISK_BULK;
    return set_range(block, &request->disk, sector, length >> SECTOR_SHIFT);
}

static int decode_zeroing(const struct vhost_block *block, struct body *body, struct disk_request *request)
{
    struct virtio_blk_discard_write_zeroes range;
    if (!take(body, &range, sizeof range))
        return -EINVAL;
    uint32_t flags = le32toh(range.flags), known = request->op == DISK_ZERO ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;
    if (body->readable_bytes || flags & ~known)
        return UNSUPPORTED;
    if (request->op == DISK_ZERO && !flags)
        request->flags |= DISK_NO_HOLE;
    uint32_t sectors = le32toh(range.num_sectors);
    return sectors > MAX_ZERO_SECTORS ? -EINVAL : set_range(block, request, le64toh(range.sector), sectors);
}

static int give_serial(const struct vhost_block *block, struct body *body, struct vhost_block_request *request)
{
    if (body->readable_bytes)
        return -EINVAL;
    request->data_bytes = (uint32_t)MIN(body->writable_bytes, sizeof block->serial);
    for (size_t done = 0; done < request->data_bytes;) {
        struct iovec part = advance(body, request->data_bytes - done);
        memcpy(part.iov_base, block->serial + done, part.iov_len);
        done += part.iov_len;
    }
    return 0;
}

static int decode_for_disk(const struct vhost_block *block, const struct virtio_blk_outhdr *header, struct body *body,
                           struct vhost_block_request *request)
{
    uint32_t type = le32toh(header->type);
    if (type != VIRTIO_BLK_T_IN && atomic_load_explicit(&block->write_through, memory_order_relaxed))
        request->disk.flags = DISK_FUA;
    switch (type) {
    case VIRTIO_BLK_T_IN:
    case VIRTIO_BLK_T_OUT:
        request->disk.op = type == VIRTIO_BLK_T_IN ? DISK_READ : DISK_WRITE;
        return decode_transfer(block, body, le64toh(header->sector), request);
    case VIRTIO_BLK_T_DISCARD:
    case VIRTIO_BLK_T_WRITE_ZEROES:
        request->disk.op = type == VIRTIO_BLK_T_DISCARD ? DISK_TRIM : DISK_ZERO;
        return decode_zeroing(block, body, &request->disk);
    case VIRTIO_BLK_T_FLUSH:
        request->disk.op = DISK_FLUSH;
        return 0;
    default:
        return UNSUPPORTED;
    }
}

bool vhost_block_decode(const struct vhost_block *block, struct vhost_chain *chain, struct vhost_block_request *request)
{
    *request = (struct vhost_block_request){.disk.error = -EINVAL, .status = chain->last_writable};
    struct body body = {chain->segments, chain->segments + chain->segment_count, chain->readable_bytes,
                        chain->writable_bytes - 1};
    struct virtio_blk_outhdr header;
    if (chain->incomplete || !take(&body, &header, sizeof header))
        return false;
    if (le32toh(header.type) == VIRTIO_BLK_T_GET_ID) {
        request->disk.error = give_serial(block, &body, request);
        return false;
    }
    request->disk.error = decode_for_disk(block, &header, &body, request);
    return !request->disk.error;
}

uint32_t vhost_block_answer(const struct vhost_block_request *request)
{
    int error = request->disk.error;
    if (error) {
        *request->status = error == UNSUPPORTED ? VIRTIO_BLK_S_UNSUPP : VIRTIO_BLK_S_IOERR;
        return 1;
    }
    *request->status = VIRTIO_BLK_S_OK;
    return request->data_bytes + 1;
}

void vhost_block_release(struct vhost_block_request *request)
{
    if (request->disk.segments != request->few_segments)
        free((void *)request->disk.segments);
    request->disk.segments = NULL;
}
