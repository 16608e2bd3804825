/* The event loop: epoll for descriptors, a sorted list for timers, and a lock-free list for posted tasks. */
#include "base/base.h"
#include "base/polling.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { EVENTS_PER_WAIT = 64 };

struct loop {
    int epoll_fd;
    struct loop_watch doorbell; /* an eventfd, rung only while the loop sleeps */
    struct loop_watch alarm;    /* a timerfd, since epoll's own timeout counts milliseconds */
    uint64_t alarm_ns;

    LIST_HEAD(, loop_timer) timers; /* soonest first */
    struct epoll_event events[EVENTS_PER_WAIT];
    int event_count;
    bool expecting;
    enum loop_peer peer; /* the one that is expected */
    struct polling polling;

    _Atomic(struct loop_task *) tasks; /* newest first */
    struct loop_task *running;         /* the rest of this turn's tasks, oldest first */
    atomic_bool sleeping, stopping;
};

static void clear_counter(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    eventfd_t count;
    (void)eventfd_read(watch->fd, &count);
}

static void alarm_rang(struct loop_watch *watch, uint32_t events)
{
    clear_counter(watch, events);
    CONTAINER_OF(watch, struct loop, alarm)->alarm_ns = NEVER_NS;
}

static int open_descriptors(struct loop *loop)
{
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (loop->epoll_fd < 0)
        return -errno;
    loop->doorbell.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (loop->doorbell.fd < 0)
        return -errno;
    loop->alarm.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (loop->alarm.fd < 0)
        return -errno;
    int error = loop_add(loop, &loop->doorbell, EPOLLIN);
    return error ? error : loop_add(loop, &loop->alarm, EPOLLIN);
}

int loop_create(struct loop **loop)
{
    struct loop *made = calloc(1, sizeof *made);
    if (!made)
        return -ENOMEM;
    made->doorbell = (struct loop_watch){.ready = clear_counter, .fd = -1};
    made->alarm = (struct loop_watch){.ready = alarm_rang, .fd = -1};
    made->alarm_ns = NEVER_NS;
    int error = open_descriptors(made);
    if (error) {
        loop_destroy(made);
        return error;
    }
    *loop = made;
    return 0;
}

void loop_destroy(struct loop *loop)
{
    if (!loop)
        return;
    const int descriptors[] = {loop->alarm.fd, loop->doorbell.fd, loop->epoll_fd};
    for (size_t i = 0; i < COUNT_OF(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    free(loop);
}

static int control(struct loop *loop, int operation, struct loop_watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return epoll_ctl(loop->epoll_fd, operation, watch->fd, &event) < 0 ? -errno : 0;
}

int loop_add(struct loop *loop, struct loop_watch *watch, uint32_t events)
{
    return control(loop, EPOLL_CTL_ADD, watch, events);
}

int loop_change(struct loop *loop, struct loop_watch *watch, uint32_t events)
{
    return control(loop, EPOLL_CTL_MOD, watch, events);
}

void loop_remove(struct loop *loop, struct loop_watch *watch)
{
    (void)control(loop, EPOLL_CTL_DEL, watch, 0);
    /* The caller may free the watch while an event for it still awaits its turn. */
    for (int i = 0; i < loop->event_count; i++)
        if (loop->events[i].data.ptr == watch)
            loop->events[i].data.ptr = NULL;
}

void loop_set_timer(struct loop *loop, struct loop_timer *timer, uint64_t due_ns)
{
    if (timer->armed)
        LIST_REMOVE(timer, link);
    timer->due_ns = due_ns;
    timer->armed = due_ns != NEVER_NS;
    if (!timer->armed)
        return;

    struct loop_timer *before = NULL;
    for (struct loop_timer *at = LIST_FIRST(&loop->timers); at && at->due_ns <= due_ns; at = LIST_NEXT(at, link))
        before = at;
    if (before)
        LIST_INSERT_AFTER(before, timer, link);
    else
        LIST_INSERT_HEAD(&loop->timers, timer, link);
}

/*
 * A poster publishes its task and then reads `sleeping`; the loop sets `sleeping` and then looks for tasks. All four
 * are sequentially consistent, so at least one side sees the other.
 */
static void wake(struct loop *loop)
{
    if (atomic_load(&loop->sleeping) && atomic_exchange(&loop->sleeping, false))
        (void)eventfd_write(loop->doorbell.fd, 1);
}

void loop_post(struct loop *loop, struct loop_task *task)
{
    if (atomic_exchange(&task->posted, true))
        return;
    struct loop_task *newest = atomic_load(&loop->tasks);
    do
        task->next = newest;
    while (!atomic_compare_exchange_weak(&loop->tasks, &newest, task));
    wake(loop);
}

static bool unlink_task(struct loop_task **link, const struct loop_task *task)
{
    while (*link && *link != task)
        link = &(*link)->next;
    if (!*link)
        return false;
    *link = task->next;
    return true;
}

void loop_cancel(struct loop *loop, struct loop_task *task)
{
    if (!atomic_exchange(&task->posted, false) || unlink_task(&loop->running, task))
        return;
    /* Posters change only the head of the list, so the links behind it are this thread's. */
    struct loop_task *newest = task;
    if (!atomic_compare_exchange_strong(&loop->tasks, &newest, task->next))
        unlink_task(&newest, task);
}

void loop_stop(struct loop *loop)
{
    atomic_store(&loop->stopping, true);
    wake(loop);
}

/* Tasks that these post wait for the next turn, so that a busy one cannot starve descriptors. */
static void run_tasks(struct loop *loop)
{
    if (!atomic_load(&loop->tasks))
        return;
    struct loop_task *oldest = NULL;
    for (struct loop_task *task = atomic_exchange(&loop->tasks, NULL), *next; task; task = next) {
        next = task->next;
        task->next = oldest;
        oldest = task;
    }
    loop->running = oldest;
    for (struct loop_task *task; (task = loop->running);) {
        loop->running = task->next;
        /* An exchange, to acquire what was written by posters that found the task already posted. */
        (void)atomic_exchange(&task->posted, false);
        task->run(task);
    }
}

/* Runs no more timers than were due at the start, so that one which re-arms itself in the past starves nothing. */
static void run_timers(struct loop *loop)
{
    if (LIST_EMPTY(&loop->timers))
        return;
    uint64_t now_ns = clock_now_ns();
    size_t due = 0;
    for (struct loop_timer *at = LIST_FIRST(&loop->timers); at && at->due_ns <= now_ns; at = LIST_NEXT(at, link))
        due++;
    for (; due > 0; due--) {
        struct loop_timer *timer = LIST_FIRST(&loop->timers);
        if (!timer || timer->due_ns > now_ns)
            return;
        loop_set_timer(loop, timer, NEVER_NS);
        timer->expired(timer);
    }
}

/* An alarm that is too early is left alone: one idle wake-up is cheaper than a system call each time a timer moves. */
static void set_alarm(struct loop *loop)
{
    const struct loop_timer *soonest = LIST_FIRST(&loop->timers);
    if (!soonest || soonest->due_ns >= loop->alarm_ns)
        return;
    loop->alarm_ns = MAX(soonest->due_ns, 1); /* 0 would disarm it */
    struct itimerspec setting = {.it_value = clock_timespec_of(loop->alarm_ns)};
    (void)timerfd_settime(loop->alarm.fd, TFD_TIMER_ABSTIME, &setting, NULL);
}

static bool has_work(struct loop *loop)
{
    return atomic_load(&loop->tasks) || atomic_load(&loop->stopping);
}

bool loop_has_tasks(struct loop *loop)
{
    return loop->running || has_work(loop);
}

void loop_expect_event(struct loop *loop)
{
    loop_expect_peer(loop, LOOP_PEER_CLIENT);
}

void loop_expect_peer(struct loop *loop, enum loop_peer peer)
{
    loop->peer = peer;
    loop->expecting = true;
}

/* Returns whether there is something to do. */
static bool take_events(struct loop *loop, int timeout_ms)
{
    int count = epoll_wait(loop->epoll_fd, loop->events, EVENTS_PER_WAIT, timeout_ms);
    loop->event_count = MAX(count, 0);
    return count > 0 || has_work(loop);
}

static void sleep_for_events(struct loop *loop)
{
    atomic_store(&loop->sleeping, true);
    take_events(loop, has_work(loop) ? 0 : -1);
    atomic_store(&loop->sleeping, false);
}

static bool poll_for_events(struct loop *loop, uint64_t until_ns)
{
    while (!take_events(loop, 0)) {
        if (clock_now_ns() >= until_ns)
            return false;
        sched_yield(); /* the peer may be waiting for this very CPU */
    }
    return true;
}

static void collect_events(struct loop *loop)
{
    set_alarm(loop);
    if (!loop->expecting) {
        sleep_for_events(loop);
        return;
    }
    loop->expecting = false;
    uint64_t start_ns = clock_now_ns();
    uint64_t window_ns = polling_window_ns(&loop->polling, loop->peer);
    bool caught = window_ns > 0 && poll_for_events(loop, start_ns + window_ns);
    if (!caught)
        sleep_for_events(loop);
    polling_note_event(&loop->polling, loop->peer, caught, start_ns, clock_now_ns());
}

static void run_watches(struct loop *loop)
{
    for (int i = 0; i < loop->event_count; i++) {
        struct loop_watch *watch = loop->events[i].data.ptr;
        if (watch)
            watch->ready(watch, loop->events[i].events);
    }
    loop->event_count = 0;
}

void loop_run(struct loop *loop)
{
    do {
        collect_events(loop);
        run_watches(loop);
        run_timers(loop);
        run_tasks(loop);
    } while (!atomic_load(&loop->stopping));
    atomic_store(&loop->stopping, false);
}
