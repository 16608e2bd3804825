/* Performs each store operation on a file or a device, with blocking system calls. */
#include "base/base.h"
#include "store/file/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int check_length(const struct file_target *target)
{
    int64_t length = file_length(target->fd, target->device);
    if (length < 0)
        return (int)length;
    return (uint64_t)length < target->size_bytes ? STORE_SHRUNK : 0;
}

/*
 * Checks an operation before it is performed. If somebody has cut the file short, a read notices that by itself,
 * but the others must look. A write would grow the file again, and the lost part would then read as zeroes. A flush
 * would report bytes as durable that are gone.
 */
static int check(const struct file_target *target, const struct store_io *io)
{
    if (io->offset > target->size_bytes || io->length > target->size_bytes - io->offset)
        return -EINVAL;
    if ((io->op == STORE_READ || io->op == STORE_WRITE) && io->segment_count > STORE_MAX_SEGMENTS)
        return -EINVAL;
    if (target->read_only && store_op_changes(io->op))
        return -EROFS;
    return io->op == STORE_READ ? 0 : check_length(target);
}

bool file_is_direct_transfer(const struct file_target *target, const struct store_io *io)
{
    return (io->op == STORE_READ || io->op == STORE_WRITE) && io->offset + io->length <= target->direct_bytes &&
           check(target, io) == 0;
}

/* Fills `part` with the segments that hold the operation's bytes from `start` to `end`, and returns their count. */
static int slice(const struct store_io *io, uint64_t start, uint64_t end, struct iovec *part)
{
    int count = 0;
    uint64_t position = 0;
    for (int i = 0; i < io->segment_count; position += io->segments[i++].iov_len) {
        uint64_t from = MAX(start, position);
        uint64_t to = MIN(end, position + io->segments[i].iov_len);
        if (from < to)
            part[count++] = (struct iovec){(char *)io->segments[i].iov_base + (from - position), to - from};
    }
    return count;
}

struct transfer_mode {
    int fd, write_flags;
    uint32_t alignment; /* a short transfer carries on from a multiple of this */
};

static int move_bytes(const struct store_io *io, struct transfer_mode mode, uint64_t start, uint64_t end)
{
    while (start < end) {
        struct iovec part[STORE_MAX_SEGMENTS];
        int count = slice(io, start, end, part);
        off_t offset = (off_t)(io->offset + start);
        ssize_t moved =
            TEMP_FAILURE_RETRY(io->op == STORE_READ ? preadv(mode.fd, part, count, offset)
                                                    : pwritev2(mode.fd, part, count, offset, mode.write_flags));
        if (moved < 0)
            return -errno;
        if (moved < (ssize_t)mode.alignment)
            return -EIO;
        start += round_down((uint64_t)moved, mode.alignment);
    }
    return 0;
}

/*
 * A buffered write waits for the device, as a direct one does. Otherwise the flusher would pace itself by the speed of
 * RAM, and the page cache would fill with dirty pages that no budget counts.
 */
static int move_buffered(const struct file_target *target, const struct store_io *io, uint64_t start)
{
    /* A flush syncs only `fd`, so the tail, which goes through the other description, makes itself durable. */
    struct transfer_mode mode = target->direct ? (struct transfer_mode){target->cached_fd, RWF_DSYNC, 1}
                                               : (struct transfer_mode){target->fd, 0, 1};
    int error = move_bytes(io, mode, start, io->length);

    off_t first = (off_t)round_down(io->offset + start, target->page_bytes);
    off_t length = (off_t)round_up(io->offset + io->length, target->page_bytes) - first;
    unsigned write_and_wait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (!error && io->op == STORE_WRITE && sync_file_range(target->cached_fd, first, length, write_and_wait) < 0)
        error = -errno;
    (void)posix_fadvise(target->cached_fd, first, length, POSIX_FADV_DONTNEED);
    return error;
}

static int transfer(const struct file_target *target, const struct store_io *io, uint64_t done_bytes)
{
    uint64_t direct_end = clamp(target->direct_bytes, io->offset, io->offset + io->length) - io->offset;
    struct transfer_mode direct = {target->fd, 0, target->block_bytes};
    int error = move_bytes(io, direct, round_down(done_bytes, target->block_bytes), direct_end);
    if (!error && direct_end < io->length)
        error = move_buffered(target, io, direct_end);
    return error == -EIO && check_length(target) == STORE_SHRUNK ? STORE_SHRUNK : error;
}

static int allocate(const struct file_target *target, const struct store_io *io, int mode)
{
    if (TEMP_FAILURE_RETRY(fallocate(target->fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)io->offset, (off_t)io->length)) ==
        0)
        return 0;
    /* Some file systems say EINVAL for a mode that they lack, or for a range that is not whole blocks of theirs. */
    return errno == EINVAL || errno == ENOSYS ? -EOPNOTSUPP : -errno;
}

static int zero(const struct file_target *target, const struct store_io *io)
{
    /* The kernel would write the zeroes itself, unpaced and for as long as it takes. The caller does that better. */
    if (target->device && !target->offloads_zeroes)
        return -EOPNOTSUPP;
    bool keep_allocated = io->keep_allocated || target->keeps_allocated;
    int error = keep_allocated ? -EOPNOTSUPP : allocate(target, io, FALLOC_FL_PUNCH_HOLE);
    return error == -EOPNOTSUPP ? allocate(target, io, FALLOC_FL_ZERO_RANGE) : error;
}

static int trim(const struct file_target *target, const struct store_io *io)
{
    if (target->keeps_allocated)
        return -EOPNOTSUPP;
    if (!target->device)
        return allocate(target, io, FALLOC_FL_PUNCH_HOLE);
    uint64_t range[2] = {io->offset, io->length};
    if (ioctl(target->fd, BLKDISCARD, range) == 0)
        return 0;
    return errno == EINVAL ? -EOPNOTSUPP : -errno;
}

/* The name is checked last, so that the flush fails if the file was deleted during a long fdatasync. */
static int flush(const struct file_target *target)
{
    if (target->read_only)
        return 0;
    return fdatasync(target->fd) < 0 ? -errno : file_target_permanent_error(target);
}

static int find_extent(const struct file_target *target, struct store_io *io)
{
    if (target->device)
        return -EOPNOTSUPP;
    off_t start = (off_t)io->offset;
    off_t data = lseek(target->fd, start, SEEK_DATA);
    if (data < 0 && errno != ENXIO)
        return errno == EINVAL ? -EOPNOTSUPP : -errno;
    if (data < 0) {
        /* No data from here on: either a hole to the end, or the end has just moved. */
        io->extent = (struct extent){io->length, EXTENT_HOLE | EXTENT_ZERO};
        return check_length(target);
    }
    if (data > start) {
        io->extent = (struct extent){MIN(io->length, (uint64_t)(data - start)), EXTENT_HOLE | EXTENT_ZERO};
        return 0;
    }
    /* A hole may have been punched right here between the two calls. Calling it data is always safe. */
    off_t hole = lseek(target->fd, start, SEEK_HOLE);
    io->extent = (struct extent){hole > start ? MIN(io->length, (uint64_t)(hole - start)) : io->length, 0};
    return 0;
}

int file_perform(const struct file_target *target, struct store_io *io, uint64_t done_bytes)
{
    int error = check(target, io);
    if (error)
        return error;
    switch (io->op) {
    case STORE_READ:
    case STORE_WRITE:
        return transfer(target, io, done_bytes);
    case STORE_ZERO:
        return zero(target, io);
    case STORE_TRIM:
        return trim(target, io);
    case STORE_FLUSH:
        return flush(target);
    case STORE_EXTENT:
        return find_extent(target, io);
    }
    return -EINVAL;
}

/* The room comes before the length, so that a file for which there is no room stays as it was. */
static int lengthen(const struct file_target *target, off_t length, off_t wanted)
{
    bool lacks_room = target->keeps_allocated &&
                      TEMP_FAILURE_RETRY(fallocate(target->fd, FALLOC_FL_KEEP_SIZE, length, wanted - length)) < 0 &&
                      errno != EOPNOTSUPP;
    if (!lacks_room && ftruncate(target->fd, wanted) == 0)
        return 0;
    int error = -errno;
    if (target->keeps_allocated)
        (void)!ftruncate(target->fd, length); /* frees the room that was taken beyond the end */
    return error;
}

int file_extend(const struct file_target *target, uint64_t size_bytes)
{
    int64_t length = file_length(target->fd, target->device);
    if (length < 0)
        return (int)length;
    /* If a file that was cut short grew again, the lost part would read as zeroes. */
    if ((uint64_t)length < target->size_bytes)
        return STORE_SHRUNK;
    bool is_short = (uint64_t)length < size_bytes;
    if (target->device)
        return is_short ? STORE_TOO_SMALL : 0;
    int error = is_short ? lengthen(target, length, (off_t)size_bytes) : 0;
    /* A sync of the other description hides no lost write from the next flush. */
    if (!error && fsync(target->cached_fd) < 0)
        error = -errno;
    return error ? error : file_target_permanent_error(target);
}
