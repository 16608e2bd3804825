#include "base/base.h"
#include "core/disk/meters.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define START_NS (1000 * SECOND_NS)

static void assert_near(uint64_t value, uint64_t expected)
{
    assert_in_range(value, expected - expected / 14, expected + expected / 14);
}

static void every_duration_is_reported_closely(void **state)
{
    (void)state;
    for (uint64_t duration_ns = 0; duration_ns < START_NS; duration_ns += 1 + duration_ns / 9) {
        struct latency latency = {0};
        latency_record_parked(&latency, LATENCY_FLUSH, START_NS - duration_ns, START_NS);
        struct latency_summary summary = latency_summarize(&latency, LATENCY_FLUSH, START_NS);
        assert_near(summary.p50_ns, duration_ns);
        assert_int_equal(summary.total_ns, duration_ns);
        assert_int_equal(latency_summarize(&latency, LATENCY_READ, START_NS).count, 0);
    }
}

/* Returns how many of them were timed. */
static unsigned hit(struct latency *latency, unsigned count, uint64_t gap_ns, uint64_t *now_ns)
{
    unsigned timed = 0;
    for (unsigned i = 0; i < count; i++, *now_ns += gap_ns) {
        struct latency_sample sample = latency_draw(latency, LATENCY_READ);
        if (sample.weight)
            latency_record_sample(latency, sample, *now_ns - 200, *now_ns);
        timed += sample.weight > 0;
    }
    return timed;
}

static void sampled_hits_keep_their_weight_beside_misses(void **state)
{
    (void)state;
    struct latency latency = {0};
    uint64_t now_ns = START_NS;
    assert_in_range(hit(&latency, 995000, 500, &now_ns), 1, 10000);
    for (int i = 0; i < 5000; i++)
        latency_record_parked(&latency, LATENCY_READ, now_ns - 8 * MILLISECOND_NS, now_ns);
    struct latency_summary summary = latency_summarize(&latency, LATENCY_READ, now_ns);
    assert_near(summary.count, 1000000);
    assert_near(summary.p99_ns, 200);
    assert_near(summary.p999_ns, 8 * MILLISECOND_NS);
    assert_in_range(hit(&latency, 10000, 2 * MILLISECOND_NS, &now_ns), 9000, 10000);
}

static void percentiles_forget_and_totals_do_not(void **state)
{
    (void)state;
    struct latency latency = {0};
    latency_record_parked(&latency, LATENCY_WRITE, START_NS - SECOND_NS, START_NS);
    assert_int_equal(latency_summarize(&latency, LATENCY_WRITE, START_NS + 29 * SECOND_NS).recent_count, 1);
    uint64_t later_ns = START_NS + 60 * SECOND_NS;
    assert_int_equal(latency_summarize(&latency, LATENCY_WRITE, later_ns).recent_count, 0);
    latency_record_parked(&latency, LATENCY_WRITE, later_ns - 1000, later_ns);
    struct latency_summary summary = latency_summarize(&latency, LATENCY_WRITE, later_ns);
    assert_near(summary.p999_ns, 1000);
    assert_int_equal(summary.count, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_duration_is_reported_closely),
        cmocka_unit_test(sampled_hits_keep_their_weight_beside_misses),
        cmocka_unit_test(percentiles_forget_and_totals_do_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
