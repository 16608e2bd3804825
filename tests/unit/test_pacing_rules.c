/* The plain functions behind write-back: the throttle, the window, read-ahead and page-out's scan. */
#include "core/cache/pageout.h"
#include "core/disk/state.h"
#include "core/writeback/throttle.h"
#include "store/pacing/pacing.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static void marks_are_in_order_at_any_size(void **state)
{
    (void)state;
    for (uint32_t frames = 16; frames <= 1U << 30; frames += frames / 3) {
        for (int writes_lazily = 0; writes_lazily < 2; writes_lazily++) {
            struct dirty_marks marks = throttle_marks(&(struct dirty_marks){0}, frames, 0, writes_lazily);
            assert_in_range(marks.high_frames, marks.low_frames + 1, marks.throttle_frames);
            assert_in_range(marks.limit_frames, marks.throttle_frames + 1, frames - 1);
        }
    }
}

static void a_limit_falls_only_as_the_data_drains(void **state)
{
    (void)state;
    struct dirty_marks marks = throttle_marks(&(struct dirty_marks){0}, 10000, 0, false);
    for (uint32_t dirty = 6000; dirty; dirty -= 100) {
        marks = throttle_marks(&marks, 1000, dirty, false);
        assert_true(marks.limit_frames > dirty);
    }
    assert_int_equal(marks.limit_frames, 750);
}

static void the_delay_rises_through_the_speed_of_the_store(void **state)
{
    (void)state;
    const struct dirty_marks marks = {.throttle_frames = 1000, .limit_frames = 2000};
    const uint64_t frame_ns = 40960, rate = 100000000;
    assert_int_equal(throttle_delay_ns(&marks, 1000, rate), 0);
    assert_in_range(throttle_delay_ns(&marks, 1500, rate), frame_ns * 99 / 100, frame_ns);
    for (uint32_t dirty = 1000; dirty < 2000; dirty++)
        assert_true(throttle_delay_ns(&marks, dirty, rate) < throttle_delay_ns(&marks, dirty + 1, rate));
    assert_in_range(throttle_delay_ns(&marks, 3000, 1), 1, 100 * MILLISECOND_NS);
}

static void probe(struct pacer *pacer, uint64_t now_ns, uint64_t latency_ns)
{
    uint64_t bytes = pacer_admit_bytes(pacer, now_ns);
    pacer_sent(pacer, bytes, now_ns);
    assert_int_equal(pacer_admit_bytes(pacer, now_ns), 0);
    pacer_completed(pacer, bytes, true, now_ns, now_ns + latency_ns);
}

static void a_longer_latency_must_be_seen_twice(void **state)
{
    (void)state;
    struct pacer pacer = {.latency_ns = 2 * MILLISECOND_NS};
    probe(&pacer, 100 * SECOND_NS, 50 * MILLISECOND_NS);
    probe(&pacer, 101 * SECOND_NS, 2 * MILLISECOND_NS);
    assert_int_equal(pacer.latency_ns, 2 * MILLISECOND_NS);
    probe(&pacer, 200 * SECOND_NS, 50 * MILLISECOND_NS);
    probe(&pacer, 201 * SECOND_NS, 60 * MILLISECOND_NS);
    assert_int_equal(pacer.latency_ns, 50 * MILLISECOND_NS);
}

static void a_read_narrows_the_window_for_a_while(void **state)
{
    (void)state;
    struct pacer pacer = {.bytes_per_second = 100000000, .latency_ns = 10 * MILLISECOND_NS};
    uint64_t product = 1000000, alone = pacer_window_bytes(&pacer, SECOND_NS);
    pacer_saw_read(&pacer, SECOND_NS);
    assert_in_range(pacer_window_bytes(&pacer, SECOND_NS), product, alone / 2);
    assert_int_equal(pacer_window_bytes(&pacer, 10 * SECOND_NS), alone);
}

static enum store_pressure full_if_sized(const struct store *store)
{
    return store->size_bytes ? STORE_PRESSURE_FULL : STORE_PRESSURE_NONE;
}

static void a_timeout_counts_from_the_last_pressure(void **state)
{
    (void)state;
    const uint64_t timeout_ns = 8 * SECOND_NS;
    struct store store = {.ops = &(struct store_ops){.pressure = full_if_sized}};
    struct queued_io io = {.store = &store};
    uint64_t now_ns = 0;
    /* The pressure ends just before the first deadline, and the store then hangs. */
    for (uint64_t next_ns = 1; next_ns > now_ns; next_ns = queued_io_watch(&io, timeout_ns, now_ns)) {
        now_ns = next_ns;
        store.size_bytes = now_ns < timeout_ns - MILLISECOND_NS;
    }
    assert_in_range(now_ns, 2 * timeout_ns - store_retry_period_ns(timeout_ns), 2 * timeout_ns);
}

static void a_stream_keeps_its_window_among_random_reads(void **state)
{
    (void)state;
    struct readahead readahead = {0};
    assert_null(readahead_observe(&readahead, (struct span){0, 1}, true));
    for (uint64_t page = 1; page < 10; page++) {
        struct stream *stream = readahead_observe(&readahead, (struct span){page, page + 1}, true);
        assert_non_null(stream);
        assert_in_range(readahead_wanted(&readahead, stream, 1 << 20, 512).end, 3 * (page + 1), 4 * (page + 1));
        for (uint64_t other = page * 100; other < page * 100 + 100; other++)
            assert_null(readahead_observe(&readahead, (struct span){other * 1000, other * 1000 + 1}, true));
    }
}

enum { FRAMES = 100000 };

static struct pageout *fill_queue(enum pageout_policy policy, uint32_t frames, uint8_t references, uint8_t stage)
{
    struct pageout *pageout = malloc(sizeof *pageout);
    assert_true(pageout_open(pageout, policy, calloc(frames, sizeof(struct frame_use)), frames));
    for (uint32_t frame = 0; frame < frames; frame++) {
        pageout->uses[frame].references = references;
        pageout->uses[frame].stage = stage;
        pageout_add(pageout, frame, frame);
    }
    return pageout;
}

static void free_queue(struct pageout *pageout)
{
    pageout_close(pageout);
    free(pageout->uses);
    free(pageout);
}

static void one_scan_is_short_however_large_the_cache(void **state)
{
    (void)state;
    for (enum pageout_policy policy = 0; policy < PAGEOUT_POLICIES; policy++) {
        for (uint8_t dirty = 0; dirty < 2; dirty++) {
            struct pageout *pageout = fill_queue(policy, FRAMES, MAX_REFERENCES, dirty);
            assert_int_equal(pageout_find_victim(pageout, false) == NO_FRAME, dirty);
            assert_int_equal(pageout->was_cut_short, dirty);
            assert_in_range(pageout->queues[QUEUE_INACTIVE].first, 1, 1024);
            free_queue(pageout);
        }
    }
}

static void policies_differ_in_when_they_clean(void **state)
{
    (void)state;
    /* Of frames 0 to 3 only the first is dirty, and a clean one is added for each that goes. */
    const int evictions_before_laundry[] = {[PAGEOUT_ONE_PASS] = 1, [PAGEOUT_SECOND_LAP] = 4, [PAGEOUT_TWO_PASS] = 10};
    for (enum pageout_policy policy = PAGEOUT_ONE_PASS; policy <= PAGEOUT_TWO_PASS; policy++) {
        struct pageout *pageout = fill_queue(policy, 4, 0, 0);
        pageout->uses[0].stage = 1;
        int evictions = 0;
        for (; evictions < 10 && pageout_next_laundry(pageout) == NO_FRAME; evictions++) {
            uint32_t victim = pageout_find_victim(pageout, false);
            pageout_remove(pageout, victim);
            pageout_add(pageout, victim, victim);
        }
        assert_int_equal(evictions, evictions_before_laundry[policy]);
        free_queue(pageout);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(marks_are_in_order_at_any_size),
        cmocka_unit_test(a_limit_falls_only_as_the_data_drains),
        cmocka_unit_test(the_delay_rises_through_the_speed_of_the_store),
        cmocka_unit_test(a_longer_latency_must_be_seen_twice),
        cmocka_unit_test(a_read_narrows_the_window_for_a_while),
        cmocka_unit_test(a_timeout_counts_from_the_last_pressure),
        cmocka_unit_test(a_stream_keeps_its_window_among_random_reads),
        cmocka_unit_test(one_scan_is_short_however_large_the_cache),
        cmocka_unit_test(policies_differ_in_when_they_clean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
