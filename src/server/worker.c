#include "server/worker.h"

#include "base/log.h"
#include "export/nbd/server.h"
#include "server/commands.h"
#include "server/stop.h"
#include "server/uri.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* How long the end waits for I/O that is stuck in the kernel. By then nothing depends on that I/O. */
enum { HALT_PATIENCE_SECONDS = 10, FORCED_PATIENCE_SECONDS = 1 };

static void log_health(const char *disk_name, const struct store *store, int error)
{
    if (error)
        log_line("%s is failing: %s; the disk \"%s\" keeps its data in memory and tries again", store->name,
                 strerror(-error), disk_name);
    else
        log_line("%s works again", store->name);
}

static int open_engine(struct worker *worker, struct failure *failure)
{
    const struct holdings *holdings = worker->holdings;
    int error = engine_create(&worker->engine, holdings->settings, failure);
    for (unsigned i = 0; i < holdings->disk_count && !error; i++) {
        const struct disk_holdings *held = &holdings->disks[i];
        error = engine_add_disk(&worker->engine, held->claim.name.text, &held->backing, log_health, failure);
    }
    return error;
}

static int open_nbd(struct worker *worker, struct failure *failure)
{
    const struct engine *engine = &worker->engine;
    struct nbd_export *exports = calloc(engine->home_count, sizeof *exports);
    if (!exports)
        return fail_out_of_memory(failure);
    for (unsigned i = 0; i < engine->home_count; i++)
        exports[i] = (struct nbd_export){.name = engine->homes[i].name, .disk = engine->homes[i].disk};
    const struct nbd_server_config config = {
        .exports = exports,
        .export_count = engine->home_count,
        .loops = engine->loops,
        .loop_count = engine->loop_count,
    };
    int error = nbd_server_create(&config, &worker->nbd, failure);
    free(exports);

    for (unsigned i = 0; i < NBD_LISTENER_COUNT && !error; i++)
        if (worker->holdings->nbd[i].fd >= 0)
            error = nbd_server_listen(worker->nbd, worker->holdings->nbd[i].fd, failure);
    return error;
}

static int serve_next_disk(struct worker *worker)
{
    unsigned index = worker->disk_count;
    struct served_disk *served = &worker->disks[index];
    served->worker = worker;
    served->home = &worker->engine.homes[index];
    served->control.loop = worker->loop;
    served->control.handle = commands_handle;
    syncer_init(&served->syncer, worker->loop, served->home->disk);
    int error = control_open(&served->control, worker->holdings->disks[index].control.fd);
    if (error)
        return error;
    worker->disk_count++;

    for (unsigned i = 0; i < NBD_LISTENER_COUNT; i++) {
        const struct listener *listener = &worker->holdings->nbd[i];
        if (listener->fd < 0)
            continue;
        served->uris[i] = uri_of_export(listener, served->home->name);
        if (!served->uris[i])
            return -ENOMEM;
    }
    return 0;
}

static void signal_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) == sizeof signal)
        stop_on_signal(CONTAINER_OF(watch, struct worker, signals));
}

static int open_control(struct worker *worker, struct failure *failure)
{
    worker->disks = calloc(worker->holdings->disk_count, sizeof *worker->disks);
    int error = worker->disks ? loop_create(&worker->loop) : -ENOMEM;
    if (!error)
        error = loop_add(worker->loop, &worker->signals, EPOLLIN);
    while (!error && worker->disk_count < worker->holdings->disk_count)
        error = serve_next_disk(worker);
    return error ? fail(failure, -error, "cannot open the control socket: %s", strerror(-error)) : 0;
}

static void announce(const struct worker *worker)
{
    for (unsigned disk = 0; disk < worker->disk_count; disk++)
        for (unsigned i = 0; i < NBD_LISTENER_COUNT; i++)
            if (worker->disks[disk].uris[i])
                (void)dprintf(STDOUT_FILENO, "%s\n", worker->disks[disk].uris[i]);
}

static void close_worker(struct worker *worker)
{
    for (unsigned disk = 0; disk < worker->disk_count; disk++) {
        control_close(&worker->disks[disk].control);
        for (unsigned i = 0; i < NBD_LISTENER_COUNT; i++)
            free(worker->disks[disk].uris[i]);
    }
    if (!engine_halt(&worker->engine,
                     worker->state == WORKER_FORCED ? FORCED_PATIENCE_SECONDS : HALT_PATIENCE_SECONDS)) {
        log_line("a store is stuck in the kernel; it stays locked until its I/O ends");
        return;
    }
    if (worker->nbd)
        nbd_server_destroy(worker->nbd);
    engine_destroy(&worker->engine);
    if (worker->loop)
        loop_destroy(worker->loop);
    free(worker->disks);
}

int worker_run(const struct holdings *holdings, int signal_fd, struct failure *failure)
{
    struct worker worker = {.holdings = holdings, .signals = {.ready = signal_arrived, .fd = signal_fd}};
    int error = open_engine(&worker, failure);
    if (!error)
        error = open_nbd(&worker, failure);
    if (!error)
        error = open_control(&worker, failure);
    if (!error)
        error = engine_run(&worker.engine, failure);
    if (!error) {
        announce(&worker);
        loop_run(worker.loop);
    }
    close_worker(&worker);
    return error;
}
