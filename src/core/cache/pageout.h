/*
 * Page-out chooses which frame to evict next. It is private to the cache.
 *
 *   new --> inactive --(used again)--> active
 *            |   ^ ^---(unused)----------'
 *      dirty v   | clean
 *            laundry --> write-back
 *
 * A page that is used once never leaves the inactive queue, so a long scan cannot push out the working set.
 * docs/internals/writeback.md compares the policies.
 */
#pragma once

#include "core/cache/cache.h"

enum pageout_queue {
    QUEUE_NONE,
    QUEUE_INACTIVE,
    QUEUE_LAPPED, /* on the inactive list, for its second lap */
    QUEUE_ACTIVE,
    QUEUE_SKIPPED, /* dirty, and left for the second pass */
    QUEUE_LAUNDRY, /* dirty, and waiting for write-back to take it */
    QUEUE_WASHING, /* taken by write-back */
    QUEUE_KINDS,
};

/*
 * Ghosts are pages that were evicted lately. Each is a 16-bit fingerprint, in a table with about one slot for each
 * cached frame. A new ghost overwrites its slot, so a ghost lasts, on average, until as many pages have been evicted as
 * the cache holds. A wrong answer only puts a frame on the wrong queue.
 */
struct ghosts {
    uint16_t *slots; /* room for the largest cache; only the first slot_count are touched */
    uint32_t slot_count;
};

struct pageout {
    enum pageout_policy policy;
    struct frame_use *uses;
    struct frame_list queues[QUEUE_KINDS];
    struct ghosts ghosts;
    bool was_cut_short; /* the last scan found nothing only because it ran out of steps, so scan again soon */
};

/*
 * Whether the frame is pinned or being filled. gcc would make `||` one wide load, which also reads `references`, and so
 * races with readers that hold no lock.
 */
static inline bool frame_use_is_busy(const struct frame_use *use)
{
    return (use->pins | use->fill) != 0;
}

/* Returns false when out of memory. Close it either way. */
bool pageout_open(struct pageout *pageout, enum pageout_policy policy, struct frame_use *uses, uint32_t most_frames);
void pageout_close(struct pageout *pageout);

void pageout_add(struct pageout *pageout, uint32_t frame, uint64_t page);
void pageout_remove(struct pageout *pageout, uint32_t frame);

/* The copy takes the original's place and history. */
void pageout_replace(struct pageout *pageout, uint32_t original, uint32_t copy);

/* A frame that was waiting to be cleaned goes to the front of the inactive queue, to be evicted next. */
void pageout_cleaned(struct pageout *pageout, uint32_t frame);

/* See cache_redirtied. */
void pageout_redirtied(struct pageout *pageout, uint32_t frame);

/* Puts a dirty frame in the laundry, unless it is there or has been taken from there. */
void pageout_launder(struct pageout *pageout, uint32_t frame);

/* See cache_promote. */
void pageout_promote(struct pageout *pageout, uint32_t frame);

/* For true LRU: the frame has been used, and goes to the back of the queue. */
void pageout_renew(struct pageout *pageout, uint32_t frame);

/*
 * Scans a bounded number of frames for one that can be dropped now, and queues the dirty ones on the way. Returns
 * NO_FRAME if it finds none. With spares_active it would rather find none than shrink the active queue below its share.
 */
uint32_t pageout_find_victim(struct pageout *pageout, bool spares_active);

/* The victim is about to be dropped. */
void pageout_evicting(struct pageout *pageout, uint32_t frame, uint64_t page);

/* The dirty frame that the scan most wants written, or NO_FRAME; write-back takes it with pageout_wash. */
static inline uint32_t pageout_next_laundry(const struct pageout *pageout)
{
    return pageout->queues[QUEUE_LAUNDRY].first;
}

void pageout_wash(struct pageout *pageout, uint32_t frame);
