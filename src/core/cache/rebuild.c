/*
 * Opens and closes a cache. Descriptors and range records are the truth, and all else is rebuilt from them, so a new
 * arena and a dead worker's take the same path. If the worker dies half way, the next attempt gives the same result.
 */
#include "core/cache/state.h"

#include <stdlib.h>

/* A frame outlives whatever superseded it only if an earlier epoch has still to write it. */
static bool outlives(const struct cache *cache, uint32_t frame, uint32_t successor_epoch)
{
    return cache_tag(cache, frame).dirty && epoch_precedes(cache->head.arena.descriptors[frame].epoch, successor_epoch);
}

/* Makes the frame retained and returns true, or makes it free and returns false. */
static bool supersede(struct cache *cache, uint32_t frame, uint32_t successor_epoch)
{
    struct tag tag = cache_tag(cache, frame);
    bool kept = outlives(cache, frame, successor_epoch);
    tag.flags = (uint8_t)((tag.flags & TAG_IN_IO) | (kept ? TAG_RETAINED : 0));
    arena_set_tag(&cache->head.arena, frame, tag);
    return kept;
}

static bool survives_ranges(struct cache *cache, uint32_t frame)
{
    for (uint32_t at = 0; at < cache->ranges.count; at++) {
        const struct range_record *record = cache_range(cache, cache->ranges.slots[at]);
        if (record->sequence > cache->head.arena.descriptors[frame].sequence &&
            cache_range_covers(cache, record, cache_tag(cache, frame).page) && !supersede(cache, frame, record->epoch))
            return false;
    }
    return true;
}

/* Compares the frame with those of its page that are already indexed, and supersedes the older of each pair. */
static bool survives_rivals(struct cache *cache, uint32_t frame)
{
    const struct descriptor *descriptors = cache->head.arena.descriptors;
    uint64_t page = cache_tag(cache, frame).page;
    for (uint32_t rival = index_first(&cache->head.arena, page); rival != NO_FRAME;) {
        bool is_rival = cache_tag(cache, rival).page == page;
        bool is_newer = descriptors[rival].sequence > descriptors[frame].sequence;
        if (is_rival && is_newer && !supersede(cache, frame, descriptors[rival].epoch))
            return false;
        if (is_rival && !is_newer && !supersede(cache, rival, descriptors[frame].epoch)) {
            index_remove(&cache->index, rival);
            rival = index_first(&cache->head.arena, page);
        } else {
            rival = index_next(&cache->head.arena, rival);
        }
    }
    return true;
}

/* The first pass decides which frames stay, and indexes them. */
static void recover_frame(struct cache *cache, uint32_t frame)
{
    struct tag tag = cache_tag(cache, frame);
    if (!(tag.flags & (TAG_LIVE | TAG_RETAINED)))
        return;
    /* An interrupted write leaves sectors that are dirty but never became valid. */
    tag.dirty &= tag.valid;
    if (!tag.valid)
        tag.flags &= TAG_IN_IO;
    arena_set_tag(&cache->head.arena, frame, tag);
    if (tag.valid && survives_ranges(cache, frame) && survives_rivals(cache, frame))
        index_insert(&cache->index, frame);
}

/* The second pass puts each frame where the running cache expects it. */
static void file_frame(struct cache *cache, uint32_t frame)
{
    struct tag tag = cache_tag(cache, frame);
    /* A dead worker may have left the version odd, or not yet changed it under a new tag. */
    if (atomic_load_explicit(&cache->head.arena.descriptors[frame].version, memory_order_relaxed))
        arena_store(&cache->head.arena, &cache->head.arena.descriptors[frame].version, arena_tick(&cache->head.arena));
    if (tag.flags & TAG_LIVE) {
        occupancy_add(&cache->occupancy, tag.page);
        if (cache->head.has_store)
            pageout_add(&cache->pageout, frame, tag.page);
    }
    if (tag.flags & TAG_IN_IO) {
        cache_pin(cache, frame);
        cache->inherited_frames++;
    } else if (!(tag.flags & (TAG_LIVE | TAG_RETAINED))) {
        free_frames_put(&cache->free_frames, frame);
    }
}

static void rebuild(struct cache *cache)
{
    _Atomic uint64_t *generation = &cache->head.arena.header->generation;
    arena_store(&cache->head.arena, generation, atomic_load(generation) | 1);
    index_reset(&cache->index, &cache->head.arena);
    for (uint32_t frame = 0; frame < cache->free_frames.touched; frame++)
        recover_frame(cache, frame);
    for (uint32_t frame = 0; frame < cache->free_frames.touched; frame++)
        file_frame(cache, frame);
    /* Nothing records which free frames were holes in the arena's memfd, so every free frame is made a hole. */
    while (free_frames_release(&cache->free_frames))
        continue;
    arena_store(&cache->head.arena, generation, atomic_load(generation) + 1);
}

int cache_create(int arena_fd, struct cache **result, struct failure *failure)
{
    struct cache *cache = *result = aligned_alloc(_Alignof(struct cache), sizeof *cache);
    if (!cache)
        return fail_out_of_memory(failure);
    memset(cache, 0, sizeof *cache);
    int error = arena_map(&cache->head.arena, arena_fd, true, failure);
    if (error) {
        cache_destroy(cache);
        *result = NULL;
    }
    return error;
}

int cache_open(struct cache *cache, const struct cache_config *config, struct failure *failure)
{
    struct arena *arena = &cache->head.arena;
    arena->before_store = config->before_store;
    arena->context = config->context;
    cache->layout = config->layout;
    cache->head.has_store = config->layout;
    cache->head.last_touched_page = UINT64_MAX;

    if (!occupancy_open(&cache->occupancy, divide_up(arena->size_bytes, FRAME_BYTES), arena->capacity_frames))
        return fail_out_of_memory(failure);
    uint32_t most =
        (uint32_t)MIN(config->limit_frames ? config->limit_frames : UINT32_MAX, cache_ceiling_frames(cache));
    int error = free_frames_open(&cache->free_frames, arena, failure);
    if (!error && config->wired)
        error = free_frames_wire(&cache->free_frames, most + ARENA_RESERVE_FRAMES, failure);
    if (error)
        return error;
    cache->head.uses = cache->free_frames.uses;
    cache->head.orders_uses = config->pageout == PAGEOUT_LRU;

    if (cache->head.has_store && !config->store_is_blank)
        arena_store(arena, &arena->header->store_used, 1);
    if (!pageout_open(&cache->pageout, config->pageout, cache->free_frames.uses, arena->capacity_frames))
        return fail_out_of_memory(failure);
    ranges_open(cache);
    rebuild(cache);

    uint32_t held =
        MAX(cache->index.entries, cache->free_frames.used - MIN(cache->free_frames.used, ARENA_RESERVE_FRAMES));
    cache->account = (struct account){.most_frames = most, .wake = config->wake, .context = config->context};
    budget_join(config->budget, &cache->account, config->wired ? MAX(most, held) : held);
    while (cache_add_wired(cache))
        continue;
    return config->wired ? free_frames_lock_backed(&cache->free_frames, failure) : 0;
}

void cache_release_inherited(struct cache *cache)
{
    for (uint32_t frame = 0; cache->inherited_frames; frame++) {
        if (!bitset_has(&cache->free_frames.holes, frame) && cache_tag(cache, frame).flags & TAG_IN_IO) {
            cache_end_io(cache, frame);
            cache->inherited_frames--;
        }
    }
}

void cache_destroy(struct cache *cache)
{
    if (!cache)
        return;
    budget_leave(&cache->account);
    pageout_close(&cache->pageout);
    free_frames_close(&cache->free_frames);
    occupancy_close(&cache->occupancy);
    arena_unmap(&cache->head.arena);
    free(cache);
}
