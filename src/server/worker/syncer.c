#include "server/worker/syncer.h"

#include "base/base.h"

/* Longer than a home waits between two tries to open a store, so that one which has just been mended is seen. */
#define TROUBLE_PERIOD_NS (3 * DISK_THREAD_REOPEN_PERIOD_NS)

static void request_done(struct disk_request *request)
{
    struct syncer *syncer = CONTAINER_OF(request, struct syncer, request);
    loop_post(syncer->loop, &syncer->ended);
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
        LIST_REMOVE(waiter, link);
        waiter->done(waiter, error);
    }
}

static void begin_if_wanted(struct syncer *syncer)
{
    if (syncer->busy || LIST_EMPTY(&syncer->later))
        return;
    cover_all(syncer);
    syncer->busy = true;
    syncer->request = (struct disk_request){.op = DISK_SYNC, .done = request_done};
    if (disk_submit(syncer->disk_thread->disk, &syncer->request))
        request_done(&syncer->request);
}

static void answer_waiters(struct loop_task *task)
{
    struct syncer *syncer = CONTAINER_OF(task, struct syncer, ended);
    answer_covered(syncer, syncer->request.error);
    syncer->busy = false;
    begin_if_wanted(syncer);
}

static void watch_for_trouble(struct syncer *syncer)
{
    if (syncer->disk_thread->fenced || syncer->is_watching)
        return;
    syncer->is_watching = true;
    loop_set_timer(syncer->loop, &syncer->trouble_timer, clock_now_ns() + TROUBLE_PERIOD_NS);
}

/* A disk does not run until its stores are open and fenced, so until then it cannot apply --store-timeout itself. */
static void check_trouble(struct loop_timer *timer)
{
    struct syncer *syncer = CONTAINER_OF(timer, struct syncer, trouble_timer);
    syncer->is_watching = false;
    if (LIST_EMPTY(&syncer->covered) && LIST_EMPTY(&syncer->later))
        return;
    struct store_trouble trouble = disk_thread_trouble(syncer->disk_thread);
    if (trouble.error && clock_now_ns() - trouble.since_ns >= syncer->store_timeout_ns) {
        cover_all(syncer);
        answer_covered(syncer, trouble.error);
    } else {
        watch_for_trouble(syncer);
    }
}

void syncer_init(struct syncer *syncer, struct loop *loop, const struct disk_thread *disk_thread)
{
    *syncer = (struct syncer){
        .loop = loop, .disk_thread = disk_thread, .ended.run = answer_waiters, .trouble_timer.expired = check_trouble};
    if (disk_thread->disk)
        syncer->store_timeout_ns = disk_thread->resources->settings->store_timeout_ns;
}

void syncer_wait(struct syncer *syncer, struct sync_waiter *waiter)
{
    LIST_INSERT_HEAD(&syncer->later, waiter, link);
    watch_for_trouble(syncer);
    begin_if_wanted(syncer);
}

void syncer_cancel(struct sync_waiter *waiter)
{
    LIST_REMOVE(waiter, link);
}
