/*
 * The cache holds one disk's pages in the frames of its arena, within a memory budget.
 *
 * It decides which frame holds a page and which frame is evicted next, and it changes the arena in an order that lets a
 * new worker rebuild it after a crash. It does no I/O: the disk fills frames, and write-back cleans them.
 *
 * Every function on a cache needs the disk's lock, unless it says otherwise. README.md has the access rules.
 */
#pragma once

#include "core/arena/arena.h"
#include "store/store.h"

/* The pages, or bytes, from `start` up to but not including `end`. */
struct span {
    uint64_t start, end;
};

/* ---- The budget ---- */

/*
 * The memory that the disks of one pool share. It is safe to use from any thread.
 *
 * Disks take frames as they need them. When none is left, a cache that holds more than an even share gives some back
 * to one that holds less. A memory disk cannot wait for that, so memory disks and caches should not share a budget.
 */
struct budget;

/*
 * `bytes` counts data, without its bookkeeping. Each of the disk_count disks gets a floor that the others
 * cannot take, so `bytes` is at least DISK_MIN_MEMORY_BYTES for each. Returns NULL when out of memory.
 */
struct budget *budget_create(uint64_t bytes, unsigned disk_count);
void budget_destroy(struct budget *budget);

/* Changes the total. Caches that then hold too much give some back. Call cache_set_limit for each of them next. */
void budget_resize(struct budget *budget, uint64_t bytes);

/* Says that a disk which is not using the budget never will again. Its floor is freed, and the even shares grow. */
void budget_forget_disk(struct budget *budget);

/* Sets a floor aside for one more disk. The even shares shrink, and caches that hold too much give some back. */
void budget_expect_disk(struct budget *budget);

/* ---- Opening and closing ---- */

/* How the cache chooses a frame to evict. docs/internals/writeback.md compares the policies. */
enum pageout_policy {
    PAGEOUT_S3_FIFO,  /* a short inactive queue; a page that returns soon after its eviction goes straight to active */
    PAGEOUT_ONE_PASS, /* cleans dirty frames as the scan meets them */
    PAGEOUT_SECOND_LAP, /* cleans a dirty frame the second time that the scan meets it */

    /* Baselines, which only the simulator chooses. */
    PAGEOUT_TWO_PASS, /* steps over dirty frames, and cleans a few only when a whole pass found nothing clean */
    PAGEOUT_LRU,
    PAGEOUT_POLICIES,
};

const char *pageout_policy_name(enum pageout_policy policy);

struct cache_config {
    struct budget *budget;
    const struct layout *layout; /* NULL for a memory disk, whose frames are never dirty and never evicted */
    enum pageout_policy pageout;
    uint32_t limit_frames;               /* the most that it may hold; 0 for all that the arena has room for */
    bool wired;                          /* allocate and lock that much now */
    bool store_is_blank;                 /* the store holds only what this arena has written to it */
    void (*wake)(void *context);         /* the budget wants memory back, or has some again; called from any thread */
    void (*before_store)(void *context); /* optional: see `struct arena` */
    void *context;
};

struct cache;

/*
 * Maps the arena, whose descriptor stays the caller's. Until cache_open, only cache_arena, cache_disk_bytes and
 * cache_destroy may be called. `*result` is NULL after a failure.
 */
int cache_create(int arena_fd, struct cache **result, struct failure *failure);

/* Rebuilds the cache from whatever the arena holds, and joins the budget. After a failure, destroy the cache. */
int cache_open(struct cache *cache, const struct cache_config *config, struct failure *failure);

/* The arena keeps its contents. `cache` may be NULL. */
void cache_destroy(struct cache *cache);

/* Says that no I/O of an earlier worker is in flight any more, so the frames that it was writing can be unpinned. */
void cache_release_inherited(struct cache *cache);

/* Checks the cache's structures against each other. Returns NULL, or the rule that is broken. */
const char *cache_check(const struct cache *cache);

/* ---- What the inline functions need ---- */

/*
 * The two types below are the cache's own: use the functions, and never the fields. They are visible because every read
 * and write looks at them several times for each page, and a call for each look would cost more than the look.
 */

enum { MAX_REFERENCES = 3 };
enum frame_chain { PAGEOUT_CHAIN, WRITEBACK_CHAIN };

/* What only the running worker knows about a frame. All but the links are zero for a free frame. */
struct frame_use {
    uint64_t dirtied_ns; /* see cache_stamp_ns */
    struct frame_link {
        uint32_t previous, next;
    } links[2];                 /* indexed by enum frame_chain */
    uint32_t ahead_pages : 8;   /* see cache_set_ahead_mark */
    uint32_t idle_passes : 2;   /* see cache_age */
    uint32_t pins : 22;         /* see cache_pin */
    uint8_t stage;              /* see cache_stage */
    uint8_t queue;              /* the page-out queue that the frame is on */
    uint8_t fill;               /* see cache_fill_mark */
    _Atomic uint8_t references; /* recent uses, up to MAX_REFERENCES; readers add to it without the lock */
};

/* The first member of `struct cache`. */
struct cache_head {
    struct arena arena;
    struct frame_use *uses; /* one for each frame */
    bool has_store, orders_uses;
    /* Readers write this, so it has a processor cache line apart from the fields above, which never change. */
    _Alignas(64) _Atomic uint64_t last_touched_page;
};

static inline struct cache_head *cache_head(const struct cache *cache)
{
    return (struct cache_head *)cache;
}

/* ---- Finding frames ---- */

/* For reader_copy, which needs no lock. Only the cache changes the arena. */
static inline const struct arena *cache_arena(const struct cache *cache)
{
    return &cache_head(cache)->arena;
}

/* The size of the disk. It needs no lock. */
static inline uint64_t cache_disk_bytes(const struct cache *cache)
{
    return cache_arena(cache)->size_bytes;
}

static inline struct tag cache_tag(const struct cache *cache, uint32_t frame)
{
    return arena_tag(cache_arena(cache), frame);
}

/* The frame's FRAME_BYTES bytes. They change only through a write and cache_fill. */
static inline const char *cache_bytes(const struct cache *cache, uint32_t frame)
{
    return arena_frame(cache_arena(cache), frame);
}

/* What a page that is known to be zeroes can be read from. */
extern const char cache_zero_frame[FRAME_BYTES];

/* Orders the frames of one page and the range records over it: the greater is the newer. */
static inline uint64_t cache_sequence(const struct cache *cache, uint32_t frame)
{
    return cache_arena(cache)->descriptors[frame].sequence;
}

/* The epoch that the frame's dirty sectors belong to. */
static inline uint32_t cache_frame_epoch(const struct cache *cache, uint32_t frame)
{
    return cache_arena(cache)->descriptors[frame].epoch;
}

/* The page's live frame, or NO_FRAME. Left to itself, the compiler makes this a call in the path of a write. */
static inline __attribute__((always_inline)) uint32_t cache_find(const struct cache *cache, uint64_t page)
{
    uint32_t frame = index_first(cache_arena(cache), page);
    for (; frame != NO_FRAME; frame = index_next(cache_arena(cache), frame)) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.flags & TAG_LIVE)
            break;
    }
    return frame;
}

/* The page's dirty frame, live or retained, of this epoch; or NO_FRAME. */
uint32_t cache_find_dirty(const struct cache *cache, uint64_t page, uint32_t epoch);

/*
 * Goes through the page's frames, live or retained, that bear this fill mark. `after` is NO_FRAME to get the first, and
 * then the frame that was last returned. Returns NO_FRAME at the end.
 */
uint32_t cache_find_marked(const struct cache *cache, uint64_t page, uint8_t fill_mark, uint32_t after);

/* The first page of the span that has a live frame, or the span's end. */
uint64_t cache_next_page(const struct cache *cache, struct span pages);

/* Where to end the span so that searching all of it looks up at most `lookups` pages. It is never made empty. */
uint64_t cache_bound_search(const struct cache *cache, struct span pages, uint64_t lookups);

/* Every frame that is in use has a lower number than this. */
uint32_t cache_frames_end(const struct cache *cache);

/* Whether a frame below cache_frames_end, which may be free, holds anything that is not durable. */
bool cache_is_dirty(const struct cache *cache, uint32_t frame);

/* Starts loading what a lookup of each of these byte offsets will need. It needs no lock. */
void cache_expect_reads(const struct cache *cache, const uint64_t *offsets, size_t count);

/* ---- Epochs: the words in the arena's header that a new worker goes on from ---- */

/* The epoch that new writes join. */
static inline uint32_t cache_open_epoch(const struct cache *cache)
{
    return (uint32_t)atomic_load_explicit(&cache_arena(cache)->header->open_epoch, memory_order_relaxed);
}

/* Closes the open epoch and opens the next, which has not begun. */
void cache_advance_epoch(struct cache *cache);

/* When one of the last EPOCH_SLOTS epochs took its first write, or 0 if it has not begun. */
uint64_t cache_epoch_began_ns(const struct cache *cache, uint32_t epoch);
void cache_set_epoch_began_ns(struct cache *cache, uint32_t epoch, uint64_t began_ns);

/* Whether the journal holds a committed epoch. If it does, `*epoch` is set to its number. */
bool cache_committed_epoch(const struct cache *cache, uint32_t *epoch);
void cache_set_committed_epoch(struct cache *cache, uint32_t epoch);
void cache_clear_committed_epoch(struct cache *cache);

/* Sets what arena_needs_journal answers. */
void cache_set_journal_needed(struct cache *cache, bool is_needed);

/* ---- Resets of an overlay ---- */

/* See arena_resets. It needs no lock. */
static inline uint64_t cache_resets(const struct cache *cache)
{
    return arena_resets(cache_arena(cache));
}

/* Says that a reset begins, or ends. */
static inline void cache_count_reset(struct cache *cache)
{
    arena_store(cache_arena(cache), &cache_arena(cache)->header->resets, cache_resets(cache) + 1);
}

/* ---- Range records: zeroes and trims that are not yet durable ---- */

/* How many of the RANGE_SLOTS slots hold a record. */
uint32_t cache_range_count(const struct cache *cache);

/* The slot of a record, by age: `at` is 0 for the oldest, and less than the count. A record keeps its slot. */
uint32_t cache_range_slot(const struct cache *cache, uint32_t at);

/* The record in a slot. If the slot is free, the record has no members. */
const struct range_record *cache_range(const struct cache *cache, uint32_t slot);

/* Publishes a record in the open epoch, and returns its slot. The caller then drops the frames under it. */
uint32_t cache_add_range(struct cache *cache, struct span pages, enum range_kind kind);

/* Says that one member of the layout holds its part of the record durably. The last member frees the slot. */
void cache_retire_range(struct cache *cache, uint32_t slot, unsigned member);

/* The bytes of the member that the record covers. */
struct span cache_range_member_span(const struct cache *cache, const struct range_record *record, unsigned member);

/* Whether the page is under the record, and the page's member has not yet retired it. */
bool cache_range_covers(const struct cache *cache, const struct range_record *record, uint64_t page);

/* The newest record that covers the page, or NULL. */
const struct range_record *cache_find_range(const struct cache *cache, uint64_t page);

/* The first page after this one, and at most `end`, for which cache_find_range may give another answer. */
uint64_t cache_next_range_change(const struct cache *cache, uint64_t page, uint64_t end);

/* Whether nothing was ever written to a store, so that the frames are the whole disk. */
static inline bool cache_is_whole_disk(const struct cache *cache)
{
    return !atomic_load_explicit(&cache_arena(cache)->header->store_used, memory_order_relaxed);
}

/* Whether a page that has no live frame is known to be zeroes. */
static inline bool cache_absent_is_zero(const struct cache *cache, uint64_t page)
{
    return cache_is_whole_disk(cache) || cache_find_range(cache, page);
}

/* ---- What keeps a frame cached: pins, fill marks and write-back's stage ---- */

/* While a frame is pinned, its valid bytes do not change and its memory is not reused. Pins are counted. */
void cache_pin(struct cache *cache, uint32_t frame);
void cache_unpin(struct cache *cache, uint32_t frame);

static inline bool cache_is_pinned(const struct cache *cache, uint32_t frame)
{
    return cache_head(cache)->uses[frame].pins;
}

/* A pin for a write to the store. The arena records it, because the write can outlast the worker. */
void cache_begin_io(struct cache *cache, uint32_t frame);
void cache_end_io(struct cache *cache, uint32_t frame);

/* The caller's number for the read from a store that will complete the frame, or 0. A marked frame is not evicted. */
static inline uint8_t cache_fill_mark(const struct cache *cache, uint32_t frame)
{
    return cache_head(cache)->uses[frame].fill;
}

static inline void cache_set_fill_mark(struct cache *cache, uint32_t frame, uint8_t fill_mark)
{
    cache_head(cache)->uses[frame].fill = fill_mark;
}

/* How far write-back has come with the frame, in write-back's own numbers. A frame is evicted only at stage 0. */
static inline uint8_t cache_stage(const struct cache *cache, uint32_t frame)
{
    return cache_head(cache)->uses[frame].stage;
}

static inline void cache_set_stage(struct cache *cache, uint32_t frame, uint8_t stage)
{
    cache_head(cache)->uses[frame].stage = stage;
}

/* Write-back's stamp for the frame: that of the oldest write to it that no store operation carries yet. */
static inline uint64_t cache_stamp_ns(const struct cache *cache, uint32_t frame)
{
    return cache_head(cache)->uses[frame].dirtied_ns;
}

static inline void cache_set_stamp_ns(struct cache *cache, uint32_t frame, uint64_t stamp_ns)
{
    cache_head(cache)->uses[frame].dirtied_ns = stamp_ns;
}

/* ---- Lists of frames ---- */

/*
 * A list whose links are kept with the frames, so that it needs no memory of its own. Its owner embeds it, may move it
 * by assignment, and may read `first`, `last` and `count`. NO_FRAME ends it.
 */
struct frame_list {
    struct frame_use *uses;
    enum frame_chain chain;
    uint32_t first, last, count;
};

/* Makes an empty list for write-back. A frame can be on one such list at a time. */
void cache_init_list(const struct cache *cache, struct frame_list *list);

static inline struct frame_link *frame_list_link(const struct frame_list *list, uint32_t frame)
{
    return &list->uses[frame].links[list->chain];
}

static inline uint32_t frame_list_next(const struct frame_list *list, uint32_t frame)
{
    return frame_list_link(list, frame)->next;
}

/* Puts the frame in front of `before`, or at the end if that is NO_FRAME. */
static inline void frame_list_insert(struct frame_list *list, uint32_t frame, uint32_t before)
{
    uint32_t *to_previous = before == NO_FRAME ? &list->last : &frame_list_link(list, before)->previous;
    *frame_list_link(list, frame) = (struct frame_link){*to_previous, before};
    *(*to_previous == NO_FRAME ? &list->first : &frame_list_link(list, *to_previous)->next) = frame;
    *to_previous = frame;
    list->count++;
}

static inline void frame_list_remove(struct frame_list *list, uint32_t frame)
{
    struct frame_link link = *frame_list_link(list, frame);
    ASSERT_SLOW((link.previous == NO_FRAME ? list->first : frame_list_next(list, link.previous)) == frame);
    *(link.previous == NO_FRAME ? &list->first : &frame_list_link(list, link.previous)->next) = link.next;
    *(link.next == NO_FRAME ? &list->last : &frame_list_link(list, link.next)->previous) = link.previous;
    list->count--;
}

/* For checks: whether the links agree with each other and with the count. */
bool frame_list_is_sound(const struct frame_list *list);

/* ---- Changing frames ---- */

/* Gives the page, which has none, a live frame that is wholly invalid or else zeroed. NO_FRAME if there is no room. */
uint32_t cache_add(struct cache *cache, uint64_t page, bool zeroed, uint64_t now_ns);

/* Whether the frame belongs to a closed epoch that has still to write it. */
static inline bool cache_must_retain(const struct cache *cache, uint32_t frame)
{
    return cache_stage(cache, frame) && cache_frame_epoch(cache, frame) != cache_open_epoch(cache);
}

/*
 * Publishes a copy of a live frame that is pinned or must be retained, or returns NO_FRAME if there is no room. The
 * caller next passes the original to cache_supersede.
 */
uint32_t cache_copy(struct cache *cache, uint32_t original, uint64_t now_ns);

/* Says that the frame is no longer its page's contents. It is retained if it must be, or else dropped. */
void cache_supersede(struct cache *cache, uint32_t frame);

/* Forgets a live or retained frame. If it is pinned, its memory is reused only after the last unpin. */
void cache_drop(struct cache *cache, uint32_t frame);

/* Changes a live frame that is neither pinned nor to be retained. Any sector that it covers in part is valid. */
void cache_write(struct cache *cache, uint32_t frame, uint32_t within, uint32_t length, const void *bytes);

/* Makes every sector valid, taking the invalid ones from a page that was read from the store. */
void cache_fill(struct cache *cache, uint32_t frame, const char *page_bytes);

/* Says that the store holds the frame durably. A retained frame is dropped. */
void cache_mark_clean(struct cache *cache, uint32_t frame);

/* Sets TAG_AHEAD on the first of `pages` pages that one fill reads ahead, so that its reader comes to the disk. */
void cache_set_ahead_mark(struct cache *cache, uint32_t frame, uint8_t pages);

/* Clears the frame's TAG_AHEAD, and returns the number of pages that was set with it; 0 if a new worker lost it. */
uint8_t cache_take_ahead_mark(struct cache *cache, uint32_t frame);

/* ---- A write in three steps: claim, copy and commit. cache_write is all three. ---- */

/* Bytes on their way into claimed frames that are adjacent. */
struct cache_run {
    uint64_t at; /* counted from the first byte of frame 0 */
    const char *bytes;
    uint32_t length;
};

static inline struct cache_run cache_run_of(uint32_t frame, uint32_t within, uint32_t length, const void *bytes)
{
    return (struct cache_run){(uint64_t)frame * FRAME_BYTES + within, bytes, length};
}

/* Whether a write to the frame is unfinished. Until its commit, nobody else may use its bytes or change its tag. */
static inline bool cache_is_claimed(const struct cache *cache, uint32_t frame)
{
    /* Acquire: the bytes and the tag of the last write come before the even version. */
    return atomic_load_explicit(&cache_arena(cache)->descriptors[frame].version, memory_order_acquire) & 1;
}

/* Starts to fetch from memory what a write of this range will look at first. It needs no lock. */
void cache_expect_write(const struct cache *cache, struct reader_guesses *guesses, uint64_t offset, uint64_t length);

/* As cache_find, for an overwrite from `within` bytes into the page. It tries `guesses` first, unless that is NULL. */
uint32_t cache_find_to_write(const struct cache *cache, struct reader_guesses *guesses, uint64_t page, uint32_t within);

/* Claims these sectors of a frame that cache_write could change, and makes them dirty. */
void cache_claim(struct cache *cache, uint32_t frame, uint8_t sectors);

/*
 * Claims a live frame only if that changes nothing but its version, and returns whether it did. It needs no lock, as
 * long as the cache does not change meanwhile except by such claims, and by copies and commits.
 */
bool cache_claim_to_overwrite(struct cache *cache, uint32_t frame, uint8_t sectors);

/* Sets aside `count` versions for commits, VERSION_STEP apart, and returns the first. */
uint64_t cache_take_versions(struct cache *cache, uint32_t count);

/* These two need no lock. No frame of the run has had `version` before. */
void cache_copy_run(struct cache *cache, struct cache_run run);
void cache_commit_run(struct cache *cache, struct cache_run run, uint64_t version);

/* ---- Eviction ---- */

/* Whether cache_touch needs the lock. It does under true LRU, which moves a frame at each use. */
static inline bool cache_touch_needs_lock(const struct cache *cache)
{
    return cache_head(cache)->orders_uses;
}

/* The part of cache_touch that is not inline. */
void cache_touch_in_order(struct cache *cache, uint32_t frame);

/*
 * Counts a use of the page's frame. Small requests that work their way through one page count once. Without the lock a
 * use may be lost, or land on a frame that has been reused, which only blurs the history.
 */
static inline void cache_touch(struct cache *cache, uint32_t frame, uint64_t page)
{
    struct cache_head *head = cache_head(cache);
    if (!head->has_store)
        return;
    if (head->orders_uses) {
        cache_touch_in_order(cache, frame);
        return;
    }
    _Atomic uint8_t *references = &head->uses[frame].references;
    uint8_t count = atomic_load_explicit(references, memory_order_relaxed);
    if (count < MAX_REFERENCES && atomic_load_explicit(&head->last_touched_page, memory_order_relaxed) != page) {
        atomic_store_explicit(&head->last_touched_page, page, memory_order_relaxed);
        atomic_store_explicit(references, (uint8_t)(count + 1), memory_order_relaxed);
    }
}

/* Counts a use of each frame that one word of a client's `struct reference_map` names. The word may hold anything. */
void cache_touch_referenced(struct cache *cache, uint64_t word);

/* How much a cached page has been used lately. */
enum heat { HEAT_UNUSED, HEAT_USED, HEAT_REUSED, HEAT_BUSY, HEAT_LEVELS };

enum heat cache_heat(const struct cache *cache, uint32_t frame);

/* Treats a live frame as if it had proved that it is reused. */
void cache_promote(struct cache *cache, uint32_t frame);

/* Makes room for one more page, unless that would take a frame from the working set. Returns whether there is room. */
bool cache_make_room_gently(struct cache *cache, uint64_t now_ns);

/* Whether the last search for a frame to evict failed only because it ran out of steps, and is worth repeating soon. */
bool cache_scan_was_cut_short(const struct cache *cache);
void cache_forget_short_scan(struct cache *cache);

/* The laundry is the dirty frames that eviction is waiting for. This is the one to write first, or NO_FRAME. */
uint32_t cache_next_laundry(const struct cache *cache);

/* Takes a frame out of the laundry, because write-back is seeing to it. Once clean, it is the next to be evicted. */
void cache_take_laundry(struct cache *cache, uint32_t frame);

/* Says that write-back has to send the frame again. If it was taken from the laundry, it may be put there again. */
void cache_redirtied(struct cache *cache, uint32_t frame);

/* ---- Aging. A pass is cache_begin_aging, and then cache_age for each frame below cache_frames_end. ---- */

enum { CACHE_IDLE_PASSES = 3 };

void cache_begin_aging(struct cache *cache);

/*
 * A frame is *idle* once CACHE_IDLE_PASSES passes in a row have found it unused. If it is dirty, it then goes to the
 * laundry. Returns whether it is idle and could be dropped now. The frame may be free.
 */
bool cache_age(struct cache *cache, uint32_t frame);

/* ---- Memory ---- */

/* The most frames that the disk may ever hold. */
uint32_t cache_limit_frames(const struct cache *cache);

/* The highest limit that the arena has room for. */
uint32_t cache_ceiling_frames(const struct cache *cache);

/* Changes the limit, which cache_shrink then moves towards. It fails only if wired memory cannot be locked. */
int cache_set_limit(struct cache *cache, uint32_t limit_frames, struct failure *failure);

/* Lets it hold this many frames until it next shrinks, even beyond its limit and its budget. */
void cache_overdraw(struct cache *cache, uint32_t frames);

/* Makes the disk larger, for this worker and those after it. It fails only for want of memory. */
int cache_grow(struct cache *cache, uint64_t size_bytes, struct failure *failure);

/* How many the budget lets it hold now. */
uint32_t cache_granted_frames(const struct cache *cache);

/* How many are live, retained or pinned. */
uint32_t cache_used_frames(const struct cache *cache);
uint32_t cache_pinned_frames(const struct cache *cache);

/* Whether every frame that was granted holds a page. */
bool cache_is_full(const struct cache *cache);

struct allowance {
    uint32_t keep_frames;      /* less than was granted when another disk is short of memory */
    uint32_t available_frames; /* how many the disk could hold now */
    uint32_t share_frames;     /* its part of the whole, by drain rate, among the disks that have dirty data */
};

/* Tells the budget how the disk's write-back is doing, and returns what the disk may use. */
struct allowance cache_review_budget(struct cache *cache, bool is_dirty, uint64_t drain_bytes_per_second,
                                     uint64_t now_ns);

/* Gives all that was granted back to the budget, ahead of cache_destroy. The cache must add no frame afterwards. */
void cache_leave_budget(struct cache *cache);

/*
 * Evicts towards keep_frames, and gives the memory of free frames back to the system and the budget. A wired cache
 * keeps as much as its limit, and takes more if it has less. It does a
 * fraction of a millisecond's work, and returns whether more could be done at once.
 */
bool cache_shrink(struct cache *cache, uint32_t keep_frames);

/*
 * A reader without the lock may touch a hole in the arena, and that allocates it. If the arena has grown in a way that
 * its frames do not explain, this returns true, and the next calls of cache_shrink punch every hole again.
 */
bool cache_suspect_strays(struct cache *cache);
