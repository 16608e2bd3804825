/*
 * Which frame to give up next.
 *
 *   new --> inactive --(used again)--> active
 *            |   ^ ^---(unused)----------'
 *      dirty v   | clean
 *            laundry --> write-back
 *
 * A page that is used once never leaves the inactive queue, so a long scan cannot push out the working set.
 */
#pragma once

#include "cache/use.h"

enum pageout_queue { QUEUE_NONE, QUEUE_INACTIVE, QUEUE_ACTIVE, QUEUE_LAUNDRY, QUEUE_WASHING, QUEUE_KINDS };

enum { MAX_REFERENCES = 3 };

struct pageout {
    struct frame_use *uses;
    struct frame_list queues[QUEUE_KINDS];
};

void pageout_init(struct pageout *pageout, struct frame_use *uses);

void pageout_add(struct pageout *pageout, uint32_t frame);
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

/* Scans for a frame that can be dropped now, and queues the dirty ones on the way. NO_FRAME if there is none. */
uint32_t pageout_find_victim(struct pageout *pageout);

/* The dirty frame that the scan most wants written, or NO_FRAME; write-back takes it with pageout_wash. */
static inline uint32_t pageout_next_laundry(const struct pageout *pageout)
{
    return pageout->queues[QUEUE_LAUNDRY].first;
}

void pageout_wash(struct pageout *pageout, uint32_t frame);
