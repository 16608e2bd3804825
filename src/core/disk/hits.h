/*
 * How much of what clients read had to come from a store.
 *
 * A read that waits for a store is a miss. So is a read of pages that read-ahead fetched for it, although that finds
 * them in RAM. Reads from RAM take no lock and may be in other processes, so they are only added up. When a reader
 * reaches the first page of a piece that was read ahead, that many of the next bytes from RAM are counted as misses.
 *
 * All of it needs the disk's lock unless it says otherwise.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { HITS_PERIODS = 3 };

struct hit_counts {
    uint64_t hit_bytes, miss_bytes;
};

/* It starts zeroed. */
struct hits {
    _Atomic uint64_t from_ram_bytes; /* readers add to it with no lock; hits_settle sorts it into hits and misses */
    _Atomic uint64_t period;         /* the number of the period that the latest counts fell in */
    uint64_t ahead_bytes;            /* read ahead and reached, but not yet set against reads */
    struct hit_counts total;
    struct hit_counts recent[HITS_PERIODS]; /* by period, modulo their count */
};

/* Needs no lock. */
static inline void hits_add_from_ram(struct hits *hits, uint64_t bytes)
{
    atomic_fetch_add_explicit(&hits->from_ram_bytes, bytes, memory_order_relaxed);
}

void hits_add_miss(struct hits *hits, uint64_t bytes, uint64_t now_ns);

/* A reader has reached the start of this many bytes that were read ahead. */
void hits_reach_read_ahead(struct hits *hits, uint64_t bytes, uint64_t now_ns);

/* Whether a period has ended since hits_settle was last called. Needs no lock. */
bool hits_period_has_ended(const struct hits *hits, uint64_t now_ns);

/* Brings `total` and `recent` up to date. */
void hits_settle(struct hits *hits, uint64_t now_ns);

/* The counts of the 10 to 15 seconds before the last hits_settle. */
struct hit_counts hits_recent(const struct hits *hits);
