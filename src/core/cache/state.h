/* The inside of a cache, for the files of this folder. All of it needs the disk's lock unless it says otherwise. */
#pragma once

#include "core/cache/cache.h"
#include "core/cache/pageout.h"

#include <sys/queue.h>

/* ---- budget.c ---- */

/* One disk's part of a budget. Its owner sets the first three fields, may read `granted`, and calls from one thread at
 * a time. */
struct account {
    uint32_t most_frames;
    void (*wake)(void *context); /* memory is wanted back, or has come back */
    void *context;

    uint32_t granted;
    struct budget *budget;
    uint64_t starved_until_ns; /* it was refused frames lately */
    uint64_t drain_bytes_per_second;
    bool is_dirty;
    LIST_ENTRY(account) link;
};

/* Grants the floor, or the frames that the disk already holds if those are more. */
void budget_join(struct budget *budget, struct account *account, uint32_t held_frames);
void budget_leave(struct account *account);

/* Changes `most_frames`, and grants any more that the floor has come to. */
void budget_set_most(struct account *account, uint32_t most_frames);

/* Raises `granted` by up to `frames`, and says whether it rose at all. */
bool budget_take(struct account *account, uint32_t frames, uint64_t now_ns);

/* Lowers `granted` to `frames`, or to the floor. */
void budget_keep(struct account *account, uint32_t frames);

/* Raises the grant to this many frames, whatever the budget has left. */
void budget_overdraw(struct account *account, uint32_t frames);

/* See cache_review_budget. */
struct allowance budget_review(struct account *account, bool is_dirty, uint64_t drain_bytes_per_second,
                               uint64_t now_ns);

/* ---- index.c ---- */

/* What the index's one writer knows about it. The table itself is in the arena. */
struct index {
    const struct arena *arena;
    uint32_t entries;
    uint32_t buckets_touched; /* no bucket from here on has memory behind it */
};

/* Makes the index empty. */
void index_reset(struct index *index, const struct arena *arena);

/* Both take the page from the frame's tag. */
void index_insert(struct index *index, uint32_t frame);
void index_remove(struct index *index, uint32_t frame);

/* Returns the memory of buckets that the table has shrunk out of. */
void index_release(struct index *index);

/* ---- occupancy.c ---- */

enum { CHUNK_PAGES = 64 };

struct occupancy {
    uint32_t *roots;          /* by region; a node's number, or 0 */
    struct chunk_node *nodes; /* from number 1; only those that were ever used take memory */
    uint32_t region_count, used_nodes, first_free;
    unsigned region_bits; /* a region has 2 to this power of chunks */
};

/* Returns false when out of memory. Close it either way. */
bool occupancy_open(struct occupancy *occupancy, uint64_t disk_pages, uint32_t most_frames);
void occupancy_close(struct occupancy *occupancy);

/* Files the chunks again for a larger disk. Returns false, and changes nothing, when out of memory. */
bool occupancy_grow(struct occupancy *occupancy, uint64_t disk_pages, uint32_t most_frames);

/* The page has gained, or lost, a live frame. */
void occupancy_add(struct occupancy *occupancy, uint64_t page);
void occupancy_remove(struct occupancy *occupancy, uint64_t page);

/* The part of `pages` that lies in the first of its chunks to have a frame. If none has, it is empty, at their end. */
struct span occupancy_next(const struct occupancy *occupancy, struct span pages);

/* ---- free_frames.c ---- */

/* A set of frames that finds its lowest member quickly. Untouched parts take no memory. */
struct bitset {
    uint64_t *words, *summary; /* a summary bit is set for each word that is not 0 */
    uint32_t count;
    uint32_t first_summary; /* the summary's words before this one are 0 */
};

static inline bool bitset_has(const struct bitset *set, uint32_t member)
{
    return set->words[member / 64] >> member % 64 & 1;
}

struct free_frames {
    const struct arena *arena;
    struct frame_use *uses;
    struct bitset spare, holes;
    uint32_t touched; /* frames from here on are holes too */
    uint32_t used;    /* the frames that are not free */
    uint32_t huge_pages_to_skip;
    uint32_t wired_frames; /* how many are to have locked memory behind them, used or not; 0 unless wired */

    bool is_sweeping;
    uint32_t sweep_frame;  /* how far the sweep has come */
    int64_t surplus_bytes; /* the least that the arena has held beside its frames since the last sweep */
};

/* Every frame that the arena has ever touched starts out as used. */
int free_frames_open(struct free_frames *frames, const struct arena *arena, struct failure *failure);
void free_frames_close(struct free_frames *frames);

/* Sets wired_frames, and makes sure that the process may lock so many. It allocates none of them. */
int free_frames_wire(struct free_frames *frames, uint32_t count, struct failure *failure);

/* Locks the memory of the frames that are not holes, such as those which an earlier worker left. */
int free_frames_lock_backed(struct free_frames *frames, struct failure *failure);

/* Puts memory behind the lowest run of holes, up to `most` frames and one huge page, and makes them spare. */
void free_frames_populate(struct free_frames *frames, uint32_t most);

/* How many frames at a time free_frames_take would like to put memory behind. */
uint32_t free_frames_batch(const struct free_frames *frames);

/* Returns NO_FRAME if that would put memory behind more than most_frames. */
uint32_t free_frames_take(struct free_frames *frames, uint32_t most_frames);
void free_frames_put(struct free_frames *frames, uint32_t frame);

/* See cache_suspect_strays. */
bool free_frames_suspect_strays(struct free_frames *frames);

/* Turns some spare frames into holes: a fraction of a millisecond's work. Returns whether any are left to do. */
bool free_frames_release(struct free_frames *frames);

/* ---- The cache ---- */

/* The arena's range table, by age. */
struct ranges {
    uint32_t count;
    uint16_t slots[RANGE_SLOTS]; /* the first `count` are in use, oldest first; the rest are free */
};

struct cache {
    struct cache_head head; /* first, for the inline functions of cache.h */
    const struct layout *layout;
    struct index index;
    struct occupancy occupancy;
    struct free_frames free_frames;
    struct ranges ranges;
    struct pageout pageout;
    struct account account;

    uint32_t pinned_frames;
    uint32_t inherited_frames; /* pinned until an earlier worker's writes are known to be over */
};

_Static_assert(offsetof(struct cache, head) == 0, "cache_head casts a cache to its head");

/* Puts memory behind some more frames of a wired cache. Returns false if it has all that it should, or can get. */
bool cache_add_wired(struct cache *cache);

/* Finds the range records that the arena holds. */
void ranges_open(struct cache *cache);

static inline struct frame_use *cache_use(const struct cache *cache, uint32_t frame)
{
    return &cache->head.uses[frame];
}

/* Whether the frame, which is not a hole, is live or retained. */
static inline bool cache_holds(const struct cache *cache, uint32_t frame)
{
    return cache_tag(cache, frame).flags & (TAG_LIVE | TAG_RETAINED);
}
