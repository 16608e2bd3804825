/* Changing data: writes, a page at a time, and then zeroes and trims. */
#include "core/disk/state.h"

#include <errno.h>

/* The sectors that the fragment covers only in part. Their other bytes must be valid before it can be written. */
static uint8_t split_sectors(struct fragment fragment)
{
    uint32_t end = fragment.within + fragment.length;
    return (uint8_t)((fragment.within % SECTOR_BYTES ? 1U << fragment.within / SECTOR_BYTES : 0) |
                     (end % SECTOR_BYTES ? 1U << end / SECTOR_BYTES : 0));
}

static bool is_late(const struct disk *disk, uint64_t now_ns)
{
    return disk->config.policy.orders_writes && writeback_is_late(disk->writeback, now_ns);
}

static bool must_wait_to_dirty(const struct disk *disk, const struct disk_request *request, uint64_t now_ns)
{
    /*
     * This write already passed the throttle, and then waited for its page to be read from the store. If it queued
     * again, the page could be evicted meanwhile, and the write would never finish (invariant 7).
     */
    if (request->progress.passed_throttle)
        return !writeback_has_room(disk->writeback);
    if (request != disk->admitted && !TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]))
        return true;
    return writeback_admits_at_ns(disk->writeback, now_ns) > now_ns;
}

/*
 * Whether to wait for a dirty frame to be cleaned, instead of evicting a clean one. Nearly all of a lazy disk may be
 * dirty, so its few clean frames are often the very ones that are in use.
 */
static bool should_await_laundry(struct disk *disk, uint64_t now_ns)
{
    return disk->config.policy.writes_lazily && !cache_make_room_gently(disk->cache, now_ns) &&
           writeback_is_cleaning(disk->writeback);
}

/* A memory disk at its budget will never have a frame for a new page. Any other lack of one passes. */
static enum step lack_room(struct disk *disk, struct disk_request *request, bool needs_new_page)
{
    const struct cache *cache = disk->cache;
    if (!disk_has_store(disk) && needs_new_page && cache_is_full(cache))
        return request_fail(request, -ENOSPC);
    return request_park(disk, request, WAIT_ROOM);
}

/*
 * Says whether a write may dirty one more frame of a disk that compresses, with STEP_AGAIN. The edge of a zero or a
 * trim always may, so that a full disk can be emptied.
 */
static enum step admit_to_compress(struct disk *disk, struct disk_request *request, uint64_t page)
{
    if (request->op != DISK_WRITE)
        return STEP_AGAIN;
    bool is_full = compression_is_full(disk, page);
    /* A trim that has been acknowledged frees its memory only when it reaches the store. */
    if (is_full && !cache_range_count(disk->cache))
        return request_fail(request, -ENOSPC);
    if (!is_full && outer_limit_admits_frame(disk))
        return STEP_AGAIN;
    disk->wants_poll = true;
    return request_park(disk, request, WAIT_ROOM);
}

/* Whether a disk with holds_changes may dirty one more frame. Its budget may have grown since its last poll. */
static bool can_hold_change(struct disk *disk, uint64_t now_ns)
{
    if (writeback_is_at_limit(disk->writeback))
        disk_review_memory(disk, now_ns);
    return !writeback_is_at_limit(disk->writeback) && outer_limit_admits_frame(disk);
}

/* Gives the writer a frame of its own in place of one that must not change. Returns NO_FRAME if there is no room. */
static uint32_t copy_for_writer(struct disk *disk, uint32_t original, uint64_t now_ns)
{
    uint32_t copy = cache_copy(disk->cache, original, now_ns);
    if (copy == NO_FRAME)
        return NO_FRAME;
    if (disk_has_store(disk) && !cache_must_retain(disk->cache, original))
        writeback_replaced(disk->writeback, original, copy);
    cache_supersede(disk->cache, original);
    return copy;
}

uint64_t discard_frame(struct disk *disk, uint32_t frame, uint64_t now_ns)
{
    bool leaves_pipeline = disk_has_store(disk) && !cache_must_retain(disk->cache, frame);
    uint64_t inherited_ns = leaves_pipeline ? writeback_forget(disk->writeback, frame) : NEVER_NS;
    cache_supersede(disk->cache, frame);
    disk_release_soon(disk, now_ns);
    return inherited_ns;
}

/* While the frames are the whole disk, zeroes need no frame. */
static bool can_be_hole(const struct disk *disk, struct fragment fragment, uint32_t frame, const void *bytes)
{
    return cache_is_whole_disk(disk->cache) && (frame == NO_FRAME || fragment.length == FRAME_BYTES) &&
           is_all_zero(bytes, fragment.length);
}

/* Returns whether the fragment is thereby written. */
static bool write_as_hole(struct disk *disk, struct fragment fragment, uint32_t frame, const void *bytes,
                          uint64_t now_ns)
{
    if (!can_be_hole(disk, fragment, frame, bytes))
        return false;
    if (frame != NO_FRAME)
        discard_frame(disk, frame, now_ns);
    return true;
}

/* Copies the fragment into the frame now, or else adds it to a claim, which copies it later. */
static void put_fragment(struct cache *cache, struct claim *claim, uint32_t frame, struct fragment fragment,
                         const void *bytes)
{
    if (!claim) {
        cache_write(cache, frame, fragment.within, fragment.length, bytes);
        return;
    }
    cache_claim(cache, frame, sectors_touched(fragment.within, fragment.length));
    claim_add(claim, cache_run_of(frame, fragment.within, fragment.length, bytes));
}

/* Writes the request's next fragment from `bytes`. `claim` may be NULL. Returns STEP_AGAIN if it was written. */
static enum step write_fragment(struct disk *disk, struct disk_request *request, const void *bytes, struct claim *claim,
                                uint64_t now_ns)
{
    struct cache *cache = disk->cache;
    struct fragment fragment = request_fragment(request);
    uint32_t frame = cache_find(cache, fragment.page);
    if (frame != NO_FRAME && cache_is_claimed(cache, frame))
        writers_await(&disk->writers);
    if (disk->snapshots.count && snapshots_keep_for_write(disk, request, now_ns) == STEP_PARKED)
        return STEP_PARKED;
    if (write_as_hole(disk, fragment, frame, bytes, now_ns)) {
        request->progress.done_bytes += fragment.length;
        return STEP_AGAIN;
    }

    bool is_new = frame == NO_FRAME, retains = !is_new && cache_must_retain(cache, frame);
    bool zeroed = is_new && fragment.length != FRAME_BYTES && cache_absent_is_zero(cache, fragment.page);
    bool adds_dirty_frame = is_new || retains || !cache_stage(cache, frame);
    if (disk->config.policy.holds_changes && adds_dirty_frame && !can_hold_change(disk, now_ns))
        return request_fail(request, -ENOSPC);
    enum step step =
        disk->config.policy.may_fill && adds_dirty_frame ? admit_to_compress(disk, request, fragment.page) : STEP_AGAIN;
    if (step != STEP_AGAIN)
        return step;
    if (disk_has_store(disk) && (adds_dirty_frame || is_late(disk, now_ns)) &&
        must_wait_to_dirty(disk, request, now_ns))
        return request_park(disk, request, WAIT_THROTTLE);
    if (!zeroed && split_sectors(fragment) & ~(is_new ? 0 : cache_tag(cache, frame).valid)) {
        request->progress.passed_throttle = true;
        return fill_await(disk, request, fragment.page, now_ns);
    }

    if (is_new && should_await_laundry(disk, now_ns))
        return request_park(disk, request, WAIT_ROOM);
    if (is_new)
        frame = cache_add(cache, fragment.page, zeroed, now_ns);
    else if (retains || cache_is_pinned(cache, frame))
        frame = copy_for_writer(disk, frame, now_ns);
    if (frame == NO_FRAME)
        return lack_room(disk, request, is_new);

    disk->compression.rewritten_frames += adds_dirty_frame && !is_new;
    put_fragment(cache, claim, frame, fragment, bytes);
    cache_touch(cache, frame, fragment.page);
    if (disk_has_store(disk))
        writeback_dirtied(disk->writeback, frame, now_ns);
    request->progress.done_bytes += fragment.length;
    request->progress.failing_since_ns = 0;
    request->progress.passed_throttle = false;
    return STEP_AGAIN;
}

enum step write_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    for (int pages = 0; !request_is_through(request); pages++) {
        if (pages == SLICE_PAGES)
            return STEP_AGAIN;
        uint32_t length = request_fragment(request).length;
        char gathered[FRAME_BYTES];
        const void *bytes = request_bytes(request, length);
        if (!bytes)
            request_gather(request, gathered, length);
        /* Gathered bytes do not outlast this turn of the loop, so their copy cannot wait. */
        enum step step = write_fragment(disk, request, bytes ? bytes : gathered, bytes ? disk->claim : NULL, now_ns);
        if (step != STEP_AGAIN)
            return step;
        disk->written_bytes += length;
    }
    return STEP_ENDED;
}

/* ---- Overwrites. They do not go through write_fragment, and change nothing but their frames' bytes. ---- */

static bool takes_overwrites(const struct disk *disk)
{
    if (disk->is_retired || disk->holds_writes || disk_is_resetting(disk) || cache_touch_needs_lock(disk->cache))
        return false;
    if (disk->config.policy.orders_writes && is_late(disk, disk_now_ns(disk)))
        return false;
    return !disk_has_store(disk) || writeback_takes_overwrites(disk->writeback);
}

/* Whether write_fragment would do no more for this page's live frame than copy into it. */
static bool may_overwrite(const struct disk *disk, struct fragment fragment, uint32_t frame, const void *bytes)
{
    return (!disk_has_store(disk) || writeback_may_overwrite(disk->writeback, frame)) &&
           !can_be_hole(disk, fragment, frame, bytes) &&
           !(disk->snapshots.count && snapshots_lack_page(disk, fragment.page));
}

bool write_claim_overwrites(struct disk *disk, struct disk_request *request, struct claim *claim)
{
    struct cache *cache = disk->cache;
    if (!takes_overwrites(disk) || request->progress.resets != cache_resets(cache))
        return false;
    struct reader_guesses *guesses = claim->slot ? claim->slot->guesses : NULL;
    for (int pages = 0; pages < CLAIM_PAGES && !request_is_through(request); pages++) {
        struct fragment fragment = request_fragment(request);
        const void *bytes = request_bytes(request, fragment.length);
        uint32_t frame = cache_find_to_write(cache, guesses, fragment.page, fragment.within);
        if (!bytes || frame == NO_FRAME || !may_overwrite(disk, fragment, frame, bytes) ||
            !cache_claim_to_overwrite(cache, frame, sectors_touched(fragment.within, fragment.length)))
            break;
        claim_add(claim, cache_run_of(frame, fragment.within, fragment.length, bytes));
        cache_touch(cache, frame, fragment.page);
        request->progress.done_bytes += fragment.length;
    }
    return claim->run_count;
}

/* ---- Zeroes and trims. Whole pages lose their frames, under a range record if there is a store. ---- */

/* The longest record that a new one takes in. Each of its pages costs a lookup under the lock. */
enum { NEIGHBOUR_PAGES = 256 };

static bool zeroes_cheaply(const struct disk *disk)
{
    for (unsigned member = 0; member < disk->config.store_count; member++)
        if (!disk->config.stores[member]->zeroes_cheaply)
            return false;
    return true;
}

static enum range_kind kind_of(const struct disk *disk, const struct disk_request *request)
{
    if (request->op == DISK_ZERO)
        return request->flags & DISK_NO_HOLE ? RANGE_ZERO_ALLOCATED : RANGE_ZERO;
    return zeroes_cheaply(disk) ? RANGE_ZERO : RANGE_TRIM;
}

bool zero_may_go_on(const struct disk *disk, const struct disk_request *request, uint64_t now_ns)
{
    return writeback_admits_range(disk->writeback, kind_of(disk, request), now_ns);
}

static bool holds_no_frame(const struct cache *cache, uint64_t start, uint64_t end)
{
    return start >= end || cache_next_page(cache, (struct span){start, end}) == end;
}

/*
 * A file system that frees one small file after another sends a trim for each, and each record would cost the store a
 * round trip and bring the epoch nearer its end. So a new record takes in the newest, if that adjoins or overlaps it,
 * cannot have been sent, and has not been written over since. Returns its slot and widens `pages`, or NO_RANGE.
 */
static uint32_t take_in_neighbour(const struct disk *disk, struct span *pages, enum range_kind kind)
{
    const struct cache *cache = disk->cache;
    if (!disk->config.policy.orders_writes || !cache_range_count(cache))
        return NO_RANGE;
    uint32_t slot = cache_range_slot(cache, cache_range_count(cache) - 1);
    const struct range_record *newest = cache_range(cache, slot);
    if (newest->epoch != cache_open_epoch(cache) || newest->kind != kind || newest->first_page > pages->end ||
        newest->end_page < pages->start || newest->end_page - newest->first_page > NEIGHBOUR_PAGES ||
        !holds_no_frame(cache, newest->first_page, pages->start) ||
        !holds_no_frame(cache, pages->end, newest->end_page))
        return NO_RANGE;
    *pages = (struct span){MIN(pages->start, newest->first_page), MAX(pages->end, newest->end_page)};
    return slot;
}

static enum step zero_pages(struct disk *disk, struct disk_request *request, struct span pages, uint64_t now_ns)
{
    struct cache *cache = disk->cache;
    bool needs_record = !cache_is_whole_disk(cache);
    enum range_kind kind = kind_of(disk, request);
    if (needs_record) {
        uint64_t slice_end = pages.start + writeback_range_limit_pages(disk->writeback, kind);
        bool may_be_slow =
            disk->snapshots.count || (slice_end < pages.end && !(kind == RANGE_ZERO && zeroes_cheaply(disk)));
        if (request->flags & DISK_FAST && may_be_slow && !request->progress.zeroed_pages)
            return request_fail(request, -EOPNOTSUPP);
        if (!zero_may_go_on(disk, request, now_ns))
            return request_park(disk, request, WAIT_RECORD);
        pages.end = MIN(pages.end, slice_end);
    }

    pages.end = cache_bound_search(cache, pages, SLICE_LOOKUPS);
    if (disk->snapshots.count &&
        snapshots_keep_for_zero(disk, request, &pages, kind != RANGE_TRIM, now_ns) == STEP_PARKED)
        return STEP_PARKED;
    request->progress.zeroed_pages += pages.end - pages.start;
    struct span recorded = pages;
    uint32_t neighbour = take_in_neighbour(disk, &recorded, kind);
    uint32_t slot = needs_record ? cache_add_range(cache, recorded, kind) : NO_RANGE;
    uint64_t oldest_ns = NEVER_NS;
    for (; (pages.start = cache_next_page(cache, pages)) < pages.end; pages.start++) {
        uint64_t inherited_ns = discard_frame(disk, cache_find(cache, pages.start), now_ns);
        oldest_ns = MIN(oldest_ns, inherited_ns);
    }
    if (needs_record)
        writeback_range_added(disk->writeback, slot, neighbour, oldest_ns, now_ns);
    return STEP_AGAIN;
}

/* The whole pages go first, and then the edges are written. On a full store the first makes room for the second. */
enum step zero_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (request_is_through(request))
        return STEP_ENDED;
    uint64_t end = request->offset + request->length;
    struct span whole = {divide_up(request->offset, FRAME_BYTES),
                         end == cache_disk_bytes(disk->cache) ? divide_up(end, FRAME_BYTES) : end / FRAME_BYTES};
    struct span rest = {whole.start + request->progress.zeroed_pages, whole.end};
    if (rest.start < rest.end) {
        enum step step = zero_pages(disk, request, rest, now_ns);
        if (step != STEP_AGAIN || whole.start + request->progress.zeroed_pages < whole.end)
            return step;
    }

    while (!request_is_through(request)) {
        uint64_t page = request_fragment(request).page;
        if (page >= whole.start && page < whole.end) {
            request->progress.done_bytes = MIN(whole.end * FRAME_BYTES - request->offset, request->length);
            continue;
        }
        enum step step = write_fragment(disk, request, cache_zero_frame, NULL, now_ns);
        if (step != STEP_AGAIN)
            return step;
    }
    return STEP_ENDED;
}
