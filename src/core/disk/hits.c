#include "core/disk/hits.h"

#include "base/base.h"

#define PERIOD_NS (5 * SECOND_NS)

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
    return now_ns / PERIOD_NS > atomic_load_explicit(&hits->period, memory_order_relaxed);
}

void hits_settle(struct hits *hits, uint64_t now_ns)
{
    uint64_t from_ram_bytes = atomic_exchange_explicit(&hits->from_ram_bytes, 0, memory_order_relaxed);
    uint64_t fetched_bytes = use_read_ahead(hits, from_ram_bytes);
    count(hits, from_ram_bytes - fetched_bytes, fetched_bytes);
    if (!hits_period_has_ended(hits, now_ns))
        return;

    uint64_t period = now_ns / PERIOD_NS;
    uint64_t passed = period - hits->period;
    for (uint64_t back = 0; back < MIN(passed, HITS_PERIODS); back++)
        hits->recent[(period - back) % HITS_PERIODS] = (struct hit_counts){0};
    /* A stream that has paused for a whole period is over, and will not read the rest of its last piece. */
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
