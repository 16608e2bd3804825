/*
 * Resetting an overlay: it forgets every change, and shows its base again.
 *
 * 1. The arena's count of resets is made odd. From here on the reset will be finished, if need be by the next worker,
 *    and every request that reaches the lock parks.
 * 2. All frames are dropped. Clean ones go too, since they may have come from the spill file.
 * 3. Write-back ends what it has under way, so that nothing can change the overlay's map afterwards.
 * 4. The overlay is sent a trim that reverts it.
 * 5. The count is made even, and the parked requests start again from their first byte.
 *
 * A reader without the lock finds old data or nothing until step 5, and new data only after it. So whoever sees the
 * same count before and after a read has not mixed the two.
 */
#include "core/disk/state.h"

static void drop_frames(struct disk *disk, struct span pages, uint64_t now_ns)
{
    for (; (pages.start = cache_next_page(disk->cache, pages)) < pages.end; pages.start++)
        discard_frame(disk, cache_find(disk->cache, pages.start), now_ns);
}

static uint64_t count_pages(const struct disk *disk)
{
    return divide_up(cache_disk_bytes(disk->cache), FRAME_BYTES);
}

enum step reset_step(struct disk *disk, struct disk_request *request)
{
    /* No write is taken during a reset, so one that has ended since this request came is as good as its own. */
    if (request->progress.resets != cache_resets(disk->cache))
        return STEP_ENDED;
    /* A reset keeps no pages. Whoever asks for one has made sure that nobody needs these snapshots. */
    snapshots_fail_all(disk, STORE_SOURCE_RESET);
    cache_count_reset(disk->cache);
    return request_park(disk, request, WAIT_RESET);
}

static void finish(struct queued_io *queued_io, uint64_t now_ns)
{
    struct disk *disk = CONTAINER_OF(queued_io, struct disk, reset.revert);
    ASSERT(!queued_io->io.error); /* an overlay's trim cannot fail */
    /* Dropping the frames once more cancels any read-ahead that was sent before the overlay had reverted. */
    drop_frames(disk, (struct span){0, count_pages(disk)}, now_ns);
    disk->reset = (struct reset){0};
    cache_count_reset(disk->cache);
}

static void send_revert(struct disk *disk, uint64_t now_ns)
{
    struct store *overlay = disk->config.stores[0];
    disk->reset.is_reverting = true;
    disk->reset.revert =
        (struct queued_io){.io = {.op = STORE_TRIM, .reverts = true, .length = overlay->size_bytes}, .finish = finish};
    store_queue_send(&disk->store_queue, &disk->reset.revert, overlay, now_ns);
}

uint64_t reset_run(struct disk *disk, uint64_t now_ns)
{
    struct reset *reset = &disk->reset;
    if (!disk_is_resetting(disk))
        return NEVER_NS;
    if (reset->next_page < count_pages(disk)) {
        struct span pages = {reset->next_page, count_pages(disk)};
        pages.end = reset->next_page = cache_bound_search(disk->cache, pages, SLICE_LOOKUPS);
        drop_frames(disk, pages, now_ns);
        return now_ns;
    }
    if (writeback_oldest_ns(disk->writeback) != NEVER_NS)
        return NEVER_NS;
    if (!reset->is_reverting)
        send_revert(disk, now_ns);
    uint64_t look_ns = queued_io_watch(&reset->revert, disk->config.store_timeout_ns, now_ns);
    if (look_ns > now_ns)
        return look_ns;
    request_end_all(disk, &disk->waiting[WAIT_RESET], -ETIMEDOUT);
    return NEVER_NS;
}
