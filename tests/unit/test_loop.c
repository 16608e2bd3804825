#include "base/base.h"

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cmocka.h>

/* Each callback appends its probe's letter to the trace, and one with a capital stops the loop. */
struct scene {
    struct loop *loop;
    char trace[16];
};

struct probe {
    struct scene *scene;
    char letter;
    struct loop_task task;
    struct loop_timer timer;
    struct loop_watch watch;
    struct probe *other;
    atomic_uint runs;
};

static int set_up(void **state)
{
    struct scene *scene = *state = calloc(1, sizeof *scene);
    return scene ? loop_create(&scene->loop) : -1;
}

static int tear_down(void **state)
{
    struct scene *scene = *state;
    loop_destroy(scene->loop);
    free(scene);
    return 0;
}

static void note(const struct probe *probe)
{
    probe->scene->trace[strlen(probe->scene->trace)] = probe->letter;
    if (probe->letter < 'a')
        loop_stop(probe->scene->loop);
}

static void note_task(struct loop_task *task)
{
    note(CONTAINER_OF(task, struct probe, task));
}

static void note_timer(struct loop_timer *timer)
{
    note(CONTAINER_OF(timer, struct probe, timer));
}

static struct probe make_probe(struct scene *scene, char letter)
{
    return (struct probe){.scene = scene, .letter = letter, .task.run = note_task, .timer.expired = note_timer};
}

static void tasks_run_once_in_the_order_posted(void **state)
{
    struct scene *scene = *state;
    struct probe a = make_probe(scene, 'a'), b = make_probe(scene, 'b'), last = make_probe(scene, 'Z');
    for (int round = 0; round < 2; round++) {
        loop_post(scene->loop, &a.task);
        loop_post(scene->loop, &b.task);
        loop_post(scene->loop, &a.task);
        loop_post(scene->loop, &last.task);
        loop_run(scene->loop);
    }
    assert_string_equal(scene->trace, "abZabZ");
}

static void cancel_other(struct loop_task *task)
{
    struct probe *probe = CONTAINER_OF(task, struct probe, task);
    loop_cancel(probe->scene->loop, &probe->other->task);
}

static void a_cancelled_task_does_not_run_wherever_it_waits(void **state)
{
    struct scene *scene = *state;
    struct probe a = make_probe(scene, 'a'), b = make_probe(scene, 'b'), c = make_probe(scene, 'c');
    struct probe canceller = {.scene = scene, .task.run = cancel_other, .other = &a}, last = make_probe(scene, 'Z');
    struct probe *order[] = {&canceller, &a, &b, &last, &c};
    for (size_t i = 0; i < COUNT_OF(order); i++)
        loop_post(scene->loop, &order[i]->task);
    loop_cancel(scene->loop, &b.task);
    loop_cancel(scene->loop, &c.task);
    loop_run(scene->loop);
    assert_string_equal(scene->trace, "Z");
}

static void timers_can_be_moved_and_disarmed_and_are_never_early(void **state)
{
    struct scene *scene = *state;
    struct probe a = make_probe(scene, 'a'), b = make_probe(scene, 'b'), c = make_probe(scene, 'c');
    struct probe last = make_probe(scene, 'Z');
    uint64_t start_ns = clock_now_ns();
    loop_set_timer(scene->loop, &last.timer, start_ns + 3 * MILLISECOND_NS);
    loop_set_timer(scene->loop, &a.timer, start_ns + 3600 * SECOND_NS);
    loop_set_timer(scene->loop, &b.timer, start_ns + 200 * MICROSECOND_NS);
    loop_set_timer(scene->loop, &c.timer, start_ns);
    loop_set_timer(scene->loop, &a.timer, 0);
    loop_set_timer(scene->loop, &c.timer, NEVER_NS);
    loop_run(scene->loop);
    assert_string_equal(scene->trace, "abZ");
    assert_true(clock_now_ns() >= start_ns + 3 * MILLISECOND_NS);
}

static void post_again(struct loop_task *task)
{
    loop_post(CONTAINER_OF(task, struct probe, task)->scene->loop, task);
}

static void arm_again(struct loop_timer *timer)
{
    loop_set_timer(CONTAINER_OF(timer, struct probe, timer)->scene->loop, timer, 0);
}

static void remove_both(struct loop_watch *watch, uint32_t events)
{
    struct probe *probe = CONTAINER_OF(watch, struct probe, watch);
    assert_int_equal(events, EPOLLIN);
    loop_remove(probe->scene->loop, &probe->other->watch);
    loop_remove(probe->scene->loop, watch);
    note(probe);
}

static void busy_callbacks_starve_no_descriptor(void **state)
{
    struct scene *scene = *state;
    struct probe busy = {.scene = scene, .task.run = post_again, .timer.expired = arm_again};
    struct probe last = make_probe(scene, 'Z');
    post_again(&busy.task);
    arm_again(&busy.timer);
    last.other = &last;
    last.watch = (struct loop_watch){.ready = remove_both, .fd = eventfd(1, 0)};
    assert_int_equal(loop_add(scene->loop, &last.watch, 0), 0);
    loop_stop(scene->loop);
    loop_run(scene->loop);
    assert_string_equal(scene->trace, "");
    assert_int_equal(loop_change(scene->loop, &last.watch, EPOLLIN), 0);
    loop_run(scene->loop);
    assert_string_equal(scene->trace, "Z");
    close(last.watch.fd);
}

static void a_removed_watch_misses_the_event_it_was_due(void **state)
{
    struct scene *scene = *state;
    struct probe pair[] = {make_probe(scene, 'Z'), make_probe(scene, 'Z')};
    for (int i = 0; i < 2; i++) {
        pair[i].other = &pair[1 - i];
        pair[i].watch = (struct loop_watch){.ready = remove_both, .fd = eventfd(1, 0)};
        assert_int_equal(loop_add(scene->loop, &pair[i].watch, EPOLLIN), 0);
    }
    loop_run(scene->loop);
    assert_string_equal(scene->trace, "Z");
    close(pair[0].watch.fd);
    close(pair[1].watch.fd);
}

enum { ROUND_TRIPS = 500 };

static void count_run(struct loop_task *task)
{
    struct probe *probe = CONTAINER_OF(task, struct probe, task);
    if (atomic_fetch_add(&probe->runs, 1) % 4)
        loop_expect_event(probe->scene->loop); /* so that posts find it both polling and asleep */
}

static void *post_and_wait(void *argument)
{
    struct probe *probe = argument;
    for (unsigned i = 0; i < ROUND_TRIPS; i++) {
        loop_post(probe->scene->loop, &probe->task);
        while (atomic_load(&probe->runs) == i)
            sched_yield();
    }
    loop_stop(probe->scene->loop);
    return NULL;
}

static void no_post_from_another_thread_is_slept_through(void **state)
{
    struct probe probe = {.scene = *state, .task.run = count_run};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, post_and_wait, &probe), 0);
    loop_run(probe.scene->loop);
    pthread_join(thread, NULL);
    assert_int_equal(atomic_load(&probe.runs), ROUND_TRIPS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(tasks_run_once_in_the_order_posted, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_cancelled_task_does_not_run_wherever_it_waits, set_up, tear_down),
        cmocka_unit_test_setup_teardown(timers_can_be_moved_and_disarmed_and_are_never_early, set_up, tear_down),
        cmocka_unit_test_setup_teardown(busy_callbacks_starve_no_descriptor, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_removed_watch_misses_the_event_it_was_due, set_up, tear_down),
        cmocka_unit_test_setup_teardown(no_post_from_another_thread_is_slept_through, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
