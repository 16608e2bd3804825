/* A worker's life: it adds each disk of the table, serves, and closes each disk again. */
#include "server/worker/worker.h"

#include "server/daemon/daemon.h"
#include "server/worker/state.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* How long the end waits for I/O that is stuck in the kernel. By then nothing depends on that I/O. */
enum { HALT_TIMEOUT_SECONDS = 10, FORCED_TIMEOUT_SECONDS = 1 };

/* How long a later worker's start waits for its stores to open, so that its disks do not usually begin in `waiting`. */
#define STORES_TIMEOUT_NS (200 * MILLISECOND_NS)

static void signal_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) == sizeof signal && signal.ssi_signo != SIGCHLD)
        stop_on_signal(CONTAINER_OF(watch, struct worker, signals));
}

static void message_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct worker *worker = CONTAINER_OF(watch, struct worker, messages);
    struct message message;
    int error = channel_receive(worker->channel, &message);
    if (error == -EAGAIN)
        return;
    if (error) {
        loop_remove(worker->loop, watch);
        channel_disconnect(worker->channel);
        if (!changes_after_keepers_death(worker))
            stop_without_keeper(worker);
        return;
    }
    if (message.type == MESSAGE_STOP)
        stop_on_signal(worker);
    else if (message.type == MESSAGE_DETACHED)
        stop_after_detach(worker, &message.outcome);
    else if (message.type == MESSAGE_CHANGED)
        changes_after_keeper(worker, &message);
    else if (message.type == MESSAGE_RESTART && worker->shared->end != END_STOP)
        worker_exit_for_restart(worker);
    passing_close(&message.fds);
}

static int open_loop(struct worker *worker, struct failure *failure)
{
    int error = loop_create(&worker->loop);
    if (!error)
        error = loop_add(worker->loop, &worker->signals, EPOLLIN);
    if (!error)
        error = loop_add(worker->loop, &worker->messages, EPOLLIN);
    return error ? fail(failure, -error, "cannot make an event loop: %s", strerror(-error)) : 0;
}

static int open_worker(struct worker *worker, bool is_successor, struct failure *failure)
{
    const struct engine_options options = {.loop_count = machine_count_cores(), .logs_health = true};
    int error = engine_open(&options, &worker->engine, failure);
    if (!error)
        error = open_loop(worker, failure);
    if (!error)
        error = frontends_open(worker->frontends, worker->engine, is_successor, failure);
    for (struct disk_entry *entry = disk_table_first(worker->table), *next; entry && !error; entry = next) {
        next = disk_table_next(entry);
        error = served_disk_add(worker, entry, failure);
        if (error && is_successor && served_disk_drop_unopened(worker, entry, failure))
            error = 0;
    }
    if (error)
        return error;
    engine_await_stores(worker->engine, STORES_TIMEOUT_NS);
    return engine_run(worker->engine, failure);
}

static void serve(struct worker *worker, struct descriptor_store *descriptors)
{
    channel_send(worker->channel, &(struct message){.type = MESSAGE_READY});
    if (worker->shared->stop_is_pending)
        stop_on_signal(worker);
    else if (worker->shared->stop_has_begun)
        stop_when_durable(worker);
    SERVING_FOREACH (served, worker)
        control_inherit(served->control, descriptors);
    descriptor_store_drop_all(descriptors);
    loop_run(worker->loop);
    helper_abandon(&worker->stop.helper);
}

/*
 * The disks are not withdrawn one by one here, as a disk among several is. After a failed start their sockets must stay
 * for the next worker, and halting every thread at once keeps the time for stuck stores to one timeout.
 */
static bool close_worker(struct worker *worker)
{
    struct served_disk *served, *next;
    TAILQ_FOREACH (served, &worker->disks, link) {
        control_close(served->control);
        served->control = NULL;
    }
    changes_close(worker);
    frontends_halt(worker->frontends);
    if (!engine_halt(worker->engine, worker->state == WORKER_FORCED ? FORCED_TIMEOUT_SECONDS : HALT_TIMEOUT_SECONDS)) {
        log_warning(disk_table_server_name(worker->table),
                    "a store is stuck in the kernel; it stays locked until its I/O ends");
        return false;
    }
    for (served = TAILQ_FIRST(&worker->disks); served; served = next) {
        next = TAILQ_NEXT(served, link);
        served_disk_close(served);
    }
    frontends_close(worker->frontends);
    engine_close(worker->engine);
    loop_destroy(worker->loop);
    return true;
}

bool worker_run(const struct worker_options *options)
{
    struct worker worker = {
        .table = options->table,
        .frontends = options->frontends,
        .channel = options->channel,
        .descriptors = options->descriptors,
        .shared = channel_shared_state(options->channel),
        .keeper_pid = options->keeper_pid,
        .restart_count = options->restart_count,
        .upgrades = options->upgrades,
        .changes.queue = TAILQ_HEAD_INITIALIZER(worker.changes.queue),
        .signals = {.ready = signal_arrived, .fd = options->signal_fd},
        .messages = {.ready = message_arrived, .fd = channel_fd(options->channel)},
        .disks = TAILQ_HEAD_INITIALIZER(worker.disks),
    };
    struct outcome start = {0};
    start.error = open_worker(&worker, options->is_successor, &start.failure);
    if (options->in_background)
        daemon_leave_folder(disk_table_settings(worker.table), disk_table_folder(worker.table));
    if (start.error)
        channel_send(worker.channel, &(struct message){.type = MESSAGE_START_FAILED, .outcome = start});
    else
        serve(&worker, options->descriptors);
    return close_worker(&worker);
}
