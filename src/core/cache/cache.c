/* Finds, adds, changes, pins and evicts frames. The numbered rules are those of "Changing the arena" in README.md. */
#include "core/cache/state.h"

#include <string.h>

/* The most that one call of cache_shrink evicts. */
enum { SHRINK_FRAMES = 1024 };

_Alignas(FRAME_BYTES) const char cache_zero_frame[FRAME_BYTES] = {0};

/* ---- Finding frames ---- */

uint32_t cache_find_dirty(const struct cache *cache, uint64_t page, uint32_t epoch)
{
    uint32_t frame = index_first(&cache->head.arena, page);
    for (; frame != NO_FRAME; frame = index_next(&cache->head.arena, frame)) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.dirty && cache_frame_epoch(cache, frame) == epoch)
            break;
    }
    return frame;
}

uint32_t cache_find_marked(const struct cache *cache, uint64_t page, uint8_t fill_mark, uint32_t after)
{
    uint32_t frame = after == NO_FRAME ? index_first(&cache->head.arena, page) : index_next(&cache->head.arena, after);
    while (frame != NO_FRAME && (cache_fill_mark(cache, frame) != fill_mark || cache_tag(cache, frame).page != page))
        frame = index_next(&cache->head.arena, frame);
    return frame;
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

uint32_t cache_frames_end(const struct cache *cache)
{
    return cache->free_frames.touched;
}

bool cache_is_dirty(const struct cache *cache, uint32_t frame)
{
    /* Reading a hole's descriptor would allocate it. */
    if (bitset_has(&cache->free_frames.holes, frame))
        return false;
    struct tag tag = cache_tag(cache, frame);
    return tag.flags & (TAG_LIVE | TAG_RETAINED) && tag.dirty;
}

void cache_expect_reads(const struct cache *cache, const uint64_t *offsets, size_t count)
{
    const struct arena *arena = &cache->head.arena;
    for (size_t at = 0; at < count; at++)
        __builtin_prefetch((const void *)index_head(arena, offsets[at] / FRAME_BYTES));
    for (size_t at = 0; at < count; at++) {
        uint32_t frame = index_first(arena, offsets[at] / FRAME_BYTES);
        if (frame >= arena->capacity_frames)
            continue;
        __builtin_prefetch(&arena->descriptors[frame]);
        __builtin_prefetch(cache_use(cache, frame));
    }
}

/* ---- Epochs ---- */

void cache_advance_epoch(struct cache *cache)
{
    uint32_t next = cache_open_epoch(cache) + 1;
    cache_set_epoch_began_ns(cache, next, 0);
    arena_store(&cache->head.arena, &cache->head.arena.header->open_epoch, next);
}

uint64_t cache_epoch_began_ns(const struct cache *cache, uint32_t epoch)
{
    return atomic_load(&cache->head.arena.header->epoch_began_ns[epoch % EPOCH_SLOTS]);
}

void cache_set_epoch_began_ns(struct cache *cache, uint32_t epoch, uint64_t began_ns)
{
    arena_store(&cache->head.arena, &cache->head.arena.header->epoch_began_ns[epoch % EPOCH_SLOTS], began_ns);
}

bool cache_committed_epoch(const struct cache *cache, uint32_t *epoch)
{
    uint64_t word = atomic_load(&cache->head.arena.header->committed_epoch);
    if (word)
        *epoch = (uint32_t)(word - 1);
    return word;
}

void cache_set_committed_epoch(struct cache *cache, uint32_t epoch)
{
    arena_store(&cache->head.arena, &cache->head.arena.header->committed_epoch, (uint64_t)epoch + 1);
}

void cache_clear_committed_epoch(struct cache *cache)
{
    arena_store(&cache->head.arena, &cache->head.arena.header->committed_epoch, 0);
}

void cache_set_journal_needed(struct cache *cache, bool is_needed)
{
    arena_store(&cache->head.arena, &cache->head.arena.header->journal_is_needed, is_needed);
}

/* ---- Changing frames ---- */

static void set_version(struct cache *cache, uint32_t frame, uint64_t version)
{
    /* A reader without the lock relies on never seeing a version twice. */
    ASSERT_SLOW(version > atomic_load(&cache->head.arena.descriptors[frame].version));
    arena_store(&cache->head.arena, &cache->head.arena.descriptors[frame].version, version);
}

static bool evict(struct cache *cache, bool spares_active)
{
    uint32_t victim = cache->head.has_store ? pageout_find_victim(&cache->pageout, spares_active) : NO_FRAME;
    if (victim == NO_FRAME)
        return false;
    /* Invariant 2: a frame is dropped only when the store holds its bytes durably. */
    ASSERT(!cache_tag(cache, victim).dirty && !cache_stage(cache, victim));
    ASSERT(!cache_is_pinned(cache, victim) && !cache_fill_mark(cache, victim));
    pageout_evicting(&cache->pageout, victim, cache_tag(cache, victim).page);
    cache_drop(cache, victim);
    return true;
}

bool cache_make_room_gently(struct cache *cache, uint64_t now_ns)
{
    return cache->index.entries < cache->account.granted ||
           budget_take(&cache->account, free_frames_batch(&cache->free_frames), now_ns) || evict(cache, true);
}

/* A frame that only replaces another does not count against the budget, and may come from the reserve. */
static uint32_t allocate(struct cache *cache, bool replaces, uint64_t now_ns)
{
    struct account *account = &cache->account;
    uint32_t batch_frames = free_frames_batch(&cache->free_frames);
    if (!cache->free_frames.spare.count && account->granted < cache->free_frames.used + batch_frames)
        budget_take(account, cache->free_frames.used + batch_frames - account->granted, now_ns);
    do {
        if (replaces || cache->index.entries < account->granted) {
            uint32_t frame = free_frames_take(&cache->free_frames, account->granted + ARENA_RESERVE_FRAMES);
            if (frame != NO_FRAME)
                return frame;
        }
    } while (budget_take(account, batch_frames, now_ns) || evict(cache, false));
    return NO_FRAME;
}

/* Rule 2: the tag is written last. The frame's bytes are already in place. */
static void publish(struct cache *cache, uint32_t frame, struct tag tag)
{
    ASSERT_SLOW(!cache_tag(cache, frame).flags && !cache_is_pinned(cache, frame));
    /* Invariant 5: memory stays within the budget. */
    ASSERT_SLOW(cache->free_frames.used + cache->free_frames.spare.count <=
                cache->account.granted + ARENA_RESERVE_FRAMES);
    struct descriptor *descriptor = &cache->head.arena.descriptors[frame];
    descriptor->sequence = arena_tick(&cache->head.arena);
    descriptor->epoch = cache_open_epoch(cache);
    set_version(cache, frame, descriptor->sequence);
    arena_set_tag(&cache->head.arena, frame, tag);
    index_insert(&cache->index, frame);
    occupancy_add(&cache->occupancy, tag.page);
}

uint32_t cache_add(struct cache *cache, uint64_t page, bool zeroed, uint64_t now_ns)
{
    ASSERT_SLOW(cache_find(cache, page) == NO_FRAME);
    uint32_t frame = allocate(cache, false, now_ns);
    if (frame == NO_FRAME)
        return NO_FRAME;
    if (zeroed)
        memset(arena_frame(&cache->head.arena, frame), 0, FRAME_BYTES);
    publish(cache, frame, (struct tag){.page = page, .flags = TAG_LIVE, .valid = zeroed ? ALL_SECTORS : 0});
    if (cache->head.has_store)
        pageout_add(&cache->pageout, frame, page);
    return frame;
}

uint32_t cache_copy(struct cache *cache, uint32_t original, uint64_t now_ns)
{
    /* The original is pinned or dirty, so making room cannot evict it. */
    ASSERT(cache_is_pinned(cache, original) || cache_must_retain(cache, original));
    uint32_t copy = allocate(cache, !cache_must_retain(cache, original), now_ns);
    if (copy == NO_FRAME)
        return NO_FRAME;
    memcpy(arena_frame(&cache->head.arena, copy), arena_frame(&cache->head.arena, original), FRAME_BYTES);
    struct tag tag = cache_tag(cache, original);
    tag.flags = TAG_LIVE;
    publish(cache, copy, tag);
    cache_use(cache, copy)->fill = cache_use(cache, original)->fill;
    /* Rule 4: the rebuild must take the copy for the newer. */
    ASSERT_SLOW(cache_sequence(cache, copy) > cache_sequence(cache, original));
    pageout_replace(&cache->pageout, original, copy);
    return copy;
}

/* Makes the frame retained or free. The new version fails any reader's copy that began under the old tag. */
static void withdraw(struct cache *cache, uint32_t frame, struct tag replacement)
{
    struct tag tag = cache_tag(cache, frame);
    if (tag.flags & TAG_LIVE)
        occupancy_remove(&cache->occupancy, tag.page);
    pageout_remove(&cache->pageout, frame);
    replacement.flags |= tag.flags & TAG_IN_IO;
    arena_set_tag(&cache->head.arena, frame, replacement);
    set_version(cache, frame, arena_tick(&cache->head.arena));
}

void cache_drop(struct cache *cache, uint32_t frame)
{
    ASSERT_SLOW(cache_holds(cache, frame));
    index_remove(&cache->index, frame);
    withdraw(cache, frame, (struct tag){0});
    if (!cache_use(cache, frame)->pins)
        free_frames_put(&cache->free_frames, frame);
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

void cache_fill(struct cache *cache, uint32_t frame, const char *page_bytes)
{
    ASSERT_SLOW(cache_fill_mark(cache, frame) && cache_holds(cache, frame));
    /* Nobody reads an invalid sector, so the version can stay, and pins do not matter. */
    struct tag tag = cache_tag(cache, frame);
    sectors_copy(arena_frame(&cache->head.arena, frame), page_bytes, (uint8_t)~tag.valid);
    tag.valid = ALL_SECTORS;
    arena_set_tag(&cache->head.arena, frame, tag);
}

static bool is_over_older_range(const struct cache *cache, uint32_t frame)
{
    for (uint32_t at = 0; at < cache->ranges.count; at++) {
        const struct range_record *record = cache_range(cache, cache->ranges.slots[at]);
        if (record->sequence < cache_sequence(cache, frame) &&
            cache_range_covers(cache, record, cache_tag(cache, frame).page))
            return true;
    }
    return false;
}

void cache_mark_clean(struct cache *cache, uint32_t frame)
{
    struct tag tag = cache_tag(cache, frame);
    ASSERT(tag.dirty && !(tag.flags & TAG_IN_IO));
    /* Rule 5: if the frame were evicted while such a record stood, its page would read as zeroes. */
    ASSERT_SLOW(!is_over_older_range(cache, frame));
    if (tag.flags & TAG_RETAINED) {
        cache_drop(cache, frame);
        return;
    }
    tag.dirty = 0;
    arena_set_tag(&cache->head.arena, frame, tag);
    pageout_cleaned(&cache->pageout, frame);
}

static void set_flag(struct cache *cache, uint32_t frame, uint8_t flag, bool on)
{
    struct tag tag = cache_tag(cache, frame);
    tag.flags = (uint8_t)(on ? tag.flags | flag : tag.flags & ~flag);
    arena_set_tag(&cache->head.arena, frame, tag);
}

void cache_set_ahead_mark(struct cache *cache, uint32_t frame, uint8_t pages)
{
    set_flag(cache, frame, TAG_AHEAD, true);
    cache_use(cache, frame)->ahead_pages = pages;
}

uint8_t cache_take_ahead_mark(struct cache *cache, uint32_t frame)
{
    set_flag(cache, frame, TAG_AHEAD, false);
    return cache_use(cache, frame)->ahead_pages;
}

/* ---- Pins and lists ---- */

void cache_pin(struct cache *cache, uint32_t frame)
{
    ASSERT_SLOW(cache_tag(cache, frame).flags);
    if (!cache_use(cache, frame)->pins++)
        cache->pinned_frames++;
}

void cache_unpin(struct cache *cache, uint32_t frame)
{
    ASSERT(cache_is_pinned(cache, frame));
    if (--cache_use(cache, frame)->pins)
        return;
    cache->pinned_frames--;
    if (!cache_holds(cache, frame))
        free_frames_put(&cache->free_frames, frame);
}

void cache_begin_io(struct cache *cache, uint32_t frame)
{
    /* Invariant 4: no two writes of one frame are in flight. */
    ASSERT(cache_tag(cache, frame).dirty && !(cache_tag(cache, frame).flags & TAG_IN_IO));
    if (cache_is_whole_disk(cache))
        arena_store(&cache->head.arena, &cache->head.arena.header->store_used, 1);
    cache_pin(cache, frame);
    set_flag(cache, frame, TAG_IN_IO, true);
}

void cache_end_io(struct cache *cache, uint32_t frame)
{
    ASSERT(cache_tag(cache, frame).flags & TAG_IN_IO);
    set_flag(cache, frame, TAG_IN_IO, false);
    cache_unpin(cache, frame);
}

void cache_init_list(const struct cache *cache, struct frame_list *list)
{
    *list = (struct frame_list){cache->head.uses, WRITEBACK_CHAIN, NO_FRAME, NO_FRAME, 0};
}

/* ---- Eviction ---- */

void cache_touch_in_order(struct cache *cache, uint32_t frame)
{
    pageout_renew(&cache->pageout, frame);
}

void cache_touch_referenced(struct cache *cache, uint64_t word)
{
    for (uint32_t bits = (uint32_t)word; bits; bits &= bits - 1) {
        uint64_t frame = (word >> 32) * REFERENCE_GROUP_FRAMES + (unsigned)__builtin_ctz(bits);
        if (frame >= cache->free_frames.touched || bitset_has(&cache->free_frames.holes, (uint32_t)frame) ||
            bitset_has(&cache->free_frames.spare, (uint32_t)frame))
            continue;
        _Atomic uint8_t *references = &cache_use(cache, (uint32_t)frame)->references;
        uint8_t count = atomic_load_explicit(references, memory_order_relaxed);
        if (count < MAX_REFERENCES)
            atomic_store_explicit(references, (uint8_t)(count + 1), memory_order_relaxed);
    }
}

bool cache_scan_was_cut_short(const struct cache *cache)
{
    return cache->pageout.was_cut_short;
}

void cache_forget_short_scan(struct cache *cache)
{
    cache->pageout.was_cut_short = false;
}

uint32_t cache_next_laundry(const struct cache *cache)
{
    return pageout_next_laundry(&cache->pageout);
}

void cache_take_laundry(struct cache *cache, uint32_t frame)
{
    ASSERT(cache_use(cache, frame)->queue == QUEUE_LAUNDRY);
    pageout_wash(&cache->pageout, frame);
}

void cache_redirtied(struct cache *cache, uint32_t frame)
{
    pageout_redirtied(&cache->pageout, frame);
}

/* ---- Memory ---- */

uint32_t cache_limit_frames(const struct cache *cache)
{
    return cache->account.most_frames;
}

uint32_t cache_granted_frames(const struct cache *cache)
{
    return cache->account.granted;
}

uint32_t cache_used_frames(const struct cache *cache)
{
    return cache->free_frames.used;
}

uint32_t cache_pinned_frames(const struct cache *cache)
{
    return cache->pinned_frames;
}

bool cache_is_full(const struct cache *cache)
{
    return cache->index.entries >= cache->account.granted;
}

struct allowance cache_review_budget(struct cache *cache, bool is_dirty, uint64_t drain_bytes_per_second,
                                     uint64_t now_ns)
{
    return budget_review(&cache->account, is_dirty, drain_bytes_per_second, now_ns);
}

void cache_leave_budget(struct cache *cache)
{
    budget_leave(&cache->account);
}

uint32_t cache_ceiling_frames(const struct cache *cache)
{
    return cache->head.arena.capacity_frames - ARENA_RESERVE_FRAMES;
}

int cache_set_limit(struct cache *cache, uint32_t limit_frames, struct failure *failure)
{
    limit_frames = MIN(limit_frames, cache_ceiling_frames(cache));
    if (cache->free_frames.wired_frames) {
        int error = free_frames_wire(&cache->free_frames, limit_frames + ARENA_RESERVE_FRAMES, failure);
        if (error)
            return error;
    }
    budget_set_most(&cache->account, limit_frames);
    return 0;
}

void cache_overdraw(struct cache *cache, uint32_t frames)
{
    budget_overdraw(&cache->account, MIN(frames, cache_ceiling_frames(cache)));
}

bool cache_add_wired(struct cache *cache)
{
    struct free_frames *frames = &cache->free_frames;
    uint32_t backed = frames->used + frames->spare.count;
    if (backed >= frames->wired_frames)
        return false;
    budget_take(&cache->account, frames->wired_frames - backed, 0);
    uint32_t most = MIN(frames->wired_frames, cache->account.granted + ARENA_RESERVE_FRAMES);
    if (backed < most)
        free_frames_populate(frames, most - backed);
    return backed < most;
}

int cache_grow(struct cache *cache, uint64_t size_bytes, struct failure *failure)
{
    struct arena *arena = &cache->head.arena;
    ASSERT(size_bytes >= arena->size_bytes);
    if (!occupancy_grow(&cache->occupancy, divide_up(size_bytes, FRAME_BYTES), arena->capacity_frames))
        return fail_out_of_memory(failure);
    arena_store(arena, &arena->header->size_bytes, size_bytes);
    arena->size_bytes = size_bytes;
    return 0;
}

bool cache_shrink(struct cache *cache, uint32_t keep_frames)
{
    if (cache_add_wired(cache))
        return true;
    uint32_t evicted = 0;
    while (cache->index.entries > keep_frames && evicted < SHRINK_FRAMES && evict(cache, false))
        evicted++;
    bool more = free_frames_release(&cache->free_frames);
    uint32_t backed = cache->free_frames.used + cache->free_frames.spare.count;
    budget_keep(&cache->account, MAX(cache->index.entries, backed - MIN(backed, ARENA_RESERVE_FRAMES)));
    if (!more && !cache->free_frames.wired_frames)
        index_release(&cache->index);
    return more || evicted == SHRINK_FRAMES;
}

bool cache_suspect_strays(struct cache *cache)
{
    if (!free_frames_suspect_strays(&cache->free_frames))
        return false;
    /* A reader may have touched any bucket too. */
    cache->index.buckets_touched = cache->head.arena.max_buckets;
    return true;
}
