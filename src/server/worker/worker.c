#include "server/worker/worker.h"

#include "base/base.h"
#include "server/daemon/daemon.h"
#include "server/worker/commands.h"
#include "server/worker/stop.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* How long the end waits for I/O that is stuck in the kernel. By then nothing depends on that I/O. */
enum { HALT_TIMEOUT_SECONDS = 10, FORCED_TIMEOUT_SECONDS = 1 };

/* How long a successor's start waits for its stores to open, so that it does not usually begin in `waiting`. */
#define STORES_TIMEOUT_NS (200 * MILLISECOND_NS)

static void log_health(const char *disk_name, const struct store *store, int error)
{
    struct store_trouble trouble = lazy_store_trouble(store);
    if (error && trouble.error)
        log_line("%s; the disk \"%s\" keeps its data in memory and tries again", trouble.failure.text, disk_name);
    else if (error && store_is_deleted(store))
        log_line("%s: %s; the disk \"%s\" refuses flushes until it is stopped by force", store->name,
                 store_error_text(STORE_DELETED), disk_name);
    else if (error && store_permanent_error(store))
        log_line("%s has failed for good: %s; the disk \"%s\" keeps its data in memory until it is stopped by force",
                 store->name, store_error_text(store_permanent_error(store)), disk_name);
    else if (error)
        log_line("%s is failing: %s; the disk \"%s\" keeps its data in memory and tries again", store->name,
                 store_error_text(error), disk_name);
    else
        log_line("%s works again", store->name);
}

static int open_engine(struct worker *worker, struct failure *failure)
{
    const struct disk_table *disk_table = worker->disk_table;
    int error = engine_create(&worker->engine, disk_table->disk_count, engine_count_cores(), failure);
    for (unsigned i = 0; i < disk_table->disk_count && !error; i++) {
        const struct disk_entry *held = &disk_table->disks[i];
        if (!worker_serves(worker, i))
            error = engine_skip_disk(&worker->engine, held->claim.name.text, &disk_table->settings->disks[i].share,
                                     failure);
        else
            error = engine_add_held_disk(&worker->engine, held, log_health, failure);
    }
    if (!error)
        engine_await_stores(&worker->engine, STORES_TIMEOUT_NS);
    return error;
}

static int serve_next_disk(struct worker *worker)
{
    unsigned index = worker->disk_count;
    struct served_disk *served = &worker->disks[index];
    served->worker = worker;
    served->disk_thread = &worker->engine.disk_threads[index];
    served->control.loop = worker->loop;
    served->control.deposits = worker->deposits;
    served->control.handle = commands_handle;
    syncer_init(&served->syncer, worker->loop, served->disk_thread);
    worker->disk_count++;
    return served->disk_thread->disk ? control_open(&served->control, worker->disk_table->disks[index].control.fd) : 0;
}

static void signal_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) == sizeof signal && signal.ssi_signo != SIGCHLD)
        stop_on_signal(CONTAINER_OF(watch, struct worker, signals));
}

static void news_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct worker *worker = CONTAINER_OF(watch, struct worker, news);
    enum news news = lifeline_hear(worker->lifeline);
    if (news == NEWS_STOP) {
        stop_on_signal(worker);
    } else if (news == NEWS_DETACHED) {
        stop_after_detach(worker, &worker->lifeline->ledger->detached);
    } else if (news == NEWS_GONE) {
        loop_remove(worker->loop, watch);
        lifeline_cut(worker->lifeline);
        stop_without_keeper(worker);
    }
}

static int open_control(struct worker *worker, struct failure *failure)
{
    worker->disks = calloc(worker->disk_table->disk_count, sizeof *worker->disks);
    int error = worker->disks ? loop_create(&worker->loop) : -ENOMEM;
    if (!error)
        error = loop_add(worker->loop, &worker->signals, EPOLLIN);
    if (!error)
        error = loop_add(worker->loop, &worker->news, EPOLLIN);
    while (!error && worker->disk_count < worker->disk_table->disk_count)
        error = serve_next_disk(worker);
    return error ? fail(failure, -error, "cannot open the control socket: %s", strerror(-error)) : 0;
}

static bool close_worker(struct worker *worker)
{
    for (unsigned disk = 0; disk < worker->disk_count; disk++)
        control_close(&worker->disks[disk].control);
    frontends_halt(worker->ways);
    if (!engine_halt(&worker->engine, worker->state == WORKER_FORCED ? FORCED_TIMEOUT_SECONDS : HALT_TIMEOUT_SECONDS)) {
        log_line("a store is stuck in the kernel; it stays locked until its I/O ends");
        return false;
    }
    frontends_close(worker->ways);
    engine_destroy(&worker->engine);
    loop_destroy(worker->loop);
    free(worker->disks);
    return true;
}

static void serve(struct worker *worker)
{
    lifeline_tell(worker->lifeline, NEWS_READY);
    if (worker->lifeline->ledger->stop_is_pending)
        stop_on_signal(worker);
    else if (worker->lifeline->ledger->stopping)
        stop_when_durable(worker);
    for (unsigned i = 0; i < worker->disk_count; i++)
        if (worker->disks[i].disk_thread->disk)
            control_inherit(&worker->disks[i].control, worker->deposits);
    deposits_close_unclaimed(worker->deposits);
    loop_run(worker->loop);
    helper_abandon(&worker->helper);
}

bool worker_run(const struct worker_config *config)
{
    struct worker worker = {
        .disk_table = config->disk_table,
        .ways = config->ways,
        .deposits = config->deposits,
        .lifeline = config->lifeline,
        .signals = {.ready = signal_arrived, .fd = config->signal_fd},
        .news = {.ready = news_arrived, .fd = config->lifeline->fd},
        .pending.try_again = stop_when_durable,
    };
    struct ledger *ledger = config->lifeline->ledger;
    struct failure *failure = &ledger->opened.failure;
    int error = open_engine(&worker, failure);
    if (!error)
        error = open_control(&worker, failure);
    if (!error)
        error = frontends_open(worker.ways, &worker.engine, config->successor, failure);
    for (unsigned i = 0; i < worker.disk_count && !error; i++)
        if (worker_serves(&worker, i))
            error = frontends_add_disk(worker.ways, &worker.disk_table->disks[i], &worker.engine.disk_threads[i], failure);
    if (!error)
        error = engine_run(&worker.engine, failure);
    if (config->in_background)
        background_leave_folder(config->disk_table);
    ledger->opened.error = error;
    if (error)
        ledger->end = END_UNOPENED;
    else
        serve(&worker);
    return close_worker(&worker);
}
