/*
 * Adding one disk to a worker, and removing it again while the clients of the others notice nothing.
 *
 *   serving --stop--> draining --the sync succeeded--> DISK_CLOSING --its thread ended--> DISK_CLOSED
 *      ^                 |                                   |
 *      +-----refused-----+                                   +--a store did not close--> DISK_STUCK
 *
 * A forced stop goes from either of the first two states to DISK_CLOSING. From there on the table says that the disk
 * has stopped, so no later worker opens it. The worker closes the stores, waits until no frontend refers to the disk,
 * and frees all that it has of it. Then the keeper frees the memory, the stores and the name.
 */
#include "server/worker/state.h"

#include <stdlib.h>
#include <string.h>

#define CLOSING_PERIOD_NS (2 * MILLISECOND_NS)

/* How long to wait for I/O that is stuck in the kernel. */
#define CLOSING_TIMEOUT_NS (2 * SECOND_NS)

/* ---- Opening and closing ---- */

static int open_control(struct served_disk *served, struct failure *failure)
{
    const struct control_options options = {
        .loop = served->worker->loop,
        .listening_fd = disk_entry_control_fd(served->entry),
        .disk = disk_entry_id(served->entry),
        .channel = served->worker->channel,
        .handle = commands_handle,
        .context = served,
    };
    int error = control_open(&options, &served->control);
    return error ? fail(failure, -error, "cannot open the control socket: %s", strerror(-error)) : 0;
}

int served_disk_add(struct worker *worker, struct disk_entry *entry, struct failure *failure)
{
    struct served_disk *served = malloc(sizeof *served);
    if (!served)
        return fail_out_of_memory(failure);
    *served = (struct served_disk){.worker = worker, .entry = entry};
    int error =
        engine_open_disk(worker->engine, disk_entry_name(entry), disk_entry_resources(entry), &served->thread, failure);
    if (error) {
        free(served);
        return error;
    }
    if (!resources_are_inherited(disk_entry_resources(entry)))
        channel_send(worker->channel, &(struct message){.type = MESSAGE_DISK_OPENED, .disk = disk_entry_id(entry)});
    syncer_init(&served->syncer, worker->loop, served->thread, DISK_SYNC);
    syncer_init(&served->resetter, worker->loop, served->thread, DISK_RESET);
    TAILQ_INSERT_TAIL(&worker->disks, served, link);
    error = dependants_open(served, worker->descriptors, &served->dependants, failure);
    if (!error)
        error = open_control(served, failure);
    return error ? error : frontends_add_disk(worker->frontends, entry, served->thread, failure);
}

void served_disk_close(struct served_disk *served)
{
    struct worker *worker = served->worker;
    control_close(served->control);
    loop_set_timer(worker->loop, &served->closing_timer, NEVER_NS);
    dependants_close(served->dependants);
    syncer_close(&served->syncer);
    syncer_close(&served->resetter);
    frontends_close_disk(worker->frontends, disk_entry_id(served->entry));
    engine_close_disk(worker->engine, served->thread);
    TAILQ_REMOVE(&worker->disks, served, link);
    free(served);
}

/* ---- Removing one disk of several ---- */

static void tell_keeper(const struct worker *worker, disk_id id)
{
    channel_send(worker->channel, &(struct message){.type = MESSAGE_DISK_CLOSED, .disk = id});
}

bool served_disk_drop_unopened(struct worker *worker, struct disk_entry *entry, const struct failure *cause)
{
    SERVING_FOREACH (served, worker)
        if (served->entry == entry)
            return false;
    if (resources_are_inherited(disk_entry_resources(entry)) || disk_table_count_serving(worker->table) == 1)
        return false;
    log_warning(disk_entry_name(entry), "did not start: %s", cause->text);
    disk_id id = disk_entry_id(entry);
    frontends_release_disk(worker->frontends, id);
    disk_entry_set_state(entry, DISK_CLOSED);
    disk_table_forget(worker->table, entry);
    tell_keeper(worker, id);
    return true;
}

/* The worker closes its copies of the descriptors first, so that the keeper's are the last. */
static void finish_removal(struct served_disk *served)
{
    struct worker *worker = served->worker;
    struct disk_entry *entry = served->entry;
    disk_id id = disk_entry_id(entry);
    /* The snapshots and clones of a disk that was stopped by force still read its frames. */
    bool has_readers = dependants_check_none(served->dependants, "", &(struct failure){""}) < 0;
    served_disk_close(served);
    disk_entry_set_state(entry, has_readers ? DISK_CLOSING : DISK_CLOSED);
    disk_table_forget(worker->table, entry);
    tell_keeper(worker, id);
}

/* The disk's thread may yet wake and use the disk and its resources, so these stay until the worker ends. */
static void abandon_stuck_disk(struct served_disk *served)
{
    control_close(served->control);
    served->control = NULL;
    log_warning(disk_entry_name(served->entry),
                "a store is stuck in the kernel; it stays locked until the next restart");
    disk_entry_close_name(served->entry);
    disk_entry_set_state(served->entry, DISK_STUCK);
    tell_keeper(served->worker, disk_entry_id(served->entry));
}

static void check_closing(struct loop_timer *timer)
{
    struct served_disk *served = CONTAINER_OF(timer, struct served_disk, closing_timer);
    struct worker *worker = served->worker;
    bool has_ended = disk_thread_has_ended(served->thread);
    if (has_ended && frontends_disk_is_idle(worker->frontends, disk_entry_id(served->entry)) &&
        syncer_is_idle(&served->syncer) && syncer_is_idle(&served->resetter))
        finish_removal(served);
    else if (has_ended || clock_now_ns() < served->closing_deadline_ns)
        loop_set_timer(worker->loop, timer, clock_now_ns() + CLOSING_PERIOD_NS);
    else
        abandon_stuck_disk(served);
}

/* Takes the reference to the reply, which is for the clients that wait for a sync or a stop. */
static void begin_removal(struct served_disk *served, json_t *reply)
{
    ASSERT(!served->is_removed && !served->is_draining && !served_disk_is_last(served));
    struct worker *worker = served->worker;
    served->is_removed = true;
    disk_entry_set_state(served->entry, DISK_CLOSING);
    control_reply_to_all(served->control, CONTROL_AWAITING_SYNC, reply);
    control_reply_to_all(served->control, CONTROL_AWAITING_STOP, reply);
    json_decref(reply);

    frontends_withdraw_disk(worker->frontends, disk_entry_id(served->entry));
    disk_thread_retire(served->thread);
    served->closing_timer.expired = check_closing;
    served->closing_deadline_ns = clock_now_ns() + CLOSING_TIMEOUT_NS;
    loop_set_timer(worker->loop, &served->closing_timer, clock_now_ns());
}

bool served_disk_is_last(const struct served_disk *served)
{
    SERVING_FOREACH (other, served->worker)
        if (other != served)
            return false;
    return true;
}

static void drained(struct sync_waiter *waiter, int error)
{
    struct served_disk *served = CONTAINER_OF(waiter, struct served_disk, stop_sync);
    served->is_draining = false;
    if (error) {
        struct failure reason = status_explain_stop(served->thread, error);
        disk_hold_writes(disk_thread_disk(served->thread), false);
        log_warning(disk_entry_name(served->entry), "%s", reason.text);
        json_t *reply = control_error(reason.text);
        control_reply_to_all(served->control, CONTROL_AWAITING_STOP, reply);
        json_decref(reply);
    } else if (served_disk_is_last(served)) {
        stop_when_durable(served->worker); /* the others have stopped meanwhile */
    } else {
        log_event(disk_entry_name(served->entry), "stopped on command");
        begin_removal(served, json_object());
    }
}

void served_disk_remove_when_durable(struct served_disk *served)
{
    if (!served->is_draining)
        stop_begin_drain(served, drained);
}

void served_disk_remove_by_force(struct served_disk *served, uint64_t lost_bytes)
{
    stop_cancel_drain(served);
    begin_removal(served, stop_report_force(disk_entry_name(served->entry), lost_bytes));
    stop_drain_afresh(served->worker);
}
