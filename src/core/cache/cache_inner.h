/* One disk's frames. Everything here needs the disk's lock; README.md has the rules. */
#pragma once

#include "core/arena/arena.h"
#include "core/cache/budget.h"
#include "core/cache/occupancy.h"
#include "core/cache/pageout.h"
#include "core/cache/pool.h"
#include "core/cache/ranges.h"

extern const char cache_zero_frame[FRAME_BYTES];

struct cache_config {
    struct budget *budget;
    const struct layout *layout; /* NULL for a memory disk, whose frames are never dirty and never evicted */
    enum pageout_policy pageout;
    bool wired;
    bool store_is_blank; /* the store holds only what this arena has written to it */
    void (*wake)(void *context);
    void (*before_store)(void *context);
    void *context;
};

struct cache {
    struct arena arena;
    struct index index;
    struct occupancy occupancy;
    struct pool pool;
    struct ranges ranges;
    struct pageout pageout;
    struct account account;
    bool has_store;

    uint32_t pinned_frames;
    uint32_t inherited_frames; /* pinned until an earlier worker's writes are known to be over */
    _Atomic uint64_t last_touched_page;
};

/* `cache` is zeroed and its arena mapped. Rebuilds everything else from the descriptors. Close it even on failure. */
int cache_open(struct cache *cache, const struct cache_config *config, struct failure *failure);
void cache_close(struct cache *cache);

/* No I/O of an earlier worker is in flight any more. */
void cache_release_inherited(struct cache *cache);

static inline struct frame_use *cache_use(const struct cache *cache, uint32_t frame)
{
    return &cache->pool.uses[frame];
}

static inline struct tag cache_tag(const struct cache *cache, uint32_t frame)
{
    return arena_tag(&cache->arena, frame);
}

static inline uint32_t cache_open_epoch(const struct cache *cache)
{
    return (uint32_t)atomic_load_explicit(&cache->arena.header->open_epoch, memory_order_relaxed);
}

/* The page's live frame, or NO_FRAME. */
static inline uint32_t cache_find(const struct cache *cache, uint64_t page)
{
    uint32_t frame = index_first(&cache->arena, page);
    for (; frame != NO_FRAME; frame = index_next(&cache->arena, frame)) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.flags & TAG_LIVE)
            break;
    }
    return frame;
}

/* Whether a frame, which may be free, holds anything that is not durable. */
static inline bool cache_is_dirty(const struct cache *cache, uint32_t frame)
{
    /* Reading a hole's descriptor would allocate it. */
    if (bitset_has(&cache->pool.holes, frame))
        return false;
    struct tag tag = cache_tag(cache, frame);
    return tag.flags & (TAG_LIVE | TAG_RETAINED) && tag.dirty;
}

/* The page's dirty frame, live or retained, of this epoch; or NO_FRAME. */
static inline uint32_t cache_find_dirty(const struct cache *cache, uint64_t page, uint32_t epoch)
{
    uint32_t frame = index_first(&cache->arena, page);
    for (; frame != NO_FRAME; frame = index_next(&cache->arena, frame)) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.dirty && cache->arena.descriptors[frame].epoch == epoch)
            break;
    }
    return frame;
}

/* Whether nothing was ever written to a store, so that the frames are the whole disk. */
static inline bool cache_is_whole_disk(const struct cache *cache)
{
    return !atomic_load_explicit(&cache->arena.header->store_used, memory_order_relaxed);
}

/* Whether a page that has no live frame is known to be zeroes. */
static inline bool cache_absent_is_zero(const struct cache *cache, uint64_t page)
{
    return cache_is_whole_disk(cache) || ranges_find(&cache->ranges, page);
}

/* Counts a use. Small requests that work their way through one page count once. Only LRU needs the lock. */
static inline void cache_touch(struct cache *cache, uint32_t frame, uint64_t page)
{
    if (!cache->has_store)
        return;
    struct frame_use *use = cache_use(cache, frame);
    if (pageout_orders_uses(&cache->pageout)) {
        pageout_renew(&cache->pageout, frame);
    } else if (atomic_load_explicit(&use->references, memory_order_relaxed) < MAX_REFERENCES &&
               atomic_load_explicit(&cache->last_touched_page, memory_order_relaxed) != page) {
        atomic_store_explicit(&cache->last_touched_page, page, memory_order_relaxed);
        pageout_touch(use);
    }
}

/* The first page of the span that has a live frame, or the span's end. */
uint64_t cache_next_page(const struct cache *cache, struct span pages);

/* Where to end the span so that searching all of it looks up at most `lookups` pages. It is never made empty. */
uint64_t cache_bound_search(const struct cache *cache, struct span pages, uint64_t lookups);

/* Gives the page, which has none, a live frame that is wholly invalid or else zeroed. NO_FRAME if there is no room. */
uint32_t cache_add(struct cache *cache, uint64_t page, bool zeroed, uint64_t now_ns);

/* Makes room for one more page, unless that would take a frame from the working set. */
bool cache_make_room_gently(struct cache *cache, uint64_t now_ns);

/* Whether the frame belongs to a closed epoch that has still to write it. */
static inline bool cache_must_retain(const struct cache *cache, uint32_t frame)
{
    return cache_use(cache, frame)->stage && cache->arena.descriptors[frame].epoch != cache_open_epoch(cache);
}

/* Publishes a copy of a live frame, or returns NO_FRAME. The caller next passes the original to cache_supersede. */
uint32_t cache_copy(struct cache *cache, uint32_t original, uint64_t now_ns);

/* The frame is no longer its page's contents: it is retained if it must be, or else dropped. */
void cache_supersede(struct cache *cache, uint32_t frame);

/* Forgets a live or retained frame. If it is pinned, its memory is reused only after the last unpin. */
void cache_drop(struct cache *cache, uint32_t frame);

/* Changes a live frame that is neither pinned nor to be retained. Any sector that it covers in part is valid. */
void cache_write(struct cache *cache, uint32_t frame, uint32_t within, uint32_t length, const void *bytes);

/* Makes every sector valid, taking the invalid ones from a page that was read from the store. */
void cache_fill(struct cache *cache, uint32_t frame, const char *page_bytes);

/* The store holds the frame durably. */
void cache_mark_clean(struct cache *cache, uint32_t frame);

void cache_set_flag(struct cache *cache, uint32_t frame, uint8_t flag, bool on);

void cache_pin(struct cache *cache, uint32_t frame);
void cache_unpin(struct cache *cache, uint32_t frame);

/* A pin that outlasts the worker, for a write to the store. */
void cache_begin_io(struct cache *cache, uint32_t frame);
void cache_end_io(struct cache *cache, uint32_t frame);

/*
 * Evicts towards keep_frames, and gives the memory of free frames back to the system and the budget. It does a
 * fraction of a millisecond's work, and returns whether more could be done at once.
 */
bool cache_shrink(struct cache *cache, uint32_t keep_frames);

/* Returns NULL, or the rule that is broken. */
const char *cache_check(const struct cache *cache);
