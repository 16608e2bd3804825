/*
 * How long requests take inside a disk. Any thread may call these, with or without the disk's lock.
 *
 * A request that parks is always timed. One that ends at once takes about as long as reading the clock twice, so of
 * those only a sample is timed, each standing for those that were skipped. Deciding that touches only the caller's own
 * core's cache line.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum latency_kind { LATENCY_READ, LATENCY_WRITE, LATENCY_FLUSH, LATENCY_KINDS };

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

/* For a request that is about to begin. If `weight` is not 0, time it and call latency_record_sample. */
struct latency_sample {
    struct latency_sampler *sampler;
    uint32_t weight;
    enum latency_kind kind;
};

struct latency_sample latency_draw(struct latency *latency, enum latency_kind kind);
void latency_record_sample(struct latency *latency, struct latency_sample sample, uint64_t began_ns, uint64_t now_ns);
void latency_record_parked(struct latency *latency, enum latency_kind kind, uint64_t began_ns, uint64_t now_ns);

struct latency_summary {
    uint64_t count, total_ns; /* since the start */
    uint64_t recent_count;    /* this and the rest cover the last 30 to 60 seconds */
    uint64_t p50_ns, p99_ns, p999_ns;
};

struct latency_summary latency_summarize(const struct latency *latency, enum latency_kind kind, uint64_t now_ns);
