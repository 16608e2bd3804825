/*
 * Waits for a disk to be durable, on one loop's thread. All waiters share one request to the disk at a time, so a
 * waiter that gives up leaves nothing parked on a dead store. A second syncer waits for resets in the same way.
 */
#pragma once

#include "base/base.h"
#include "runtime/runtime.h"

#include <sys/queue.h>

/* The caller embeds this, zeroed. */
struct sync_waiter {
    void (*done)(struct sync_waiter *waiter, int error); /* NULL unless it is waiting */
    LIST_ENTRY(sync_waiter) link;
};

struct syncer {
    struct loop *loop;
    const struct disk_thread *thread;
    enum disk_op op; /* DISK_SYNC or DISK_RESET */

    struct disk_request request;
    struct loop_task request_ended;
    bool is_busy;                     /* the request has been submitted, and request_ended has not yet run */
    LIST_HEAD(, sync_waiter) covered; /* those who came before the request began */
    LIST_HEAD(, sync_waiter) later;   /* those who came after, and need the next request */

    struct loop_timer trouble_timer;
    bool is_watching; /* that timer is set */
};

void syncer_init(struct syncer *syncer, struct loop *loop, const struct disk_thread *thread, enum disk_op op);

/* `done` is called once, never from within this call, unless the wait is cancelled first. It may free the waiter. */
void syncer_wait(struct syncer *syncer, struct sync_waiter *waiter, void (*done)(struct sync_waiter *, int error));

/* It need not be waiting. */
void syncer_cancel(struct sync_waiter *waiter);

/* Whether the disk has no request of the syncer's, and nobody waits. That is soon so for a retired disk. */
bool syncer_is_idle(const struct syncer *syncer);

/* Takes it off the loop, and answers nobody. The disk's thread has ended. */
void syncer_close(struct syncer *syncer);
