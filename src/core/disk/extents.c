/*
 * Telling which parts of the disk hold data. The cache is consulted before the store is asked. So whatever was
 * acknowledged before the request is either seen in the cache as not yet durable, or is already in the store's answer.
 */
#include "core/disk/state.h"

#include <errno.h>

/* An answer may be short; these bound the work of one request. */
enum { MAX_EXTENTS = 4096, MAX_STEPS = 512 };

/* Extends the answer to `end`. Returns false if it has no room for another extent. */
static bool report(struct disk_request *request, uint64_t end, unsigned flags)
{
    if (!request->extent_count || request->extents[request->extent_count - 1].flags != flags) {
        if (request->extent_count == MIN(request->extent_room, MAX_EXTENTS))
            return false;
        request->extents[request->extent_count++] = (struct extent){0, flags};
    }
    uint64_t length = MIN(end, request->offset + request->length) - request_position(request);
    request->extents[request->extent_count - 1].length += length;
    request->progress.done_bytes += length;
    return true;
}

/* Whether the page has a frame that the store's answer would not account for. */
static bool overrides_store(const struct cache *cache, uint64_t page)
{
    uint32_t frame = cache_find(cache, page);
    return frame != NO_FRAME && (cache_tag(cache, frame).dirty || cache_is_whole_disk(cache));
}

static uint64_t next_override(const struct disk *disk, struct span pages)
{
    if (disk_has_store(disk) && !writeback_dirty_frames(disk->writeback))
        return pages.end;
    while ((pages.start = cache_next_page(disk->cache, pages)) < pages.end &&
           !overrides_store(disk->cache, pages.start))
        pages.start++;
    return pages.start;
}

/* The end of the stretch that the cache knows nothing about, and that only the stores can describe. */
static uint64_t uncached_end(const struct disk_request *request)
{
    return MIN(request->progress.uncached_end, request->offset + request->length);
}

/* How far the disk has these flags from the request's position on, going by the answers that the members have given. */
static uint64_t known_run_end(const struct extent_query *query, unsigned flags)
{
    const struct layout *layout = &query->disk->layout;
    uint64_t start = request_position(query->request), end = uncached_end(query->request);
    for (unsigned member = 0; member < layout->member_count; member++) {
        uint64_t known_to = layout_bytes_before(layout, member, start);
        if (query->answers[member].flags == flags)
            known_to = MAX(known_to, query->answers[member].end);
        if (known_to < layout_bytes_before(layout, member, end))
            end = layout_disk_offset(layout, member, known_to);
    }
    return end;
}

static void finish(struct queued_io *queued_io, uint64_t now_ns);

/* Asks about all of the member's part of the stretch, so that one answer serves for many pieces of a stripe. */
static void ask_member(struct extent_query *query, struct place place, uint64_t now_ns)
{
    struct disk *disk = query->disk;
    uint64_t end = layout_bytes_before(&disk->layout, place.member, uncached_end(query->request));
    query->member = place.member;
    query->queued_io = (struct queued_io){
        .io = {.op = STORE_EXTENT, .offset = place.offset, .length = end - place.offset},
        .finish = finish,
    };
    store_queue_send(&disk->store_queue, &query->queued_io, disk->config.stores[place.member], now_ns);
    disk->wants_poll = true;
}

/* Reports what the answers so far cover. Returns STEP_PARKED if it had to ask for another. */
static enum step report_answers(struct extent_query *query, uint64_t now_ns)
{
    struct disk_request *request = query->request;
    while (request_position(request) < uncached_end(request)) {
        struct place place = layout_locate(&query->disk->layout, request_position(request));
        const struct member_extent *answer = &query->answers[place.member];
        if (answer->end <= place.offset) {
            ask_member(query, place, now_ns);
            return STEP_PARKED;
        }
        if (!report(request, known_run_end(query, answer->flags), answer->flags))
            return STEP_ENDED;
    }
    return STEP_AGAIN;
}

/* A store that cannot say is taken to hold data, which is always safe. */
static void give_up(struct extent_query *query)
{
    report(query->request, UINT64_MAX, 0);
    request_end(query->disk, query->request, 0);
    query->request = NULL;
}

static void finish(struct queued_io *queued_io, uint64_t now_ns)
{
    struct extent_query *query = CONTAINER_OF(queued_io, struct extent_query, queued_io);
    const struct store_io *io = &queued_io->io;
    if (query->request && io->error)
        give_up(query);
    struct disk *disk = query->disk;
    struct disk_request *request = query->request;
    if (!request) {
        query->disk = NULL;
        return;
    }
    query->answers[query->member] = (struct member_extent){io->offset + io->extent.length, io->extent.flags};
    enum step step = report_answers(query, now_ns);
    if (step == STEP_PARKED)
        return;
    *query = (struct extent_query){0};
    if (step == STEP_AGAIN)
        disk->resume(disk, request, now_ns);
    else
        request_end(disk, request, 0);
}

static enum step ask_store(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    struct extent_query *query = NULL;
    bool is_stuck = true; /* every query is overdue, so waiting for a free one is no use */
    for (struct extent_query *other = disk->queries; other < disk->queries + EXTENT_QUERIES; other++) {
        query = other->disk ? query : other;
        is_stuck &= other->disk && now_ns >= queued_io_watch(&other->queued_io, disk->config.store_timeout_ns, now_ns);
    }
    if (is_stuck) {
        report(request, UINT64_MAX, 0);
        return STEP_ENDED;
    }
    if (!query)
        return request_park(disk, request, WAIT_QUERY);

    *query = (struct extent_query){.disk = disk, .request = request};
    return report_answers(query, now_ns);
}

enum step extents_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    const struct cache *cache = disk->cache;
    if (request_is_through(request) || (request->extent_count && ++request->progress.extent_steps > MAX_STEPS))
        return STEP_ENDED;
    if (request_position(request) < request->progress.uncached_end)
        return ask_store(disk, request, now_ns);

    struct span pages = {request_position(request) / FRAME_BYTES, request_pages(request).end};
    pages.end = cache_next_range_change(cache, pages.start, cache_bound_search(cache, pages, SLICE_LOOKUPS));
    uint64_t end = pages.start;
    while (end < pages.end && overrides_store(cache, end))
        end++;
    unsigned flags = 0;
    if (end == pages.start) {
        static const unsigned flags_of[RANGE_KINDS] = {
            [RANGE_ZERO] = EXTENT_HOLE | EXTENT_ZERO, [RANGE_ZERO_ALLOCATED] = EXTENT_ZERO, [RANGE_TRIM] = 0};
        const struct range_record *record = cache_find_range(cache, pages.start);
        end = next_override(disk, pages);
        if (!record && !cache_is_whole_disk(cache)) {
            request->progress.uncached_end = end * FRAME_BYTES;
            return ask_store(disk, request, now_ns);
        }
        flags = flags_of[record ? record->kind : RANGE_ZERO];
    }
    return report(request, end * FRAME_BYTES, flags) ? STEP_AGAIN : STEP_ENDED;
}

uint64_t extents_watch(struct disk *disk, uint64_t now_ns)
{
    uint64_t next_ns = NEVER_NS;
    for (struct extent_query *query = disk->queries; query < disk->queries + EXTENT_QUERIES; query++) {
        if (!query->request)
            continue;
        uint64_t look_ns = queued_io_watch(&query->queued_io, disk->config.store_timeout_ns, now_ns);
        if (now_ns >= look_ns)
            give_up(query);
        next_ns = MIN(next_ns, MAX(look_ns, now_ns));
    }
    return next_ns;
}
