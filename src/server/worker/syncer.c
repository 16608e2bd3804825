/* Sharing a disk's sync requests among those who wait for them. */
#include "server/worker/syncer.h"

/* Longer than a disk thread waits between two tries to open a store, so that one which has just been mended is seen. */
#define TROUBLE_PERIOD_NS (3 * DISK_THREAD_REOPEN_PERIOD_NS)

/* On any thread. */
static void request_done(struct disk_request *request)
{
    struct syncer *syncer = CONTAINER_OF(request, struct syncer, request);
    loop_post(syncer->loop, &syncer->request_ended);
}

static void cover_all(struct syncer *syncer)
{
    struct sync_waiter *waiter;
    while ((waiter = LIST_FIRST(&syncer->later))) {
        LIST_REMOVE(waiter, link);
        LIST_INSERT_HEAD(&syncer->covered, waiter, link);
    }
}

static void answer_covered(struct syncer *syncer, int error)
{
    struct sync_waiter *waiter;
    while ((waiter = LIST_FIRST(&syncer->covered))) {
        void (*done)(struct sync_waiter *, int) = waiter->done;
        syncer_cancel(waiter);
        done(waiter, error);
    }
}

static void begin_if_wanted(struct syncer *syncer)
{
    if (syncer->is_busy || LIST_EMPTY(&syncer->later))
        return;
    cover_all(syncer);
    syncer->is_busy = true;
    syncer->request = (struct disk_request){.op = syncer->op, .done = request_done};
    if (disk_submit(disk_thread_disk(syncer->thread), &syncer->request))
        request_done(&syncer->request);
}

static void answer_waiters(struct loop_task *task)
{
    struct syncer *syncer = CONTAINER_OF(task, struct syncer, request_ended);
    ASSERT(syncer->is_busy);
    answer_covered(syncer, syncer->request.error);
    syncer->is_busy = false;
    begin_if_wanted(syncer);
}

static void watch_for_trouble(struct syncer *syncer)
{
    if (disk_thread_is_fenced(syncer->thread) || syncer->is_watching)
        return;
    syncer->is_watching = true;
    loop_set_timer(syncer->loop, &syncer->trouble_timer, clock_now_ns() + TROUBLE_PERIOD_NS);
}

/* A disk is not polled until its stores are open and fenced, so until then it cannot apply --store-timeout itself. */
static void check_trouble(struct loop_timer *timer)
{
    struct syncer *syncer = CONTAINER_OF(timer, struct syncer, trouble_timer);
    syncer->is_watching = false;
    if (LIST_EMPTY(&syncer->covered) && LIST_EMPTY(&syncer->later))
        return;
    struct store_trouble trouble = disk_thread_trouble(syncer->thread);
    if (trouble.error && clock_now_ns() - trouble.since_ns >= disk_thread_settings(syncer->thread)->store_timeout_ns) {
        cover_all(syncer);
        answer_covered(syncer, trouble.error);
    } else {
        watch_for_trouble(syncer);
    }
}

void syncer_init(struct syncer *syncer, struct loop *loop, const struct disk_thread *thread, enum disk_op op)
{
    *syncer = (struct syncer){.loop = loop,
                              .thread = thread,
                              .op = op,
                              .request_ended.run = answer_waiters,
                              .trouble_timer.expired = check_trouble};
}

void syncer_wait(struct syncer *syncer, struct sync_waiter *waiter, void (*done)(struct sync_waiter *, int error))
{
    ASSERT(done && !waiter->done);
    waiter->done = done;
    LIST_INSERT_HEAD(&syncer->later, waiter, link);
    watch_for_trouble(syncer);
    begin_if_wanted(syncer);
}

void syncer_cancel(struct sync_waiter *waiter)
{
    if (waiter->done)
        LIST_REMOVE(waiter, link);
    waiter->done = NULL;
}

bool syncer_is_idle(const struct syncer *syncer)
{
    return !syncer->is_busy; /* whoever waits makes it busy */
}

void syncer_close(struct syncer *syncer)
{
    loop_set_timer(syncer->loop, &syncer->trouble_timer, NEVER_NS);
    loop_cancel(syncer->loop, &syncer->request_ended);
}
