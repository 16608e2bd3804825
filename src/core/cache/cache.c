#include "core/cache/cache_inner.h"

#include <string.h>

enum { SHRINK_FRAMES = 1024 };

_Alignas(FRAME_BYTES) const char cache_zero_frame[FRAME_BYTES] = {0};

static void set_version(struct cache *cache, uint32_t frame, uint64_t version)
{
    arena_store(&cache->arena, &cache->arena.descriptors[frame].version, version);
}

uint64_t cache_next_page(const struct cache *cache, struct span pages)
{
    while (pages.start < pages.end) {
        struct span chunk = occupancy_next(&cache->occupancy, pages);
        for (uint64_t page = chunk.start; page < chunk.end; page++)
            if (cache_find(cache, page) != NO_FRAME)
                return page;
        pages.start = chunk.end;
    }
    return pages.end;
}

uint64_t cache_bound_search(const struct cache *cache, struct span pages, uint64_t lookups)
{
    for (uint64_t chunks = divide_up(lookups, CHUNK_PAGES); chunks && pages.start < pages.end; chunks--)
        pages.start = occupancy_next(&cache->occupancy, pages).end;
    return MIN(pages.start, pages.end);
}

static bool evict(struct cache *cache, bool spares_active)
{
    uint32_t victim = cache->has_store ? pageout_find_victim(&cache->pageout, spares_active) : NO_FRAME;
    if (victim == NO_FRAME)
        return false;
    pageout_evicting(&cache->pageout, victim, cache_tag(cache, victim).page);
    cache_drop(cache, victim);
    return true;
}

bool cache_make_room_gently(struct cache *cache, uint64_t now_ns)
{
    return cache->index.entries < cache->account.granted ||
           budget_take(&cache->account, pool_appetite(&cache->pool), now_ns) || evict(cache, true);
}

/* A frame that only replaces another does not count against the budget, and may come from the reserve. */
static uint32_t allocate(struct cache *cache, bool replaces, uint64_t now_ns)
{
    struct account *account = &cache->account;
    uint32_t appetite = pool_appetite(&cache->pool);
    if (!cache->pool.spare.count && account->granted < cache->pool.used + appetite)
        budget_take(account, cache->pool.used + appetite - account->granted, now_ns);
    do {
        if (replaces || cache->index.entries < account->granted) {
            uint32_t frame = pool_take(&cache->pool, account->granted + ARENA_RESERVE_FRAMES);
            if (frame != NO_FRAME)
                return frame;
        }
    } while (budget_take(account, appetite, now_ns) || evict(cache, false));
    return NO_FRAME;
}

static void publish(struct cache *cache, uint32_t frame, struct tag tag)
{
    struct descriptor *descriptor = &cache->arena.descriptors[frame];
    descriptor->sequence = arena_tick(&cache->arena);
    descriptor->epoch = cache_open_epoch(cache);
    set_version(cache, frame, descriptor->sequence);
    arena_set_tag(&cache->arena, frame, tag);
    index_insert(&cache->index, frame);
    occupancy_add(&cache->occupancy, tag.page);
}

uint32_t cache_add(struct cache *cache, uint64_t page, bool zeroed, uint64_t now_ns)
{
    uint32_t frame = allocate(cache, false, now_ns);
    if (frame == NO_FRAME)
        return NO_FRAME;
    if (zeroed)
        memset(arena_frame(&cache->arena, frame), 0, FRAME_BYTES);
    publish(cache, frame, (struct tag){.page = page, .flags = TAG_LIVE, .valid = zeroed ? ALL_SECTORS : 0});
    if (cache->has_store)
        pageout_add(&cache->pageout, frame, page);
    return frame;
}

uint32_t cache_copy(struct cache *cache, uint32_t original, uint64_t now_ns)
{
    /* The original is pinned or dirty, so making room cannot evict it. */
    uint32_t copy = allocate(cache, !cache_must_retain(cache, original), now_ns);
    if (copy == NO_FRAME)
        return NO_FRAME;
    memcpy(arena_frame(&cache->arena, copy), arena_frame(&cache->arena, original), FRAME_BYTES);
    struct tag tag = cache_tag(cache, original);
    tag.flags = TAG_LIVE;
    publish(cache, copy, tag);
    cache_use(cache, copy)->fill = cache_use(cache, original)->fill;
    pageout_replace(&cache->pageout, original, copy);
    return copy;
}

/* Takes the frame from its readers: the new version fails any copy that began under the old tag. */
static void withdraw(struct cache *cache, uint32_t frame, struct tag replacement)
{
    struct tag tag = cache_tag(cache, frame);
    if (tag.flags & TAG_LIVE)
        occupancy_remove(&cache->occupancy, tag.page);
    pageout_remove(&cache->pageout, frame);
    replacement.flags |= tag.flags & TAG_IN_IO;
    arena_set_tag(&cache->arena, frame, replacement);
    set_version(cache, frame, arena_tick(&cache->arena));
}

void cache_drop(struct cache *cache, uint32_t frame)
{
    index_remove(&cache->index, frame);
    withdraw(cache, frame, (struct tag){0});
    if (!cache_use(cache, frame)->pins)
        pool_put(&cache->pool, frame);
}

void cache_supersede(struct cache *cache, uint32_t frame)
{
    if (!cache_must_retain(cache, frame)) {
        cache_drop(cache, frame);
        return;
    }
    struct tag tag = cache_tag(cache, frame);
    tag.flags = TAG_RETAINED;
    withdraw(cache, frame, tag);
}

void cache_write(struct cache *cache, uint32_t frame, uint32_t within, uint32_t length, const void *bytes)
{
    struct tag tag = cache_tag(cache, frame);
    uint8_t sectors = sectors_touched(within, length);
    uint64_t version = arena_tick(&cache->arena);
    set_version(cache, frame, version - 1);
    if (cache->has_store && sectors & ~tag.dirty) {
        cache->arena.descriptors[frame].epoch = cache_open_epoch(cache);
        tag.dirty |= sectors;
        arena_set_tag(&cache->arena, frame, tag);
    }
    memcpy(arena_frame(&cache->arena, frame) + within, bytes, length);
    if (sectors & ~tag.valid) {
        tag.valid |= sectors;
        arena_set_tag(&cache->arena, frame, tag);
    }
    set_version(cache, frame, version);
}

void cache_fill(struct cache *cache, uint32_t frame, const char *page_bytes)
{
    /* Nobody reads an invalid sector, so the version can stay, and pins do not matter. */
    struct tag tag = cache_tag(cache, frame);
    sectors_copy(arena_frame(&cache->arena, frame), page_bytes, (uint8_t)~tag.valid);
    tag.valid = ALL_SECTORS;
    arena_set_tag(&cache->arena, frame, tag);
}

void cache_mark_clean(struct cache *cache, uint32_t frame)
{
    struct tag tag = cache_tag(cache, frame);
    if (tag.flags & TAG_RETAINED) {
        cache_drop(cache, frame);
        return;
    }
    tag.dirty = 0;
    arena_set_tag(&cache->arena, frame, tag);
    pageout_cleaned(&cache->pageout, frame);
}

void cache_set_flag(struct cache *cache, uint32_t frame, uint8_t flag, bool on)
{
    struct tag tag = cache_tag(cache, frame);
    tag.flags = (uint8_t)(on ? tag.flags | flag : tag.flags & ~flag);
    arena_set_tag(&cache->arena, frame, tag);
}

void cache_pin(struct cache *cache, uint32_t frame)
{
    if (!cache_use(cache, frame)->pins++)
        cache->pinned_frames++;
}

void cache_unpin(struct cache *cache, uint32_t frame)
{
    if (--cache_use(cache, frame)->pins)
        return;
    cache->pinned_frames--;
    if (!(cache_tag(cache, frame).flags & (TAG_LIVE | TAG_RETAINED)))
        pool_put(&cache->pool, frame);
}

void cache_begin_io(struct cache *cache, uint32_t frame)
{
    if (cache_is_whole_disk(cache))
        arena_store(&cache->arena, &cache->arena.header->store_used, 1);
    cache_pin(cache, frame);
    cache_set_flag(cache, frame, TAG_IN_IO, true);
}

void cache_end_io(struct cache *cache, uint32_t frame)
{
    cache_set_flag(cache, frame, TAG_IN_IO, false);
    cache_unpin(cache, frame);
}

bool cache_shrink(struct cache *cache, uint32_t keep_frames)
{
    if (cache->pool.wired)
        return false;
    uint32_t evicted = 0;
    while (cache->index.entries > keep_frames && evicted < SHRINK_FRAMES && evict(cache, false))
        evicted++;
    bool more = pool_release(&cache->pool);
    uint32_t backed = cache->pool.used + cache->pool.spare.count;
    budget_keep(&cache->account, MAX(cache->index.entries, backed - MIN(backed, ARENA_RESERVE_FRAMES)));
    if (!more)
        index_release(&cache->index);
    return more || evicted == SHRINK_FRAMES;
}
