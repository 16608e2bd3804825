/* Writing, a page at a time. */
#include "core/disk/state.h"

#include <errno.h>

/* The sectors that the piece covers only in part, whose other bytes must be there first. */
static uint8_t split_sectors(struct piece piece)
{
    uint32_t end = piece.within + piece.length;
    return (uint8_t)((piece.within % SECTOR_BYTES ? 1U << piece.within / SECTOR_BYTES : 0) |
                     (end % SECTOR_BYTES ? 1U << end / SECTOR_BYTES : 0));
}

static bool must_wait_to_dirty(const struct disk *disk, const struct disk_request *request, uint64_t now_ns)
{
    /* It has had its turn, and then needed a read. Waiting again could see that page evicted, time after time. */
    if (request->progress.has_leave)
        return !writeback_has_room(&disk->writeback);
    if (request != disk->admitted && !TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]))
        return true;
    return writeback_admits_at_ns(&disk->writeback, now_ns) > now_ns;
}

/* Nearly all of a spilling disk may be dirty, so its few clean frames are often the ones in use. */
static bool should_await_laundry(struct disk *disk, uint64_t now_ns)
{
    struct cache *cache = &disk->cache;
    if (!disk->config.spill || cache_make_room_gently(cache, now_ns))
        return false;
    const struct device *device = &disk->writeback.devices[0];
    return !device->health.error &&
           (cache->pageout.was_cut_short || pageout_next_laundry(&cache->pageout) != NO_FRAME ||
            disk->writeback.dirty_frames > device->unsent.count);
}

static enum step lack_room(struct disk *disk, struct disk_request *request, bool needs_new_page)
{
    const struct cache *cache = &disk->cache;
    if (!disk_has_store(disk) && needs_new_page && cache->index.entries >= cache->account.granted)
        return request_fail(request, -ENOSPC);
    return request_park(disk, request, WAIT_ROOM);
}

static uint32_t copy_for_writer(struct disk *disk, uint32_t original, uint64_t now_ns)
{
    uint32_t copy = cache_copy(&disk->cache, original, now_ns);
    if (copy == NO_FRAME)
        return NO_FRAME;
    if (disk_has_store(disk) && !cache_must_retain(&disk->cache, original))
        writeback_replaced(&disk->writeback, original, copy);
    cache_supersede(&disk->cache, original);
    return copy;
}

uint64_t write_discard_frame(struct disk *disk, uint32_t frame, uint64_t now_ns)
{
    bool leaves_pipeline = disk_has_store(disk) && !cache_must_retain(&disk->cache, frame);
    uint64_t inherited_ns = leaves_pipeline ? writeback_forget(&disk->writeback, frame) : NEVER_NS;
    cache_supersede(&disk->cache, frame);
    disk_release_soon(disk, now_ns);
    return inherited_ns;
}

/* While the frames are the whole disk, zeroes need none. Returns whether that settled the piece. */
static bool write_as_hole(struct disk *disk, struct piece piece, uint32_t frame, const void *bytes, uint64_t now_ns)
{
    if (!cache_is_whole_disk(&disk->cache) || (frame != NO_FRAME && piece.length != FRAME_BYTES) ||
        !is_all_zero(bytes, piece.length))
        return false;
    if (frame != NO_FRAME)
        write_discard_frame(disk, frame, now_ns);
    return true;
}

enum step write_piece(struct disk *disk, struct disk_request *request, const void *bytes, uint64_t now_ns)
{
    struct cache *cache = &disk->cache;
    struct piece piece = request_piece(request);
    uint32_t frame = cache_find(cache, piece.page);
    if (write_as_hole(disk, piece, frame, bytes, now_ns)) {
        request->progress.done_bytes += piece.length;
        return STEP_AGAIN;
    }

    bool is_new = frame == NO_FRAME, retains = !is_new && cache_must_retain(cache, frame);
    bool zeroed = is_new && piece.length != FRAME_BYTES && cache_absent_is_zero(cache, piece.page);
    bool adds_dirty_frame = is_new || retains || !cache_use(cache, frame)->stage;
    if (disk_has_store(disk) && (adds_dirty_frame || writeback_is_late(&disk->writeback, now_ns)) &&
        must_wait_to_dirty(disk, request, now_ns))
        return request_park(disk, request, WAIT_THROTTLE);
    if (!zeroed && split_sectors(piece) & ~(is_new ? 0 : cache_tag(cache, frame).valid)) {
        request->progress.has_leave = true;
        return fill_await(disk, request, piece.page, now_ns);
    }

    if (is_new && should_await_laundry(disk, now_ns))
        return request_park(disk, request, WAIT_ROOM);
    if (is_new)
        frame = cache_add(cache, piece.page, zeroed, now_ns);
    else if (retains || cache_use(cache, frame)->pins)
        frame = copy_for_writer(disk, frame, now_ns);
    if (frame == NO_FRAME)
        return lack_room(disk, request, is_new);

    cache_write(cache, frame, piece.within, piece.length, bytes);
    cache_touch(cache, frame, piece.page);
    if (disk_has_store(disk))
        writeback_dirtied(&disk->writeback, frame, now_ns);
    request->progress.done_bytes += piece.length;
    request->progress.failing_since_ns = 0;
    request->progress.has_leave = false;
    return STEP_AGAIN;
}

enum step write_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    for (int pages = 0; !request_is_through(request); pages++) {
        if (pages == SLICE_PAGES)
            return STEP_AGAIN;
        uint32_t length = request_piece(request).length;
        char gathered[FRAME_BYTES];
        const void *bytes = request_bytes(request, length);
        if (!bytes)
            request_gather(request, gathered, length);
        enum step step = write_piece(disk, request, bytes ? bytes : gathered, now_ns);
        if (step != STEP_AGAIN)
            return step;
        disk->written_bytes += length;
    }
    return STEP_ENDED;
}
