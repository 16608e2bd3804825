/*
 * Pages that were evicted lately: a 16-bit fingerprint of each, in a table with about one slot for each cached frame.
 * A newcomer overwrites its slot, so a ghost lasts, on average, while as many pages are evicted as the cache holds.
 * A wrong answer costs only a misplaced frame.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>

struct ghosts {
    uint16_t *slots; /* room for the largest cache; only the first slot_count are touched */
    uint32_t slot_count;
};

struct ghost {
    uint16_t *slot;
    uint16_t fingerprint; /* never 0 */
};

static inline struct ghost ghosts_locate(const struct ghosts *ghosts, uint64_t page)
{
    uint64_t hash = page * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return (struct ghost){&ghosts->slots[(hash >> 32) * ghosts->slot_count >> 32], (uint16_t)(hash >> 16 | 1)};
}

static inline void ghosts_add(struct ghosts *ghosts, uint64_t page, uint32_t cached_frames)
{
    /* A new size forgets nearly everything, so it follows only large changes. */
    if (cached_frames < ghosts->slot_count - ghosts->slot_count / 4 ||
        cached_frames > ghosts->slot_count + ghosts->slot_count / 4)
        ghosts->slot_count = cached_frames;
    struct ghost ghost = ghosts_locate(ghosts, page);
    *ghost.slot = ghost.fingerprint;
}

/* Whether the page was a ghost. It no longer is. */
static inline bool ghosts_take(struct ghosts *ghosts, uint64_t page)
{
    if (!ghosts->slot_count)
        return false;
    struct ghost ghost = ghosts_locate(ghosts, page);
    if (*ghost.slot != ghost.fingerprint)
        return false;
    *ghost.slot = 0;
    return true;
}
