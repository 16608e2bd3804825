/*
 * Which frame to give up next.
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

#include "core/cache/pageout_ghosts.h"
#include "core/cache/use.h"

enum pageout_queue {
    QUEUE_NONE,
    QUEUE_INACTIVE,
    QUEUE_LAPPED, /* on the inactive list, for its second lap */
    QUEUE_ACTIVE,
    QUEUE_SKIPPED, /* dirty, and left for the second pass */
    QUEUE_LAUNDRY,
    QUEUE_WASHING,
    QUEUE_KINDS,
};

struct pageout {
    enum pageout_policy policy;
    struct frame_use *uses;
    struct frame_list queues[QUEUE_KINDS];
    struct ghosts ghosts;
    bool was_cut_short; /* the last scan found nothing only because it ran out of steps, so scan again soon */
};

/* Returns false when out of memory. Close it either way. */
bool pageout_open(struct pageout *pageout, enum pageout_policy policy, struct frame_use *uses, uint32_t most_frames);
void pageout_close(struct pageout *pageout);

void pageout_add(struct pageout *pageout, uint32_t frame, uint64_t page);
void pageout_remove(struct pageout *pageout, uint32_t frame);
/* The copy takes the original's place and history. */
void pageout_replace(struct pageout *pageout, uint32_t original, uint32_t copy);
void pageout_cleaned(struct pageout *pageout, uint32_t frame);
void pageout_redirtied(struct pageout *pageout, uint32_t frame);

/* Needs no lock: a use that is lost or lands on a reused frame only blurs the history. */
static inline void pageout_touch(struct frame_use *use)
{
    uint8_t references = atomic_load_explicit(&use->references, memory_order_relaxed);
    if (references < MAX_REFERENCES)
        atomic_store_explicit(&use->references, (uint8_t)(references + 1), memory_order_relaxed);
}

/* True LRU moves a frame at each use, with pageout_renew, so its readers must take the lock. */
static inline bool pageout_orders_uses(const struct pageout *pageout)
{
    return pageout->policy == PAGEOUT_LRU;
}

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
