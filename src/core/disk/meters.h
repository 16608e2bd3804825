/* What a disk measures about its clients' requests: how long they take, and how many are hits. */
#pragma once

#include "core/disk/disk.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/*
 * How long requests take inside a disk. Any thread may call these, with or without the disk's lock.
 *
 * A request that parks is always timed. One that ends at once takes about as long as reading the clock twice, so of
 * those only a sample is timed, each standing for those that were skipped. Deciding that touches only the caller's own
 * core's cache line.
 */

enum {
    LATENCY_CORES = 64,
    LATENCY_STEP_BITS = 3, /* eight buckets to each doubling, so a percentile is within about 6% */
    LATENCY_BUCKETS = 40 << LATENCY_STEP_BITS,
};

struct latency_sampler {
    _Atomic uint32_t skipped, to_skip;
    _Atomic uint64_t sampled_ns;
};

struct latency_period {
    _Atomic uint64_t number;
    _Atomic uint64_t counts[LATENCY_BUCKETS];
};

/* It starts zeroed. */
struct latency {
    struct {
        _Alignas(64) struct latency_sampler samplers[LATENCY_KINDS];
    } cores[LATENCY_CORES];
    struct latency_history {
        _Atomic uint64_t count, total_ns;
        struct latency_period periods[2];
    } kinds[LATENCY_KINDS];
};

/* What latency_draw gives a request that is about to begin. Unless `weight` is 0, time it and record the sample. */
struct latency_sample {
    struct latency_sampler *sampler;
    uint32_t weight;
    enum latency_kind kind;
};

struct latency_sample latency_draw(struct latency *latency, enum latency_kind kind);
void latency_record_sample(struct latency *latency, struct latency_sample sample, uint64_t began_ns, uint64_t now_ns);
void latency_record_parked(struct latency *latency, enum latency_kind kind, uint64_t began_ns, uint64_t now_ns);

struct latency_summary latency_summarize(const struct latency *latency, enum latency_kind kind, uint64_t now_ns);

/*
 * How much of what clients read had to come from a store.
 *
 * A read that waits for a store is a miss. So is a read of pages that read-ahead fetched for it, although that finds
 * them in RAM. Reads from RAM take no lock and may be in other processes, so they are only added up. When a reader
 * reaches the first page of a batch that was read ahead, that many of the next bytes from RAM are counted as misses.
 *
 * All of it needs the disk's lock unless it says otherwise.
 */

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
