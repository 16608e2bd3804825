#include "base/polling.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

struct scene {
    struct polling polling;
    enum loop_peer peer;
    uint64_t now_ns;
};

/* The peer asks again after a pause. Returns the microseconds that the loop spent polling. */
static uint64_t pause_for(struct scene *scene, uint64_t pause_us)
{
    uint64_t start_ns = scene->now_ns, pause_ns = pause_us * MICROSECOND_NS;
    uint64_t window_ns = polling_window_ns(&scene->polling, scene->peer);
    scene->now_ns += pause_ns;
    polling_note_event(&scene->polling, scene->peer, pause_ns < window_ns, start_ns, scene->now_ns);
    return MIN(window_ns, pause_ns) / MICROSECOND_NS;
}

/* The peer's pause depends on whether the loop polls. Returns the percentage of the waits in which it did. */
static unsigned percent_polled(struct scene *scene, unsigned waits, uint64_t polling_us, uint64_t sleeping_us)
{
    unsigned polls = 0;
    for (unsigned i = 0; i < waits; i++) {
        bool is_polling = polling_window_ns(&scene->polling, scene->peer) > 0;
        polls += is_polling;
        pause_for(scene, is_polling ? polling_us : sleeping_us);
    }
    return 100 * polls / waits;
}

static void one_long_pause_ends_the_polling_for_a_client(void **state)
{
    (void)state;
    struct scene scene = {.peer = LOOP_PEER_CLIENT};
    assert_int_equal(pause_for(&scene, 20), 0);
    assert_int_equal(percent_polled(&scene, 10000, 20, 10), 100);
    assert_int_equal(pause_for(&scene, 100), 50);
    assert_int_equal(pause_for(&scene, 100), 0);
}

static void the_long_pauses_within_a_commit_do_not_end_the_polling(void **state)
{
    (void)state;
    struct scene scene = {.peer = LOOP_PEER_KERNEL};
    pause_for(&scene, 80);
    for (unsigned commit = 0; commit < 10; commit++) {
        for (unsigned i = 0; i < 3; i++)
            pause_for(&scene, 400);
        assert_int_equal(pause_for(&scene, 150), 150);
    }
}

static void sparse_requests_after_a_burst_cost_under_a_millisecond(void **state)
{
    (void)state;
    struct scene scene = {.peer = LOOP_PEER_KERNEL};
    percent_polled(&scene, 50, 10, 10);
    uint64_t wasted_us = 0;
    for (unsigned i = 0; i < 10000; i++)
        wasted_us += pause_for(&scene, 250);
    assert_in_range(wasted_us, 1, 1000);
}

static void the_loop_follows_a_machine_that_grows_busy_and_idle_again(void **state)
{
    (void)state;
    struct scene scene = {.peer = LOOP_PEER_KERNEL};
    for (unsigned round = 0; round < 3; round++) {
        assert_in_range(percent_polled(&scene, 30000, 60, 100), 85, 99);
        assert_in_range(percent_polled(&scene, 30000, 50, 30), 1, 15);
    }
}

static void polls_that_each_lose_a_time_slice_cost_little(void **state)
{
    (void)state;
    for (unsigned busy_from = 0; busy_from < 10000; busy_from += 333) {
        struct scene scene = {.peer = LOOP_PEER_KERNEL};
        percent_polled(&scene, busy_from + 1, 60, 100);
        const uint64_t busy_ns = scene.now_ns, waits = 20000, sleeping_ns = 40 * MICROSECOND_NS;
        for (unsigned i = 0; i < waits; i++) {
            bool polls = polling_window_ns(&scene.polling, scene.peer) > 0;
            uint64_t start_ns = scene.now_ns;
            scene.now_ns += polls ? 3 * MILLISECOND_NS : sleeping_ns;
            polling_note_event(&scene.polling, scene.peer, polls, start_ns, scene.now_ns);
        }
        assert_in_range(scene.now_ns - busy_ns, waits * sleeping_ns, waits * sleeping_ns * 5 / 4);
    }
}

static void an_idle_hour_does_not_decide_a_trial(void **state)
{
    (void)state;
    for (unsigned idle_at = 1; idle_at < 1000; idle_at += 50) {
        struct scene scene = {.peer = LOOP_PEER_KERNEL};
        percent_polled(&scene, idle_at, 60, 100);
        pause_for(&scene, 3600 * SECOND_NS / MICROSECOND_NS);
        for (unsigned i = 0; i < 3000; i++) {
            percent_polled(&scene, 1, 60, 100);
            assert_false(scene.polling.sleep_is_quicker);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_long_pause_ends_the_polling_for_a_client),
        cmocka_unit_test(the_long_pauses_within_a_commit_do_not_end_the_polling),
        cmocka_unit_test(sparse_requests_after_a_burst_cost_under_a_millisecond),
        cmocka_unit_test(the_loop_follows_a_machine_that_grows_busy_and_idle_again),
        cmocka_unit_test(polls_that_each_lose_a_time_slice_cost_little),
        cmocka_unit_test(an_idle_hour_does_not_decide_a_trial),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
