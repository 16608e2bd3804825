#include "server/worker/removal.h"

#include "base/base.h"
#include "server/worker/stop.h"
#include "server/worker/trouble.h"

#include <unistd.h>

#define CLOSING_PERIOD_NS (2 * MILLISECOND_NS)
/* How long to wait for I/O that is stuck in the kernel. */
#define CLOSING_TIMEOUT_NS (2 * SECOND_NS)

bool departure_is_last(const struct served_disk *served)
{
    const struct worker *worker = served->worker;
    return ledger_count_staying(worker->lifeline->ledger, worker->disk_count) == 1;
}

/* The keeper's copies are now the last, but for those of a store that is stuck. */
static void hand_to_keeper(struct served_disk *served, bool is_quiet)
{
    struct worker *worker = served->worker;
    struct disk_entry *held = &worker->disk_table->disks[served_index(served)];
    control_close(&served->control);
    listener_close(&held->control);
    if (is_quiet)
        resources_release(&held->resources, false);
    else
        log_line("a store of \"%s\" is stuck in the kernel; it stays locked until the next restart",
                 served->disk_thread->name);
    close(held->claim.fd);
    held->claim.fd = -1;
    worker->lifeline->ledger->fates[served_index(served)] = is_quiet ? FATE_QUIET : FATE_STUCK;
    lifeline_tell(worker->lifeline, NEWS_LEFT);
}

/* Visits the engine's loops, and then the worker's. A frame is pinned or read only within one turn of a loop. */
static void go_round(struct loop_task *task)
{
    struct served_disk *served = CONTAINER_OF(task, struct served_disk, round);
    const struct worker *worker = served->worker;
    unsigned visited = served->visited_count++;
    if (visited < worker->engine.loop_count)
        loop_post(worker->engine.loops[visited], task);
    else if (visited == worker->engine.loop_count)
        loop_post(worker->loop, task);
    else
        hand_to_keeper(served, true);
}

static void check_closing(struct loop_timer *timer)
{
    struct served_disk *served = CONTAINER_OF(timer, struct served_disk, closing_timer);
    struct worker *worker = served->worker;
    if (disk_thread_halt(&worker->engine.disk_threads[served_index(served)], &(struct timespec){0}))
        go_round(&served->round);
    else if (clock_now_ns() < served->closing_deadline_ns)
        loop_set_timer(worker->loop, timer, clock_now_ns() + CLOSING_PERIOD_NS);
    else
        hand_to_keeper(served, false);
}

/* Takes the reference to the reply, which is for those who wait for a sync or a stop. */
static void leave(struct served_disk *served, json_t *reply)
{
    struct worker *worker = served->worker;
    worker->lifeline->ledger->fates[served_index(served)] = FATE_CLOSING;
    control_reply_to_all(&served->control, CONTROL_AWAITING_SYNC, reply);
    control_reply_to_all(&served->control, CONTROL_AWAITING_STOP, reply);
    json_decref(reply);

    frontends_withdraw_disk(worker->ways, served_index(served) + 1);
    disk_thread_retire(&worker->engine.disk_threads[served_index(served)]);
    served->round.run = go_round;
    served->closing_timer.expired = check_closing;
    served->closing_deadline_ns = clock_now_ns() + CLOSING_TIMEOUT_NS;
    loop_set_timer(worker->loop, &served->closing_timer, clock_now_ns());
}

static void drained(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, stop_sync);
    served->is_draining = false;
    if (error) {
        struct failure reason = trouble_explain_stop(served->disk_thread, error);
        disk_hold_writes(served->disk_thread->disk, false);
        log_line("%s", reason.text);
        json_t *reply = control_error(reason.text);
        control_reply_to_all(&served->control, CONTROL_AWAITING_STOP, reply);
        json_decref(reply);
    } else if (departure_is_last(served)) {
        stop_when_durable(served->worker);
    } else {
        leave(served, json_object());
    }
}

void departure_when_durable(struct served_disk *served)
{
    if (served->is_draining)
        return;
    served->is_draining = true;
    served->stop_sync.done = drained;
    disk_hold_writes(served->disk_thread->disk, true);
    syncer_wait(&served->syncer, &served->stop_sync);
}

void departure_by_force(struct served_disk *served, uint64_t lost_bytes)
{
    stop_cancel_drain(served);
    leave(served, stop_report_force(served->disk_thread->name, lost_bytes));
    stop_drain_afresh(served->worker);
}
