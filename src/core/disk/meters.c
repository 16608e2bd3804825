/* The histograms of latency, and the counts of hits and misses. */
#include "core/disk/meters.h"

#include "base/base.h"

#include <sched.h>

#define LATENCY_PERIOD_NS (30 * SECOND_NS)
/* A core skips more requests while its samples come closer together than this, and none once they are far apart. */
#define SAMPLE_GAP_NS MILLISECOND_NS

enum {
    STEPS = 1 << LATENCY_STEP_BITS,
    MOST_SKIPPED = 126, /* so one in 127 is timed; a prime keeps step with no pattern of requests */
};

/* Threads that race may lose a count. That is cheaper than preventing it, and these are estimates. */
#define GET(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)
#define ADD(field, value) atomic_fetch_add_explicit(&(field), value, memory_order_relaxed)

static unsigned bucket_of(uint64_t duration_ns)
{
    if (duration_ns < STEPS)
        return (unsigned)duration_ns;
    unsigned shift = 63 - (unsigned)__builtin_clzll(duration_ns) - LATENCY_STEP_BITS;
    return MIN(shift * STEPS + (unsigned)(duration_ns >> shift), LATENCY_BUCKETS - 1);
}

static uint64_t middle_ns(unsigned bucket)
{
    if (bucket < STEPS)
        return bucket;
    unsigned shift = bucket / STEPS - 1;
    return ((2 * (uint64_t)(STEPS + bucket % STEPS) + 1) << shift) / 2;
}

static void record(struct latency_history *history, uint32_t weight, uint64_t began_ns, uint64_t now_ns)
{
    uint64_t number = now_ns / LATENCY_PERIOD_NS, duration_ns = now_ns - MIN(now_ns, began_ns);
    struct latency_period *period = &history->periods[number % 2];
    if (GET(period->number) < number) {
        SET(period->number, number);
        for (unsigned bucket = 0; bucket < LATENCY_BUCKETS; bucket++)
            SET(period->counts[bucket], 0);
    }
    ADD(period->counts[bucket_of(duration_ns)], weight);
    ADD(history->count, weight);
    ADD(history->total_ns, weight * duration_ns);
}

struct latency_sample latency_draw(struct latency *latency, enum latency_kind kind)
{
    struct latency_sampler *sampler = &latency->cores[(unsigned)sched_getcpu() % LATENCY_CORES].samplers[kind];
    uint32_t calls = GET(sampler->skipped) + 1;
    uint32_t weight = calls > GET(sampler->to_skip) ? calls : 0;
    SET(sampler->skipped, calls - weight);
    return (struct latency_sample){sampler, weight, kind};
}

void latency_record_sample(struct latency *latency, struct latency_sample sample, uint64_t began_ns, uint64_t now_ns)
{
    uint64_t gap_ns = now_ns - GET(sample.sampler->sampled_ns);
    SET(sample.sampler->sampled_ns, now_ns);
    if (gap_ns < SAMPLE_GAP_NS)
        SET(sample.sampler->to_skip, MIN(2 * sample.weight, MOST_SKIPPED));
    else if (gap_ns > sample.weight * SAMPLE_GAP_NS)
        SET(sample.sampler->to_skip, 0);
    record(&latency->kinds[sample.kind], sample.weight, began_ns, now_ns);
}

void latency_record_parked(struct latency *latency, enum latency_kind kind, uint64_t began_ns, uint64_t now_ns)
{
    record(&latency->kinds[kind], 1, began_ns, now_ns);
}

static uint64_t percentile_ns(const uint64_t *counts, uint64_t total, unsigned thousandths)
{
    uint64_t rank = divide_up(total * thousandths, 1000);
    unsigned bucket = 0;
    for (uint64_t seen = counts[0]; seen < rank;)
        seen += counts[++bucket];
    return middle_ns(bucket);
}

struct latency_summary latency_summarize(const struct latency *latency, enum latency_kind kind, uint64_t now_ns)
{
    const struct latency_history *history = &latency->kinds[kind];
    struct latency_summary summary = {.count = GET(history->count), .total_ns = GET(history->total_ns)};
    uint64_t counts[LATENCY_BUCKETS] = {0};
    for (size_t i = 0; i < COUNT_OF(history->periods); i++) {
        if (GET(history->periods[i].number) + 1 < now_ns / LATENCY_PERIOD_NS)
            continue;
        for (unsigned bucket = 0; bucket < LATENCY_BUCKETS; bucket++) {
            uint64_t count = GET(history->periods[i].counts[bucket]);
            counts[bucket] += count;
            summary.recent_count += count;
        }
    }
    summary.p50_ns = percentile_ns(counts, summary.recent_count, 500);
    summary.p99_ns = percentile_ns(counts, summary.recent_count, 990);
    summary.p999_ns = percentile_ns(counts, summary.recent_count, 999);
    return summary;
}

#define HITS_PERIOD_NS (5 * SECOND_NS)

static void count(struct hits *hits, uint64_t hit_bytes, uint64_t miss_bytes)
{
    struct hit_counts *recent = &hits->recent[hits->period % HITS_PERIODS];
    recent->hit_bytes += hit_bytes;
    recent->miss_bytes += miss_bytes;
    hits->total.hit_bytes += hit_bytes;
    hits->total.miss_bytes += miss_bytes;
}

/* Returns how many of these bytes are put down to read-ahead. */
static uint64_t use_read_ahead(struct hits *hits, uint64_t bytes)
{
    bytes = MIN(bytes, hits->ahead_bytes);
    hits->ahead_bytes -= bytes;
    return bytes;
}

bool hits_period_has_ended(const struct hits *hits, uint64_t now_ns)
{
    return now_ns / HITS_PERIOD_NS > atomic_load_explicit(&hits->period, memory_order_relaxed);
}

void hits_settle(struct hits *hits, uint64_t now_ns)
{
    uint64_t from_ram_bytes = atomic_exchange_explicit(&hits->from_ram_bytes, 0, memory_order_relaxed);
    uint64_t fetched_bytes = use_read_ahead(hits, from_ram_bytes);
    count(hits, from_ram_bytes - fetched_bytes, fetched_bytes);
    if (!hits_period_has_ended(hits, now_ns))
        return;

    uint64_t period = now_ns / HITS_PERIOD_NS;
    uint64_t passed = period - hits->period;
    for (uint64_t back = 0; back < MIN(passed, HITS_PERIODS); back++)
        hits->recent[(period - back) % HITS_PERIODS] = (struct hit_counts){0};
    /* A stream that has paused for a whole period is over, and will not read the rest of its last batch. */
    if (passed > 1)
        hits->ahead_bytes = 0;
    hits->period = period;
}

void hits_add_miss(struct hits *hits, uint64_t bytes, uint64_t now_ns)
{
    if (hits_period_has_ended(hits, now_ns))
        hits_settle(hits, now_ns);
    /* A reader that has caught up with read-ahead waits for it, and those bytes must not count twice. */
    use_read_ahead(hits, bytes);
    count(hits, 0, bytes);
}

void hits_reach_read_ahead(struct hits *hits, uint64_t bytes, uint64_t now_ns)
{
    hits_settle(hits, now_ns);
    hits->ahead_bytes += bytes;
}

struct hit_counts hits_recent(const struct hits *hits)
{
    struct hit_counts sum = {0};
    for (size_t at = 0; at < HITS_PERIODS; at++) {
        sum.hit_bytes += hits->recent[at].hit_bytes;
        sum.miss_bytes += hits->recent[at].miss_bytes;
    }
    return sum;
}
