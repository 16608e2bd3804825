/* Checks the cache's structures against each other, for the simulator and the tests. */
#include "core/cache/state.h"

static bool is_indexed(const struct cache *cache, uint32_t frame)
{
    uint32_t at = index_first(&cache->head.arena, cache_tag(cache, frame).page);
    while (at != NO_FRAME && at != frame)
        at = index_next(&cache->head.arena, at);
    return at == frame;
}

static const char *check_held_frame(const struct cache *cache, uint32_t frame)
{
    const struct descriptor *descriptor = &cache->head.arena.descriptors[frame];
    struct tag tag = cache_tag(cache, frame);
    bool live = tag.flags & TAG_LIVE;
    if (!descriptor->version || descriptor->version & 1)
        return "a frame at rest has an even version";
    if (tag.dirty & ~tag.valid)
        return "dirty sectors are valid";
    if (!is_indexed(cache, frame) || live != (cache_find(cache, tag.page) == frame))
        return "the index finds each page's one live frame";
    if (live && occupancy_next(&cache->occupancy, (struct span){tag.page, tag.page + 1}).start != tag.page)
        return "a search of a range finds each live frame";
    if (!live && !tag.dirty)
        return "a retained frame is dirty";
    if (!cache_use(cache, frame)->queue == (live && cache->head.has_store))
        return "live frames, and no others, are on a page-out queue";
    const struct range_record *record = cache_find_range(cache, tag.page);
    if (live && record && record->sequence > descriptor->sequence)
        return "a live frame is newer than any range record over it";
    if (live && cache_absent_is_zero(cache, tag.page) && tag.valid != ALL_SECTORS)
        return "a frame over known zeroes is wholly valid";
    return NULL;
}

const char *cache_check(const struct cache *cache)
{
    const struct free_frames *frames = &cache->free_frames;
    uint32_t used = 0, held = 0, pinned = 0;
    for (uint32_t frame = 0; frame < frames->touched; frame++) {
        if (bitset_has(&frames->holes, frame))
            continue;
        struct tag tag = cache_tag(cache, frame);
        uint32_t pins = cache_use(cache, frame)->pins;
        bool is_held = cache_holds(cache, frame);
        if (bitset_has(&frames->spare, frame) == (is_held || pins))
            return "a frame is free exactly when it is neither held nor pinned";
        if (tag.flags & TAG_IN_IO && !pins)
            return "a frame in I/O is pinned";
        const char *broken = is_held ? check_held_frame(cache, frame) : NULL;
        if (broken)
            return broken;
        used += is_held || pins;
        held += is_held;
        pinned += pins != 0;
    }
    if (used != frames->used || held != cache->index.entries || pinned != cache->pinned_frames)
        return "the counts of frames are right";
    if (held > cache->account.granted || used + frames->spare.count > cache->account.granted + ARENA_RESERVE_FRAMES)
        return "memory stays within what the budget granted";
    for (int queue = 0; queue < QUEUE_KINDS; queue++)
        if (!frame_list_is_sound(&cache->pageout.queues[queue]))
            return "the page-out queues are sound";
    return NULL;
}

bool frame_list_is_sound(const struct frame_list *list)
{
    uint32_t count = 0, previous = NO_FRAME;
    for (uint32_t frame = list->first; frame != NO_FRAME; previous = frame, frame = frame_list_next(list, frame))
        if (++count > list->count || frame_list_link(list, frame)->previous != previous)
            return false;
    return count == list->count && previous == list->last;
}
