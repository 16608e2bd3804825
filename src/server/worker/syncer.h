/*
 * Waiting for a disk to be durable, on one loop's thread. Waiters share the disk's requests, so one that gives up
 * leaves nothing parked on a dead store.
 */
#pragma once

#include "base/base.h"
#include "runtime/runtime.h"

struct sync_waiter {
    void (*done)(struct sync_waiter *waiter, int error);
    LIST_ENTRY(sync_waiter) link;
};

struct syncer {
    struct loop *loop;
    const struct disk_thread *disk_thread;
    uint64_t store_timeout_ns;
    struct loop_timer trouble_timer;
    bool is_watching; /* that timer is set */
    struct disk_request request;
    struct loop_task ended;
    bool busy;
    LIST_HEAD(, sync_waiter) covered, later; /* those who came before the request began, and after */
};

void syncer_init(struct syncer *syncer, struct loop *loop, const struct disk_thread *disk_thread);

/* `done` is called once, never from in here, unless the wait is cancelled first. */
void syncer_wait(struct syncer *syncer, struct sync_waiter *waiter);
void syncer_cancel(struct sync_waiter *waiter);
