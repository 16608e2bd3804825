/*
 * An event loop for one thread: descriptors, timers, and tasks posted from other threads.
 *
 * Callers embed the structures below, zeroed but for the callback, and find themselves with CONTAINER_OF, so nothing
 * here allocates after loop_create. Only loop_post and loop_stop may be called from another thread while the loop
 * runs. A callback may remove and free any watch or timer, its own included.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct loop;

struct loop_watch {
    void (*ready)(struct loop_watch *watch, uint32_t events);
    int fd;
};

struct loop_timer {
    void (*expired)(struct loop_timer *timer);
    uint64_t due_ns; /* this and the rest are the loop's own */
    bool armed;
    LIST_ENTRY(loop_timer) link;
};

struct loop_task {
    void (*run)(struct loop_task *task);
    atomic_bool posted; /* this and the rest are the loop's own */
    struct loop_task *next;
};

/* These return 0 or a negative errno. `events` are epoll's; they are level-triggered. */
int loop_create(struct loop **loop);
int loop_add(struct loop *loop, struct loop_watch *watch, uint32_t events);
int loop_change(struct loop *loop, struct loop_watch *watch, uint32_t events);
void loop_remove(struct loop *loop, struct loop_watch *watch);

/* Arms or moves a one-shot timer, on clock_now_ns's scale and finer than a millisecond. NEVER_NS disarms it. */
void loop_set_timer(struct loop *loop, struct loop_timer *timer, uint64_t due_ns);

/*
 * Runs the task on the loop's thread before it next sleeps, in the order posted. Posting a task that has not started
 * yet does nothing. From the loop's own thread it costs no system call, so it also serves to batch work.
 */
void loop_post(struct loop *loop, struct loop_task *task);

/* Withdraws a task if it is posted, so that it can be freed. No other thread may be posting that task meanwhile. */
void loop_cancel(struct loop *loop, struct loop_task *task);

/*
 * Says that a peer has just been answered and may ask again at once. If that has lately been so, the loop polls for
 * some microseconds before it next sleeps, which saves both sides the cost of a wake-up.
 */
void loop_expect_event(struct loop *loop);

/* Runs until loop_stop, and may be run again afterwards. */
void loop_run(struct loop *loop);
void loop_stop(struct loop *loop);
void loop_destroy(struct loop *loop);
