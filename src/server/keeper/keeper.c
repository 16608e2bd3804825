/*
 * The keeper's event loop: it starts workers, acts on their messages, and replaces each one that ends.
 *
 *   start a worker --ready--> it serves --it stopped the server--> finish
 *      ^      |                   |
 *      |      +--it failed--+     +--it died, or made way for a restart
 *      |                    v     v
 *      +------------------- a pause, if several have failed in a row
 *
 * If the first worker fails before it is ready, the server ends with its failure. Once any worker has served, the
 * arenas may hold data that is nowhere else, so the keeper starts workers until one stops the server, or until somebody
 * forces a stop.
 */
#include "server/keeper/state.h"

#include "server/daemon/daemon.h"
#include "server/worker/worker.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

/* How long control clients wait for a worker before the keeper answers them. */
#define FALLBACK_DELAY_NS (1500 * MILLISECOND_NS)

/* A dead worker that is stuck in the kernel is noticed within one period, and given up after another. */
#define LIVENESS_PERIOD_NS (400 * MILLISECOND_NS)

/* ---- Ending the server ---- */

static void finish(struct keeper *keeper)
{
    keeper->is_finished = true;
    loop_stop(keeper->loop);
}

/* Ends the server without a drain, as soon as the worker has gone. */
static void give_up(struct keeper *keeper)
{
    keeper->is_finished = true;
    if (keeper->worker.pid)
        kill(keeper->worker.pid, SIGKILL);
    else
        finish(keeper);
}

/* A worker that starts later, and so misses the message, finds the wish in the shared state. */
static void ask_for_stop(struct keeper *keeper)
{
    keeper->shared->stop_is_pending = true;
    channel_send(keeper->channel, &(struct message){.type = MESSAGE_STOP});
}

/* ---- Becoming ready ---- */

static void announce(struct keeper *keeper)
{
    keeper->has_announced = true;
    DISK_TABLE_FOREACH (entry, keeper->table)
        disk_entry_log_start(entry, "with its server");
    if (keeper->process->report_fd < 0) {
        frontends_announce(keeper->frontends, stdout);
        (void)fflush(stdout);
        clearerr(stdout); /* a reader that has gone is no failure of the server's */
    } else {
        daemon_leave_folder(disk_table_settings(keeper->table), disk_table_folder(keeper->table));
        FILE *report = daemon_report_begin(&keeper->process->report_fd);
        if (report)
            frontends_announce(keeper->frontends, report);
        if (!daemon_report_end(report))
            ask_for_stop(keeper);
    }
    (void)sd_notify(false, "READY=1");
}

static void attached(struct helper *helper, const struct outcome *outcome)
{
    struct keeper *keeper = CONTAINER_OF(helper, struct keeper, helper);
    if (outcome->error) {
        keeper->outcome = *outcome;
        give_up(keeper);
        return;
    }
    announce(keeper);
    keeper_start_next_helper(keeper);
}

/* ---- Messages from the worker ---- */

static void worker_is_ready(struct keeper *keeper)
{
    keeper->worker.ready_ns = clock_now_ns();
    keeper->fallback_ns = NEVER_NS;
    loop_set_timer(keeper->loop, &keeper->fallback_timer, NEVER_NS);
    fallback_control_close(&keeper->fallback);
    if (!keeper->has_inherited_worker)
        keeper_confirm_upgrade(keeper);
    if (keeper->has_served) {
        keeper_start_next_helper(keeper); /* the last worker may have died before it could ask for its device to grow */
        return;
    }
    keeper->has_served = true;
    helper_start(&keeper->helper, frontends_attach, attached);
}

static void disk_is_opened(struct keeper *keeper, disk_id id)
{
    struct disk_entry *entry = disk_table_find(keeper->table, id);
    if (entry)
        disk_entry_set_inherited(entry);
}

static void upgrade_for_worker(struct keeper *keeper)
{
    struct message refusal = {.type = MESSAGE_CHANGED};
    refusal.outcome.error = keeper_upgrade(keeper, &refusal.outcome.failure);
    channel_send(keeper->channel, &refusal);
}

static void handle_message(struct keeper *keeper, struct message *message)
{
    switch (message->type) {
    case MESSAGE_READY:
        worker_is_ready(keeper);
        break;
    case MESSAGE_START_FAILED:
        keeper->worker.start = message->outcome;
        break;
    case MESSAGE_DETACH:
        keeper->worker.awaits_detach = true;
        keeper_start_next_helper(keeper);
        break;
    case MESSAGE_GROW:
        keeper->worker.awaits_growth = keeper->device_must_grow = true;
        keeper_start_next_helper(keeper);
        break;
    case MESSAGE_DISK_CLOSED:
        keeper_remove_closed_disk(keeper, message->disk);
        break;
    case MESSAGE_KEEP_DESCRIPTOR:
        if (message->fds.count > 0) /* it does not arrive if this process is out of descriptors */
            descriptor_store_keep(keeper->descriptors, message->disk, message->label, passing_take(&message->fds, 0));
        break;
    case MESSAGE_DROP_DESCRIPTOR:
        descriptor_store_drop(keeper->descriptors, message->disk, message->label);
        break;
    case MESSAGE_DISK_OPENED:
        disk_is_opened(keeper, message->disk);
        break;
    case MESSAGE_SET:
    case MESSAGE_RELOAD:
    case MESSAGE_TRY_RELOAD:
        keeper_change(keeper, message);
        break;
    case MESSAGE_UPGRADE:
        if (keeper->worker.pid) /* otherwise the client asks the next worker */
            upgrade_for_worker(keeper);
        break;
    case MESSAGE_DETACHED:
    case MESSAGE_STOP:
    case MESSAGE_CHANGED:
    case MESSAGE_RESTART:
        break; /* only the keeper sends these */
    }
}

static void disconnect(struct keeper *keeper)
{
    if (channel_is_connected(keeper->channel))
        loop_remove(keeper->loop, &keeper->messages);
    channel_disconnect(keeper->channel);
}

static void receive_messages(struct keeper *keeper)
{
    struct message message;
    int error;
    while ((error = channel_receive(keeper->channel, &message)) == 0) {
        handle_message(keeper, &message);
        passing_close(&message.fds);
    }
    if (error != -EAGAIN)
        disconnect(keeper);
}

static void message_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    receive_messages(CONTAINER_OF(watch, struct keeper, messages));
}

/* ---- The end of a worker ---- */

static void plan_next_worker(struct keeper *keeper, int status)
{
    const struct worker_record *worker = &keeper->worker;
    uint64_t pause_ns = 0;
    if (keeper->shared->end == END_RESTART) {
        keeper->backoff.count = 0;
        if (!keeper->has_inherited_worker)
            log_event(disk_table_server_name(keeper->table), "gets a new worker, on command");
    } else {
        uint64_t served_ns = worker->ready_ns ? clock_now_ns() - worker->ready_ns : 0;
        pause_ns = backoff_add_failure(&keeper->backoff, &worker->start, status, served_ns);
        if (!keeper->has_served) {
            keeper->outcome =
                (struct outcome){worker->start.error ? worker->start.error : -EIO, keeper->backoff.trouble};
            finish(keeper);
            return;
        }
        if (keeper->previous_program_fd >= 0 && !keeper->has_inherited_worker)
            keeper_roll_back(keeper, &keeper->backoff.trouble);
        if (log_limit_allows(&keeper->death_lines))
            log_warning(disk_table_server_name(keeper->table), "%s; the data is kept for a new worker (restart %u)",
                        keeper->backoff.trouble.text, keeper->restart_count + 1);
    }
    keeper->restart_count++;
    keeper->fallback_ns = MIN(keeper->fallback_ns, clock_now_ns() + FALLBACK_DELAY_NS);
    loop_set_timer(keeper->loop, &keeper->fallback_timer, keeper->fallback_ns);
    loop_set_timer(keeper->loop, &keeper->start_timer, clock_now_ns() + pause_ns);
}

static void worker_ended(struct keeper *keeper, int status)
{
    keeper->worker.pid = 0;
    settings_end_turn(disk_table_settings(keeper->table));
    receive_messages(keeper);
    disconnect(keeper);
    loop_set_timer(keeper->loop, &keeper->liveness_timer, NEVER_NS);
    keeper->worker.awaits_detach = keeper->worker.awaits_growth = false;
    if (keeper->is_finished || keeper->shared->end == END_STOP)
        finish(keeper);
    else
        plan_next_worker(keeper, status);
}

static void check_liveness(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, liveness_timer);
    if (keeper->worker.has_died) {
        /*
         * What is left of the worker is stuck in the kernel, and never runs its own code again. The fence keeps the
         * next worker away from the store until that I/O has ended.
         */
        worker_ended(keeper, STATUS_UNKNOWN);
        return;
    }
    keeper->worker.has_died = channel_worker_has_died(keeper->channel);
    loop_set_timer(keeper->loop, timer, clock_now_ns() + LIVENESS_PERIOD_NS);
}

/* ---- The start of a worker ---- */

static bool keeper_has_gone(const struct channel *channel)
{
    struct message message;
    int error;
    while ((error = channel_receive(channel, &message)) == 0)
        passing_close(&message.fds);
    return error != -EAGAIN;
}

static _Noreturn void become_worker(struct keeper *keeper)
{
    keeper_leave(keeper);
    const struct worker_options options = {
        .table = keeper->table,
        .frontends = keeper->frontends,
        .channel = keeper->channel,
        .descriptors = keeper->descriptors,
        .signal_fd = keeper->signals.fd,
        .keeper_pid = keeper->pid,
        .restart_count = keeper->restart_count,
        .upgrades = keeper->upgrades,
        .is_successor = keeper->has_served,
        .in_background = keeper->process->report_fd >= 0,
    };
    bool has_halted = worker_run(&options);
    if (keeper_has_gone(keeper->channel)) {
        frontends_release(keeper->frontends);
        disk_table_destroy(keeper->table, false);
    }
    if (!has_halted)
        _exit(EXIT_SUCCESS); /* an exit handler might wait for the stuck thread */
    exit(EXIT_SUCCESS);      /* NOLINT(concurrency-mt-unsafe): its other threads have ended */
}

static void watch_worker(struct keeper *keeper)
{
    keeper->messages.fd = channel_fd(keeper->channel);
    if (channel_is_connected(keeper->channel) && loop_add(keeper->loop, &keeper->messages, EPOLLIN) < 0)
        kill(keeper->worker.pid, SIGKILL);
    loop_set_timer(keeper->loop, &keeper->liveness_timer, clock_now_ns() + LIVENESS_PERIOD_NS);
}

static void start_worker(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, start_timer);
    if (keeper->is_finished)
        return;
    /* The worker may have stopped one of the last two disks just as the keeper forced the other to stop. */
    if (disk_table_count_serving(keeper->table) == 0) {
        finish(keeper);
        return;
    }
    fallback_control_close(&keeper->fallback); /* or the worker would inherit its connections, and keep them open */
    keeper_remove_stopped_disks(keeper);
    loop_set_timer(keeper->loop, &keeper->fallback_timer, keeper->fallback_ns);
    keeper->worker = (struct worker_record){0};
    keeper->has_inherited_worker = false;

    pid_t pid = channel_fork(keeper->channel);
    if (pid == 0)
        become_worker(keeper);
    if (pid < 0) {
        struct outcome *start = &keeper->worker.start;
        start->error = fail(&start->failure, EIO, "cannot start a worker: %s", strerror(-pid));
        plan_next_worker(keeper, STATUS_UNKNOWN);
        return;
    }
    keeper->worker.pid = pid;
    watch_worker(keeper);
}

/* ---- Commands while there is no worker ---- */

static void open_fallback(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, fallback_timer);
    /* A worker that is starting has copies of the waiting clients, so they may be refused only during a pause. */
    bool refuses = backoff_has_begun(&keeper->backoff) && !keeper->worker.pid;
    /* Whoever began a stop is about to be told that it failed, so no later worker may carry it on. */
    if (refuses)
        keeper->shared->stop_has_begun = false;
    fallback_control_close(&keeper->fallback);
    fallback_control_open(&keeper->fallback, refuses ? keeper->backoff.trouble.text : NULL);
}

static void cut_pause_short(struct fallback_control *fallback)
{
    struct keeper *keeper = CONTAINER_OF(fallback, struct keeper, fallback);
    if (keeper->worker.pid)
        return;
    keeper->fallback_ns = clock_now_ns() + FALLBACK_DELAY_NS;
    loop_set_timer(keeper->loop, &keeper->start_timer, clock_now_ns());
}

static int upgrade_without_worker(struct fallback_control *fallback, struct failure *failure)
{
    return keeper_upgrade(CONTAINER_OF(fallback, struct keeper, fallback), failure);
}

static void force_stop(struct fallback_control *fallback, struct disk_entry *entry)
{
    struct keeper *keeper = CONTAINER_OF(fallback, struct keeper, fallback);
    if (disk_entry_state(entry) != DISK_SERVING)
        return;
    log_warning(disk_entry_name(entry), "stopped by force, discarding whatever was not yet written");
    if (disk_table_count_serving(keeper->table) == 1) {
        give_up(keeper);
        return;
    }
    /* It may be this disk that keeps the worker from opening the others, so the next worker starts without it. */
    if (keeper->worker.pid)
        kill(keeper->worker.pid, SIGKILL);
    disk_entry_set_state(entry, DISK_CLOSING);
    keeper->backoff.count = 0;
    cut_pause_short(fallback);
}

/* ---- Signals, and the loop itself ---- */

static void reap(struct keeper *keeper)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (pid == keeper->worker.pid)
            worker_ended(keeper, status);
}

static void signal_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct keeper *keeper = CONTAINER_OF(watch, struct keeper, signals);
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo == SIGCHLD) {
        reap(keeper);
        return;
    }
    ask_for_stop(keeper);
    const char *name = disk_table_server_name(keeper->table);
    if (!keeper->worker.pid && backoff_has_begun(&keeper->backoff))
        log_warning(name, "stops once a worker can write its data; to discard that, run \"weir stop --force %s\"",
                    name);
}

/* The old program's worker is asked to go only from here, when the new keeper has shown that it runs. */
static void resume_after_upgrade(struct loop_timer *timer)
{
    struct keeper *keeper = CONTAINER_OF(timer, struct keeper, resume_timer);
    watch_worker(keeper);
    channel_send(keeper->channel, &(struct message){.type = MESSAGE_RESTART});
    reap(keeper); /* setting the action of SIGCHLD has discarded one that came before the exec */
}

static void init_keeper(struct keeper *keeper, struct keeper_process *process)
{
    *keeper = (struct keeper){
        .process = process,
        .pid = getpid(),
        .signals = {.ready = signal_arrived, .fd = process->signal_fd},
        .messages.ready = message_arrived,
        .start_timer.expired = start_worker,
        .liveness_timer.expired = check_liveness,
        .fallback_timer.expired = open_fallback,
        .resume_timer.expired = resume_after_upgrade,
        .fallback_ns = NEVER_NS,
        .previous_program_fd = -1,
    };
}

static int open_loop(struct keeper *keeper, struct failure *failure)
{
    int error = loop_create(&keeper->loop);
    if (!error)
        error = loop_add(keeper->loop, &keeper->signals, EPOLLIN);
    return error ? fail(failure, EIO, "cannot make an event loop: %s", strerror(-error)) : 0;
}

static int open_keeper(struct keeper *keeper, struct failure *failure)
{
    int error = descriptor_store_create(&keeper->descriptors, failure);
    if (!error)
        error = frontends_take(keeper->table, &keeper->frontends, failure);
    if (!error)
        error = channel_create(&keeper->channel, failure);
    return error ? error : open_loop(keeper, failure);
}

static void close_keeper(struct keeper *keeper)
{
    loop_destroy(keeper->loop);
    channel_destroy(keeper->channel);
    frontends_release(keeper->frontends);
    descriptor_store_destroy(keeper->descriptors);
}

static void keep(struct keeper *keeper)
{
    keeper->shared = channel_shared_state(keeper->channel);
    keeper->helper =
        (struct helper){.loop = keeper->loop, .frontends = keeper->frontends, .prepare = keeper_prepare_helper};
    keeper->fallback = (struct fallback_control){
        .loop = keeper->loop,
        .table = keeper->table,
        .shared = keeper->shared,
        .descriptors = keeper->descriptors,
        .restart_count = &keeper->restart_count,
        .upgrades = &keeper->upgrades,
        .upgrade = upgrade_without_worker,
        .force_stop = force_stop,
        .restart = cut_pause_short,
    };
    loop_set_timer(keeper->loop, keeper->worker.pid ? &keeper->resume_timer : &keeper->start_timer, clock_now_ns());
    loop_run(keeper->loop);

    fallback_control_close(&keeper->fallback);
    helper_abandon(&keeper->helper);
    if (keeper->has_announced)
        (void)sd_notify(false, "STOPPING=1");
    else if (!keeper->outcome.error)
        keeper->outcome.error = fail(&keeper->outcome.failure, ECANCELED, "\"%s\" was stopped before it was ready",
                                     disk_table_server_name(keeper->table));
}

int keeper_run(struct disk_table *table, struct keeper_process *process, struct failure *failure)
{
    ASSERT(disk_table_count_serving(table) > 0);
    struct keeper keeper;
    init_keeper(&keeper, process);
    keeper.table = table;
    keeper.outcome.error = open_keeper(&keeper, &keeper.outcome.failure);
    if (!keeper.outcome.error)
        keep(&keeper);
    close_keeper(&keeper);
    *failure = keeper.outcome.failure;
    return keeper.outcome.error;
}

int keeper_take_over(int socket_fd, bool is_rehearsal, struct keeper_process *process, struct disk_table **table,
                     struct failure *failure)
{
    struct keeper keeper;
    init_keeper(&keeper, process);
    int error = open_loop(&keeper, failure);
    if (!error)
        error = keeper_receive(&keeper, socket_fd, is_rehearsal, failure);
    if (!error && !is_rehearsal)
        error = frontends_take_leases(keeper.frontends, failure);
    if (error || is_rehearsal)
        return error;
    keeper.has_served = keeper.has_announced = true;
    keeper.has_inherited_worker = keeper.worker.pid != 0;
    keep(&keeper);
    close_keeper(&keeper);
    *table = keeper.table;
    return 0;
}
