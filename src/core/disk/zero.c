/* Zeroes and trims. Whole pages lose their frames, under a range record if there is a store; the edges are written. */
#include "core/disk/state.h"

#include <errno.h>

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
    return writeback_admits_range(&disk->writeback, kind_of(disk, request), now_ns);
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
    const struct cache *cache = &disk->cache;
    if (!disk->writeback.epochs || !cache->ranges.count)
        return NO_RANGE;
    uint32_t slot = cache->ranges.slots[cache->ranges.count - 1];
    const struct range_record *newest = ranges_record(&cache->ranges, slot);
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
    struct cache *cache = &disk->cache;
    bool needs_record = !cache_is_whole_disk(cache);
    enum range_kind kind = kind_of(disk, request);
    if (needs_record) {
        uint64_t slice_end = pages.start + zeroing_slice_pages(&disk->writeback, kind);
        bool may_be_slow = slice_end < pages.end && !(kind == RANGE_ZERO && zeroes_cheaply(disk));
        if (request->flags & DISK_FAST && may_be_slow && !request->progress.zeroed_pages)
            return request_fail(request, -EOPNOTSUPP);
        if (!zero_may_go_on(disk, request, now_ns))
            return request_park(disk, request, WAIT_RECORD);
        pages.end = MIN(pages.end, slice_end);
    }

    pages.end = cache_bound_search(cache, pages, SLICE_LOOKUPS);
    request->progress.zeroed_pages += pages.end - pages.start;
    struct span recorded = pages;
    uint32_t neighbour = take_in_neighbour(disk, &recorded, kind);
    uint32_t slot = needs_record ? ranges_add(&cache->ranges, recorded, kind) : NO_RANGE;
    uint64_t oldest_ns = NEVER_NS;
    for (; (pages.start = cache_next_page(cache, pages)) < pages.end; pages.start++) {
        uint64_t inherited_ns = write_discard_frame(disk, cache_find(cache, pages.start), now_ns);
        oldest_ns = MIN(oldest_ns, inherited_ns);
    }
    if (needs_record)
        writeback_range_added(&disk->writeback, slot, neighbour, oldest_ns, now_ns);
    return STEP_AGAIN;
}

/* The whole pages go first. On a full store they make the room that writing the edges needs. */
enum step zero_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (request_is_through(request))
        return STEP_ENDED;
    uint64_t end = request->offset + request->length;
    struct span whole = {divide_up(request->offset, FRAME_BYTES),
                         end == disk_size(disk) ? divide_up(end, FRAME_BYTES) : end / FRAME_BYTES};
    struct span rest = {whole.start + request->progress.zeroed_pages, whole.end};
    if (rest.start < rest.end) {
        enum step step = zero_pages(disk, request, rest, now_ns);
        if (step != STEP_AGAIN || whole.start + request->progress.zeroed_pages < whole.end)
            return step;
    }

    while (!request_is_through(request)) {
        uint64_t page = request_piece(request).page;
        if (page >= whole.start && page < whole.end) {
            request->progress.done_bytes = MIN(whole.end * FRAME_BYTES - request->offset, request->length);
            continue;
        }
        enum step step = write_piece(disk, request, cache_zero_frame, now_ns);
        if (step != STEP_AGAIN)
            return step;
    }
    return STEP_ENDED;
}
