/*
 * Stopping the whole server: all of its disks, or none.
 *
 *   SERVING --stop--> DETACHING --> DRAINING --every sync succeeded--> DRAINED
 *      ^                 |             |
 *      +-----refused-----+-------------+          any of the first three --force--> FORCED
 *
 * Writes are held from DRAINING on, so none is acknowledged that the last sync did not cover. If the worker dies before
 * the end, the shared state says that a stop had begun, and the next worker begins it again.
 *
 * A stop that a command asked for ends when it is refused. A stop is *pending* if a signal asked for it, or if the loss
 * of the keeper began it. Nobody is then there to hear a refusal and ask again, so the worker keeps serving and tries
 * again itself:
 *
 *   refused --> pause --> sync every disk --succeeded--> stop again
 *                 ^              |
 *                 +----failed----+
 *
 * That sync holds no write back, so clients do not wait for a stop that a store would only refuse again. It also keeps
 * the stores up to date while a mount is busy, in case the next signal is SIGKILL.
 */
#include "server/worker/state.h"

#include <errno.h>
#include <systemd/sd-daemon.h>

/*
 * A signal to the process group arrives twice: directly, and through the keeper. Two that are this close count as one,
 * since nobody presses Ctrl-C again so quickly.
 */
#define SAME_SIGNAL_NS (50 * MILLISECOND_NS)

/*
 * The pauses of a pending stop. The first is short, because the users of a mount often get the same signal and are gone
 * at once. Later tries are rarer, because each one forks.
 */
#define FIRST_PAUSE_NS (50 * MILLISECOND_NS)
#define LONGEST_PAUSE_NS SECOND_NS

/* Takes the reference to the reply. A removed disk has no waiting clients. */
static void reply_to_waiters(struct worker *worker, enum control_wait wait, json_t *reply)
{
    SERVING_FOREACH (served, worker)
        control_reply_to_all(served->control, wait, reply);
    json_decref(reply);
}

/* ---- Showing progress ---- */

/* The disks drain side by side, so the slowest sets the time. */
static struct progress_left total_backlog(const struct worker *worker)
{
    struct progress_left total = {0};
    SERVING_FOREACH (served, worker) {
        struct progress_left backlog = status_backlog(served->thread);
        total.data_bytes += backlog.data_bytes;
        total.zeroing_bytes += backlog.zeroing_bytes;
        total.sync_ns = MAX(total.sync_ns, backlog.sync_ns);
    }
    return total;
}

static void draw_progress(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, stop.progress_timer);
    struct progress_left backlog = total_backlog(worker);
    if (progress_is_wanted())
        progress_draw(&worker->stop.progress, &backlog);
    loop_set_timer(worker->loop, timer, clock_now_ns() + PROGRESS_INTERVAL_NS);
}

static void end_progress(struct worker *worker)
{
    loop_set_timer(worker->loop, &worker->stop.progress_timer, NEVER_NS);
    progress_erase(&worker->stop.progress);
    worker->stop.progress = (struct progress){0};
}

static bool has_failing_store(const struct worker *worker)
{
    SERVING_FOREACH (served, worker)
        if (disk_thread_is_failing(served->thread))
            return true;
    return false;
}

/*
 * Asks systemd for more time, so that it does not kill the server during the drain, or under a mount that is still in
 * use. A minute is enough to cover the gap between two workers. Once a store has made a stop fail, more time is of no
 * use, so none is asked for until that store takes data again.
 */
static void extend_timeout(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, stop.extension_timer);
    struct server_stop *stop = &worker->stop;
    struct progress_left backlog = total_backlog(worker);
    uint64_t backlog_bytes = backlog.data_bytes + backlog.zeroing_bytes;
    bool is_stalled =
        stop->pending.store_has_failed && has_failing_store(worker) && backlog_bytes >= stop->last_backlog_bytes;
    stop->last_backlog_bytes = backlog_bytes;
    timer->expired = extend_timeout;
    if (!is_stalled)
        (void)sd_notifyf(false, "EXTEND_TIMEOUT_USEC=60000000\nSTATUS=Stopping, with %s left to write",
                         units_format_size(backlog_bytes).text);
    loop_set_timer(worker->loop, timer, clock_now_ns() + SECOND_NS);
}

/* ---- A stop that is refused ---- */

/* It logs only the first obstacle, and those that are of another kind than the one before. */
static void note_obstacle(struct worker *worker, const struct failure *obstacle, bool store_has_failed)
{
    struct pending_stop *pending = &worker->stop.pending;
    if (!pending->is_postponed || pending->store_has_failed != store_has_failed) {
        log_warning(disk_table_server_name(worker->table), "%s; the stop stays pending, and finishes as soon as it can",
                    obstacle->text);
        (void)sd_notify(false, "STATUS=A stop is pending; see the log");
    }
    pending->is_postponed = true;
    pending->store_has_failed = store_has_failed;
    pending->obstacle = *obstacle;
}

static void start_pause(struct worker *worker)
{
    struct pending_stop *pending = &worker->stop.pending;
    pending->pause_ns = backoff_next_ns(pending->pause_ns, FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    loop_set_timer(worker->loop, &pending->pause_timer, clock_now_ns() + pending->pause_ns);
}

static void synced_before_retry(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, retry_sync);
    struct worker *worker = served->worker;
    struct pending_stop *pending = &worker->stop.pending;
    /* A disk that has been stopped by force meanwhile is no obstacle. */
    if (error && !served->is_removed) {
        struct failure obstacle = status_explain_stop(served->thread, error);
        note_obstacle(worker, &obstacle, true);
        pending->sync_has_failed = true;
    }
    ASSERT(pending->syncing_count > 0);
    if (--pending->syncing_count > 0)
        return;
    if (pending->sync_has_failed)
        start_pause(worker);
    else
        stop_when_durable(worker);
}

static void sync_before_retry(struct loop_timer *timer)
{
    struct worker *worker = CONTAINER_OF(timer, struct worker, stop.pending.pause_timer);
    struct pending_stop *pending = &worker->stop.pending;
    if (pending->syncing_count > 0)
        return;
    pending->sync_has_failed = false;
    SERVING_FOREACH (served, worker) {
        pending->syncing_count++;
        syncer_wait(&served->syncer, &served->retry_sync, synced_before_retry);
    }
}

static void refuse_stop(struct worker *worker, const struct failure *reason, bool store_has_failed)
{
    end_progress(worker);
    worker->state = WORKER_SERVING;
    worker->shared->stop_has_begun = false;
    SERVING_FOREACH (served, worker)
        disk_hold_writes(disk_thread_disk(served->thread), false);
    if (worker->shared->stop_is_pending) {
        note_obstacle(worker, reason, store_has_failed);
        worker->stop.pending.pause_timer.expired = sync_before_retry;
        start_pause(worker);
    } else {
        loop_set_timer(worker->loop, &worker->stop.extension_timer, NEVER_NS);
        log_warning(disk_table_server_name(worker->table), "%s", reason->text);
        (void)sd_notify(false, "STATUS=A stop failed; see the log");
    }
    reply_to_waiters(worker, CONTROL_AWAITING_STOP, control_error(reason->text));
}

/* ---- Draining ---- */

void stop_begin_drain(struct served_disk *served, void (*done)(struct sync_waiter *waiter, int error))
{
    ASSERT(!served->is_draining && !served->is_removed);
    served->is_draining = true;
    disk_hold_writes(disk_thread_disk(served->thread), true);
    syncer_wait(&served->syncer, &served->stop_sync, done);
}

void stop_cancel_drain(struct served_disk *served)
{
    syncer_cancel(&served->stop_sync);
    served->is_draining = false;
}

bool stop_holds_writes(const struct served_disk *served)
{
    enum worker_state state = served->worker->state;
    return served->is_draining || (state != WORKER_SERVING && state != WORKER_DETACHING);
}

static void cancel_drains(struct worker *worker)
{
    SERVING_FOREACH (served, worker)
        stop_cancel_drain(served);
}

static json_t *reply_when_drained(const struct worker *worker)
{
    const struct outcome *lost_writes = &worker->shared->lost_writes;
    return lost_writes->error ? control_error(lost_writes->failure.text) : json_object();
}

static const char *cause_of_stop(const struct worker *worker)
{
    if (!channel_is_connected(worker->channel))
        return "for want of a keeper";
    return worker->shared->stop_is_pending ? "on a signal" : "on command";
}

static void end_drain(struct worker *worker)
{
    if (worker->stop.drain.error) {
        refuse_stop(worker, &worker->stop.drain.failure, true);
        return;
    }
    end_progress(worker);
    worker->state = WORKER_DRAINED;
    SERVING_FOREACH (served, worker)
        log_event(disk_entry_name(served->entry), "stopped %s", cause_of_stop(worker));
    reply_to_waiters(worker, CONTROL_AWAITING_SYNC, json_object());
    reply_to_waiters(worker, CONTROL_AWAITING_STOP, reply_when_drained(worker));
    worker->shared->end = END_STOP;
    loop_stop(worker->loop);
}

static void disk_drained(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, stop_sync);
    struct worker *worker = served->worker;
    served->is_draining = false;
    if (worker->state != WORKER_DRAINING)
        return;
    if (error)
        worker->stop.drain = (struct outcome){error, status_explain_stop(served->thread, error)};
    ASSERT(worker->stop.draining_count > 0);
    if (--worker->stop.draining_count == 0)
        end_drain(worker);
}

void stop_drain_afresh(struct worker *worker)
{
    if (worker->state != WORKER_DRAINING)
        return;
    cancel_drains(worker);
    worker->stop.draining_count = 0;
    worker->stop.drain.error = 0;
    SERVING_FOREACH (served, worker) {
        worker->stop.draining_count++;
        stop_begin_drain(served, disk_drained);
    }
}

/* ---- Detaching ---- */

void stop_after_detach(struct worker *worker, const struct outcome *outcome)
{
    if (worker->state != WORKER_DETACHING)
        return;
    if (outcome->error < 0) {
        refuse_stop(worker, &outcome->failure, false);
        return;
    }
    if (outcome->error > 0) { /* the device is gone, but the kernel had lost writes: see frontends_detach */
        log_warning(disk_table_server_name(worker->table), "%s", outcome->failure.text);
        worker->shared->lost_writes = *outcome;
    }
    worker->state = WORKER_DRAINING;
    stop_drain_afresh(worker);
}

helper_job *worker_detach_job(const struct shared_state *shared)
{
    return shared->stop_is_pending ? frontends_detach_for_good : frontends_detach;
}

static void helper_done(struct helper *helper, const struct outcome *outcome)
{
    stop_after_detach(CONTAINER_OF(helper, struct worker, stop.helper), outcome);
}

static void detach(struct worker *worker)
{
    ASSERT(worker->state == WORKER_DETACHING);
    if (channel_is_connected(worker->channel) && frontends_need_helper(worker->frontends)) {
        channel_send(worker->channel, &(struct message){.type = MESSAGE_DETACH});
        return;
    }
    worker->stop.helper = (struct helper){.loop = worker->loop, .frontends = worker->frontends};
    helper_start(&worker->stop.helper, worker_detach_job(worker->shared), helper_done);
}

/*
 * Refuses the stop, and returns true, if a store's file has been deleted. The drain would be refused too. But by then
 * the mount or the device would be gone, and the user needs it in order to copy the data out.
 */
static bool refuse_if_store_is_deleted(struct worker *worker)
{
    SERVING_FOREACH (served, worker) {
        for (unsigned i = 0; i < disk_thread_store_count(served->thread); i++) {
            const struct store *store = disk_thread_store(served->thread, i);
            if (!store_is_deleted(store))
                continue;
            const char *name = disk_entry_name(served->entry);
            struct failure reason;
            fail(&reason, EIO, "cannot stop \"%s\": %.512s: %s; then run \"weir stop --force %s\"", name, store->name,
                 store_error_text(STORE_DELETED), name);
            refuse_stop(worker, &reason, true);
            return true;
        }
    }
    return false;
}

/* ---- What begins a stop ---- */

void stop_when_durable(struct worker *worker)
{
    if (worker->state == WORKER_DRAINED)
        reply_to_waiters(worker, CONTROL_AWAITING_STOP, reply_when_drained(worker));
    if (worker->state != WORKER_SERVING)
        return;
    if (frontends_need_helper(worker->frontends) && refuse_if_store_is_deleted(worker))
        return;
    cancel_drains(worker); /* those of single disks, whose stops become part of this one */
    worker->state = WORKER_DETACHING;
    worker->shared->stop_has_begun = true;
    /* Between the tries of a pending stop, the timer has kept running. */
    if (!worker->stop.extension_timer.expired || !worker->stop.pending.is_postponed)
        extend_timeout(&worker->stop.extension_timer);
    detach(worker);
}

void stop_without_keeper(struct worker *worker)
{
    log_warning(disk_table_server_name(worker->table), "has lost its keeper, and stops");
    worker->shared->stop_is_pending = true;
    if (worker->state == WORKER_DETACHING)
        detach(worker); /* the keeper's answer will never come */
    else
        stop_when_durable(worker);
}

void stop_on_signal(struct worker *worker)
{
    struct server_stop *stop = &worker->stop;
    bool is_same_signal = stop->signalled_ns && clock_now_ns() - stop->signalled_ns < SAME_SIGNAL_NS;
    stop->signalled_ns = clock_now_ns();
    worker->shared->stop_is_pending = true;
    if (worker->state == WORKER_DRAINING && !is_same_signal) {
        struct progress_left backlog = total_backlog(worker);
        progress_erase(&stop->progress);
        const char *name = disk_table_server_name(worker->table);
        log_event(name, "still writing %s; to discard it, run \"weir stop --force %s\"",
                  units_format_size(backlog.data_bytes + backlog.zeroing_bytes).text, name);
    }
    stop->progress_timer.expired = draw_progress;
    loop_set_timer(worker->loop, &stop->progress_timer, clock_now_ns() + PROGRESS_INTERVAL_NS);
    stop_when_durable(worker);
}

json_t *stop_report_force(const char *name, uint64_t lost_bytes)
{
    struct failure report;
    fail(&report, ECANCELED, "\"%s\" was stopped by force, discarding %s of unwritten changes", name,
         units_format_size(lost_bytes).text);
    if (lost_bytes > 0)
        log_warning(name, "stopped by force, discarding %s of unwritten changes", units_format_size(lost_bytes).text);
    else
        log_event(name, "stopped by force, discarding nothing");
    return control_error(report.text);
}

void stop_by_force(struct worker *worker, uint64_t lost_bytes)
{
    worker->state = WORKER_FORCED;
    worker->shared->end = END_STOP;
    end_progress(worker);

    json_t *reply = stop_report_force(disk_table_server_name(worker->table), lost_bytes);
    reply_to_waiters(worker, CONTROL_AWAITING_SYNC, json_incref(reply));
    reply_to_waiters(worker, CONTROL_AWAITING_STOP, reply);
    loop_stop(worker->loop);
}
