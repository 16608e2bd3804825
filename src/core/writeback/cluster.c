/* Merging neighbouring frames into one write. Neighbours are those on the member, so a stripe's pieces merge too. */
#include "core/writeback/flusher.h"
#include "core/writeback/writeback.h"

uint32_t flusher_unsent_frame(const struct device *device, uint64_t member_page)
{
    const struct writeback *writeback = device->writeback;
    const struct layout *layout = writeback->config.layout;
    if (member_page * FRAME_BYTES >= layout->member_bytes[device->member])
        return NO_FRAME;
    uint64_t page = layout_disk_offset(layout, device->member, member_page * FRAME_BYTES) / FRAME_BYTES;
    uint32_t epoch = writeback->epochs ? writeback->epochs->oldest : cache_open_epoch(writeback->cache);
    uint32_t frame = cache_find_dirty(writeback->cache, page, epoch);
    return frame != NO_FRAME && cache_use(writeback->cache, frame)->stage == STAGE_UNSENT ? frame : NO_FRAME;
}

/* The bytes of the frame to write: one run, in the store's blocks. It is empty if part of it must first be read. */
static struct span writable_part(const struct device *device, uint32_t frame)
{
    struct tag tag = cache_tag(device->writeback->cache, frame);
    if (tag.valid == ALL_SECTORS)
        return (struct span){0, FRAME_BYTES};
    uint64_t first_sector = (uint64_t)__builtin_ctz(tag.dirty), end_sector = (uint64_t)(32 - __builtin_clz(tag.dirty));
    struct span part = {round_down(first_sector * SECTOR_BYTES, device->store->block_bytes),
                        round_up(end_sector * SECTOR_BYTES, device->store->block_bytes)};
    bool is_valid = !(sectors_touched((uint32_t)part.start, (uint32_t)(part.end - part.start)) & ~tag.valid);
    return is_valid ? part : (struct span){0, 0};
}

/* What can be sent now of the frame at this page; empty if nothing can. */
static struct span sendable_part(const struct device *device, uint64_t member_page, uint32_t *frame)
{
    *frame = flusher_unsent_frame(device, member_page);
    struct span bytes = {member_page * FRAME_BYTES, (member_page + 1) * FRAME_BYTES};
    if (*frame == NO_FRAME ||
        device_is_blocked(device, bytes, device->writeback->cache->arena.descriptors[*frame].sequence))
        return (struct span){0, 0};
    return writable_part(device, *frame);
}

static void add_frame(struct transfer *transfer, uint32_t frame, struct span part)
{
    struct device *device = transfer->device;
    struct cache *cache = device->writeback->cache;
    struct frame_use *use = cache_use(cache, frame);
    frame_list_remove(&device->unsent, frame);
    use->stage = STAGE_WRITING;
    device->writing_frames++;
    cache_begin_io(cache, frame);
    transfer->frames[transfer->frame_count++] = frame;
    transfer->oldest_ns = MIN(transfer->oldest_ns, use->dirtied_ns);

    struct store_io *io = &transfer->queued_io.io;
    char *bytes = arena_frame(&cache->arena, frame) + part.start;
    uint64_t member_bytes = device->writeback->config.layout->member_bytes[device->member];
    size_t length = MIN(part.end - part.start, member_bytes - io->offset - io->length);
    struct iovec *last = io->segment_count ? &transfer->segments[io->segment_count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == bytes)
        last->iov_len += length;
    else
        transfer->segments[io->segment_count++] = (struct iovec){bytes, length};
    io->length += length;
}

bool flusher_send_cluster(struct device *device, uint64_t member_page, uint64_t write_bytes, uint64_t now_ns)
{
    const struct writeback_config *config = &device->writeback->config;
    uint64_t most_pages = MIN(write_bytes / FRAME_BYTES, STORE_MAX_SEGMENTS);
    uint32_t frame;
    struct span part = sendable_part(device, member_page, &frame);
    if (!part.end) {
        if (frame != NO_FRAME && !writable_part(device, frame).end)
            config->complete_frame(config->context, frame, now_ns);
        return false;
    }

    for (uint64_t steps = 1; steps < most_pages && member_page && !part.start; steps++) {
        uint32_t earlier;
        struct span earlier_part = sendable_part(device, member_page - 1, &earlier);
        if (earlier_part.end != FRAME_BYTES)
            break;
        member_page--;
        frame = earlier;
        part = earlier_part;
    }

    struct transfer *transfer = device_begin_transfer(device);
    transfer->queued_io.io.op = STORE_WRITE;
    transfer->queued_io.io.offset = member_page * FRAME_BYTES + part.start;
    for (;;) {
        add_frame(transfer, frame, part);
        if (transfer->frame_count == most_pages || part.end != FRAME_BYTES)
            break;
        part = sendable_part(device, ++member_page, &frame);
        if (!part.end || part.start)
            break;
    }
    device->run_pages.end = transfer->queued_io.io.offset / FRAME_BYTES + transfer->frame_count;
    device_send(transfer, now_ns);
    return true;
}
