#include "core/cache/state.h"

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
    uint32_t victim = cache->head.has_store ? pageout_find_victim(&cache->pageout, spares_active) : NO_FRAME;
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
    if (cache->head.has_store)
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
    if (cache->head.has_store && sectors & ~tag.dirty) {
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

uint32_t cache_find_dirty(const struct cache *cache, uint64_t page, uint32_t epoch)
{
    uint32_t frame = index_first(&cache->arena, page);
    for (; frame != NO_FRAME; frame = index_next(&cache->arena, frame)) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.dirty && cache_frame_epoch(cache, frame) == epoch)
            break;
    }
    return frame;
}

uint32_t cache_find_marked(const struct cache *cache, uint64_t page, uint8_t fill_mark, uint32_t after)
{
    uint32_t frame = after == NO_FRAME ? index_first(&cache->arena, page) : index_next(&cache->arena, after);
    while (frame != NO_FRAME && (cache_fill_mark(cache, frame) != fill_mark || cache_tag(cache, frame).page != page))
        frame = index_next(&cache->arena, frame);
    return frame;
}

uint32_t cache_frames_end(const struct cache *cache)
{
    return cache->pool.touched;
}

bool cache_is_dirty(const struct cache *cache, uint32_t frame)
{
    /* Reading a hole's descriptor would allocate it. */
    if (bitset_has(&cache->pool.holes, frame))
        return false;
    struct tag tag = cache_tag(cache, frame);
    return tag.flags & (TAG_LIVE | TAG_RETAINED) && tag.dirty;
}

void cache_expect_reads(const struct cache *cache, const uint64_t *offsets, size_t count)
{
    const struct arena *arena = &cache->arena;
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

void cache_init_list(const struct cache *cache, struct frame_list *list)
{
    frame_list_init(list, cache->head.uses, WRITEBACK_CHAIN);
}

void cache_set_ahead_mark(struct cache *cache, uint32_t frame, uint8_t pages)
{
    cache_set_flag(cache, frame, TAG_AHEAD, true);
    cache_use(cache, frame)->ahead_pages = pages;
}

uint8_t cache_take_ahead_mark(struct cache *cache, uint32_t frame)
{
    cache_set_flag(cache, frame, TAG_AHEAD, false);
    return cache_use(cache, frame)->ahead_pages;
}

void cache_advance_epoch(struct cache *cache)
{
    uint32_t next = cache_open_epoch(cache) + 1;
    cache_set_epoch_began_ns(cache, next, 0);
    arena_store(&cache->arena, &cache->arena.header->open_epoch, next);
}

uint64_t cache_epoch_began_ns(const struct cache *cache, uint32_t epoch)
{
    return atomic_load(&cache->arena.header->epoch_began_ns[epoch % EPOCH_SLOTS]);
}

void cache_set_epoch_began_ns(struct cache *cache, uint32_t epoch, uint64_t began_ns)
{
    arena_store(&cache->arena, &cache->arena.header->epoch_began_ns[epoch % EPOCH_SLOTS], began_ns);
}

bool cache_committed_epoch(const struct cache *cache, uint32_t *epoch)
{
    uint64_t word = atomic_load(&cache->arena.header->committed_epoch);
    if (word)
        *epoch = (uint32_t)(word - 1);
    return word;
}

void cache_set_committed_epoch(struct cache *cache, uint32_t epoch)
{
    arena_store(&cache->arena, &cache->arena.header->committed_epoch, (uint64_t)epoch + 1);
}

void cache_clear_committed_epoch(struct cache *cache)
{
    arena_store(&cache->arena, &cache->arena.header->committed_epoch, 0);
}

void cache_set_journal_needed(struct cache *cache, bool is_needed)
{
    arena_store(&cache->arena, &cache->arena.header->journal_is_needed, is_needed);
}

uint32_t cache_range_count(const struct cache *cache)
{
    return cache->ranges.count;
}

uint32_t cache_range_slot(const struct cache *cache, uint32_t at)
{
    return cache->ranges.slots[at];
}

const struct range_record *cache_range(const struct cache *cache, uint32_t slot)
{
    return ranges_record(&cache->ranges, slot);
}

uint32_t cache_add_range(struct cache *cache, struct span pages, enum range_kind kind)
{
    return ranges_add(&cache->ranges, pages, kind);
}

void cache_retire_range(struct cache *cache, uint32_t slot, unsigned member)
{
    ranges_retire(&cache->ranges, slot, member);
}

struct span cache_range_member_span(const struct cache *cache, const struct range_record *record, unsigned member)
{
    return ranges_member_span(&cache->ranges, record, member);
}

bool cache_range_covers(const struct cache *cache, const struct range_record *record, uint64_t page)
{
    return ranges_covers(&cache->ranges, record, page);
}

const struct range_record *cache_find_range(const struct cache *cache, uint64_t page)
{
    return ranges_find(&cache->ranges, page);
}

uint64_t cache_next_range_change(const struct cache *cache, uint64_t page, uint64_t end)
{
    return ranges_next_change(&cache->ranges, page, end);
}

void cache_touch_in_order(struct cache *cache, uint32_t frame)
{
    pageout_renew(&cache->pageout, frame);
}

void cache_touch_referenced(struct cache *cache, uint64_t word)
{
    for (uint32_t bits = (uint32_t)word; bits; bits &= bits - 1) {
        uint64_t frame = (word >> 32) * REFERENCE_GROUP_FRAMES + (unsigned)__builtin_ctz(bits);
        if (frame < cache->pool.touched && !bitset_has(&cache->pool.holes, (uint32_t)frame) &&
            !bitset_has(&cache->pool.spare, (uint32_t)frame))
            pageout_touch(cache_use(cache, (uint32_t)frame));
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
    pageout_wash(&cache->pageout, frame);
}

void cache_redirtied(struct cache *cache, uint32_t frame)
{
    pageout_redirtied(&cache->pageout, frame);
}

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
    return cache->pool.used;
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

bool cache_suspect_strays(struct cache *cache)
{
    if (!pool_suspect_strays(&cache->pool))
        return false;
    /* A reader may have touched any bucket too. */
    cache->index.buckets_touched = cache->arena.max_buckets;
    return true;
}
