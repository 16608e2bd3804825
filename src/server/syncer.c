#include "server/syncer.h"

#include "base/macros.h"

static void request_done(struct disk_request *request)
{
    struct syncer *syncer = CONTAINER_OF(request, struct syncer, request);
    loop_post(syncer->loop, &syncer->ended);
}

static void begin_if_wanted(struct syncer *syncer)
{
    if (syncer->busy || LIST_EMPTY(&syncer->later))
        return;
    struct sync_waiter *waiter;
    while ((waiter = LIST_FIRST(&syncer->later))) {
        LIST_REMOVE(waiter, link);
        LIST_INSERT_HEAD(&syncer->covered, waiter, link);
    }
    syncer->busy = true;
    syncer->request = (struct disk_request){.op = DISK_SYNC, .done = request_done};
    if (disk_submit(syncer->disk, &syncer->request))
        request_done(&syncer->request);
}

static void answer_waiters(struct loop_task *task)
{
    struct syncer *syncer = CONTAINER_OF(task, struct syncer, ended);
    struct sync_waiter *waiter;
    while ((waiter = LIST_FIRST(&syncer->covered))) {
        LIST_REMOVE(waiter, link);
        waiter->done(waiter, syncer->request.error);
    }
    syncer->busy = false;
    begin_if_wanted(syncer);
}

void syncer_init(struct syncer *syncer, struct loop *loop, struct disk *disk)
{
    *syncer = (struct syncer){.loop = loop, .disk = disk, .ended.run = answer_waiters};
}

void syncer_wait(struct syncer *syncer, struct sync_waiter *waiter)
{
    LIST_INSERT_HEAD(&syncer->later, waiter, link);
    begin_if_wanted(syncer);
}

void syncer_cancel(struct sync_waiter *waiter)
{
    LIST_REMOVE(waiter, link);
}
