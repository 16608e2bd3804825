#include "server/worker/stop.h"

#include "base/base.h"
#include "server/worker/status.h"
#include "server/worker/trouble.h"

#include <errno.h>
#include <systemd/sd-daemon.h>

/* A signal to the process group arrives twice, once through the keeper. No finger is this quick. */
#define SAME_SIGNAL_NS (50 * MILLISECOND_NS)

static const char *name_of(const struct worker *worker)
{
    return worker->disks[ledger_first_staying(worker->lifeline->ledger)].disk_thread->name;
}

static void hold_writes(struct worker *worker, bool hold)
{
    for (unsigned i = 0; i < worker->disk_count; i++)
        if (worker_serves(worker, i))
            disk_hold_writes(worker->disks[i].disk_thread->disk, hold);
}

/* Takes the reference to the reply. */
static void answer_waiters(struct worker *worker, enum control_state state, json_t *reply)
{
    for (unsigned i = 0; i < worker->disk_count; i++)
        control_reply_to_all(&worker->disks[i].control, state, reply);
    json_decref(reply);
}

/* The disks drain side by side, so the slowest sets the time. */
static struct progress_left total_backlog(const struct worker *worker)
{
    struct progress_left total = {0};
    for (unsigned i = 0; i < worker->disk_count; i++) {
        if (!worker_serves(worker, i))
            continue;
        struct backlog backlog = status_backlog(worker->disks[i].disk_thread);
        total.data_bytes += backlog.data_bytes;
        total.zeroing_bytes += backlog.zeroing_bytes;
        total.sync_ns = MAX(total.sync_ns, backlog.sync_ns);
    }
    return total;
}

static void draw_progress(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, progress_timer);
    struct progress_left backlog = total_backlog(worker);
    if (progress_is_wanted())
        progress_draw(&worker->progress, &backlog);
    loop_set_timer(worker->loop, timer, clock_now_ns() + PROGRESS_INTERVAL_NS);
}

static bool has_failing_store(const struct worker *worker)
{
    bool is_failing = false;
    for (unsigned i = 0; i < worker->disk_count; i++)
        is_failing |= worker_serves(worker, i) && disk_thread_is_failing(worker->disks[i].disk_thread);
    return is_failing;
}

/*
 * Keeps systemd from killing the server in mid-drain, or under a mount that is still in use. The margin covers the gap
 * between two workers. Once a store has made a stop fail, more time is of no use until that store takes data again.
 */
static void extend_timeout(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, extension_timer);
    struct progress_left backlog = total_backlog(worker);
    uint64_t backlog_bytes = backlog.data_bytes + backlog.zeroing_bytes;
    bool is_stalled =
        worker->pending.store_has_failed && has_failing_store(worker) && backlog_bytes >= worker->last_backlog_bytes;
    worker->last_backlog_bytes = backlog_bytes;
    timer->expired = extend_timeout;
    if (!is_stalled)
        (void)sd_notifyf(false, "EXTEND_TIMEOUT_USEC=60000000\nSTATUS=Stopping, with %s left to write",
                         units_format_size(backlog_bytes).text);
    loop_set_timer(worker->loop, timer, clock_now_ns() + SECOND_NS);
}

static void end_progress(struct worker *worker)
{
    loop_set_timer(worker->loop, &worker->progress_timer, NEVER_NS);
    progress_erase(&worker->progress);
    worker->progress = (struct progress){0};
}

static void call_off(struct worker *worker, const struct failure *reason, bool store_has_failed)
{
    end_progress(worker);
    worker->state = WORKER_SERVING;
    worker->lifeline->ledger->stopping = false;
    hold_writes(worker, false);
    if (worker->lifeline->ledger->stop_is_pending) {
        pending_stop_postpone(worker, reason, store_has_failed);
    } else {
        loop_set_timer(worker->loop, &worker->extension_timer, NEVER_NS);
        log_line("%s", reason->text);
        (void)sd_notify(false, "STATUS=A stop failed; see the log");
    }
    answer_waiters(worker, CONTROL_AWAITING_STOP, control_error(reason->text));
}

static json_t *reply_when_drained(const struct worker *worker)
{
    const struct verdict *lost_writes = &worker->lifeline->ledger->lost_writes;
    return lost_writes->error ? control_error(lost_writes->failure.text) : json_object();
}

static void end_drain(struct worker *worker)
{
    if (worker->drain_error) {
        call_off(worker, &worker->drain_failure, true);
        return;
    }
    end_progress(worker);
    worker->state = WORKER_DRAINED;
    answer_waiters(worker, CONTROL_AWAITING_SYNC, json_object());
    answer_waiters(worker, CONTROL_AWAITING_STOP, reply_when_drained(worker));
    worker->lifeline->ledger->end = END_STOP;
    loop_stop(worker->loop);
}

static void disk_drained(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, stop_sync);
    struct worker *worker = served->worker;
    served->is_draining = false;
    if (worker->state != WORKER_DRAINING)
        return;
    if (error) {
        worker->drain_error = error;
        worker->drain_failure = trouble_explain_stop(served->disk_thread, error);
    }
    if (--worker->draining_count == 0)
        end_drain(worker);
}

void stop_cancel_drain(struct served_disk *served)
{
    if (served->is_draining)
        syncer_cancel(&served->stop_sync);
    served->is_draining = false;
}

static void cancel_drains(struct worker *worker)
{
    for (unsigned i = 0; i < worker->disk_count; i++)
        stop_cancel_drain(&worker->disks[i]);
}

void stop_drain_afresh(struct worker *worker)
{
    if (worker->state != WORKER_DRAINING)
        return;
    cancel_drains(worker);
    worker->draining_count = 0;
    worker->drain_error = 0;
    hold_writes(worker, true);
    for (unsigned i = 0; i < worker->disk_count; i++) {
        if (!worker_serves(worker, i))
            continue;
        worker->draining_count++;
        worker->disks[i].is_draining = true;
        worker->disks[i].stop_sync.done = disk_drained;
        syncer_wait(&worker->disks[i].syncer, &worker->disks[i].stop_sync);
    }
}

void stop_after_detach(struct worker *worker, const struct verdict *verdict)
{
    if (worker->state != WORKER_DETACHING)
        return;
    if (verdict->error < 0) {
        call_off(worker, &verdict->failure, false);
        return;
    }
    if (verdict->error > 0) {
        log_line("%s", verdict->failure.text);
        worker->lifeline->ledger->lost_writes = *verdict;
    }
    worker->state = WORKER_DRAINING;
    stop_drain_afresh(worker);
}

static void helper_done(struct helper *helper, const struct verdict *verdict)
{
    stop_after_detach(CONTAINER_OF(helper, struct worker, helper), verdict);
}

static void detach(struct worker *worker)
{
    if (worker->lifeline->fd >= 0 && frontends_need_helper(worker->ways)) {
        lifeline_tell(worker->lifeline, NEWS_DETACH);
        return;
    }
    worker->helper = (struct helper){.loop = worker->loop, .frontends = worker->ways};
    helper_start(&worker->helper, worker->lifeline->ledger->stop_is_pending ? frontends_detach_for_good : frontends_detach, helper_done);
}

/* The drain would be refused too, but only after the mount or device, which is the way to save the data, had gone. */
static bool refuse_deleted_store(struct worker *worker)
{
    for (unsigned i = 0; i < worker->disk_count; i++) {
        const struct disk_thread *disk_thread = worker->disks[i].disk_thread;
        for (unsigned at = 0; worker_serves(worker, i) && at < disk_thread->store_count; at++) {
            if (!store_is_deleted(disk_thread->stores[at]))
                continue;
            struct failure reason;
            fail(&reason, EIO, "cannot stop \"%s\": %.512s: %s; then run \"weir stop --force %s\"", disk_thread->name,
                 disk_thread->stores[at]->name, store_error_text(STORE_DELETED), disk_thread->name);
            call_off(worker, &reason, true);
            return true;
        }
    }
    return false;
}

void stop_when_durable(struct worker *worker)
{
    if (worker->state == WORKER_DRAINED)
        answer_waiters(worker, CONTROL_AWAITING_STOP, reply_when_drained(worker));
    if (worker->state != WORKER_SERVING)
        return;
    if (frontends_need_helper(worker->ways) && refuse_deleted_store(worker))
        return;
    cancel_drains(worker);
    worker->state = WORKER_DETACHING;
    worker->lifeline->ledger->stopping = true;
    /* The tries of a pending stop leave the timer running. */
    if (!worker->extension_timer.expired || !worker->pending.is_postponed)
        extend_timeout(&worker->extension_timer);
    detach(worker);
}

void stop_without_keeper(struct worker *worker)
{
    log_line("\"%s\" has lost its keeper, and stops", name_of(worker));
    worker->lifeline->ledger->stop_is_pending = true;
    if (worker->state == WORKER_DETACHING)
        detach(worker);
    else
        stop_when_durable(worker);
}

void stop_on_signal(struct worker *worker)
{
    bool repeated = worker->signalled_ns && clock_now_ns() - worker->signalled_ns < SAME_SIGNAL_NS;
    worker->signalled_ns = clock_now_ns();
    worker->lifeline->ledger->stop_is_pending = true;
    if (worker->state == WORKER_DRAINING && !repeated) {
        struct progress_left backlog = total_backlog(worker);
        progress_erase(&worker->progress);
        log_line("still writing %s; to discard it, run \"weir stop --force %s\"",
                 units_format_size(backlog.data_bytes + backlog.zeroing_bytes).text, name_of(worker));
    }
    worker->progress_timer.expired = draw_progress;
    loop_set_timer(worker->loop, &worker->progress_timer, clock_now_ns() + PROGRESS_INTERVAL_NS);
    stop_when_durable(worker);
}

json_t *stop_report_force(const char *name, uint64_t lost_bytes)
{
    struct failure outcome;
    fail(&outcome, ECANCELED, "\"%s\" was stopped by force, discarding %s of unwritten changes", name,
         units_format_size(lost_bytes).text);
    if (lost_bytes > 0)
        log_line("%s", outcome.text);
    return control_error(outcome.text);
}

void stop_by_force(struct worker *worker, uint64_t lost_bytes)
{
    worker->state = WORKER_FORCED;
    worker->lifeline->ledger->end = END_STOP;
    end_progress(worker);

    json_t *reply = stop_report_force(name_of(worker), lost_bytes);
    answer_waiters(worker, CONTROL_AWAITING_SYNC, json_incref(reply));
    answer_waiters(worker, CONTROL_AWAITING_STOP, reply);
    loop_stop(worker->loop);
}

bool stop_holds_writes(const struct served_disk *served)
{
    enum worker_state state = served->worker->state;
    return served->is_draining || (state != WORKER_SERVING && state != WORKER_DETACHING);
}
