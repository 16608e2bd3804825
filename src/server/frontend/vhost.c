/*
 * vhost-user-blk as a way in. The keeper holds the listening sockets. A connection ends with its worker, and the front
 * end brings all that the next one needs when it reconnects, so a planned restart has nothing to wait for.
 */
#include "export/vhost/vhost.h"
#include "base/base.h"
#include "server/control/control.h"
#include "server/frontend/ops.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { GUEST_SECTOR_BYTES = 512 };

struct vhost_serving {
    struct sigaction earlier_action;
    unsigned disk_count;
    struct vhost_server *servers[]; /* one for each disk, or NULL */
};

/* A signal handler has no other way to find it. */
static _Atomic(struct vhost_serving *) guarded;

static void bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    struct vhost_serving *serving = guarded;
    bool is_fault = info->si_code > 0;
    for (unsigned i = 0; is_fault && i < serving->disk_count; i++)
        if (serving->servers[i] && vhost_server_absorb_fault(serving->servers[i], info->si_addr))
            return;
    /* It is not a guest's doing. A fault comes again by itself once this returns. */
    sigaction(number, &serving->earlier_action, NULL);
    if (!is_fault)
        raise(number);
}

static bool is_vhost_wanted(const struct settings *settings)
{
    for (unsigned i = 0; i < settings->disk_count; i++)
        if (settings->disks[i].vhost_user_path)
            return true;
    return false;
}

static int take_vhost(struct way_in *way, struct failure *failure)
{
    const struct settings *settings = way->disk_table->settings;
    struct listener *listeners = way->held = calloc(settings->disk_count, sizeof *listeners);
    if (!listeners)
        return fail_out_of_memory(failure);
    int error = 0;
    for (unsigned i = 0; i < settings->disk_count; i++) {
        const char *path = settings->disks[i].vhost_user_path;
        listeners[i].fd = -1;
        if (path && !error)
            error = listener_open_unix(&listeners[i], &way->disk_table->folder, path, failure);
    }
    return error;
}

static void complain(const char *name, const char *problem)
{
    log_line("%s: %s", name, problem);
}

static int open_server(const struct way_in_worker *worker, unsigned disk_index, int listening_fd,
                       struct vhost_server **server, struct failure *failure)
{
    const struct engine *engine = worker->engine;
    const struct disk_thread *disk_thread = &engine->disk_threads[disk_index];
    /* Each disk starts at another loop, or guests with one queue would all share the first. */
    struct loop *loops[ENGINE_MAX_LOOPS];
    for (unsigned i = 0; i < engine->loop_count; i++)
        loops[i] = engine->loops[(disk_index + i) % engine->loop_count];

    uint64_t tail_bytes = disk_size(disk_thread->disk) % GUEST_SECTOR_BYTES;
    if (tail_bytes && !worker->successor)
        log_line("%s: a guest sees whole sectors, so not the last %" PRIu64 " bytes; a size that is a multiple of %d "
                 "hides none",
                 disk_thread->name, tail_bytes, GUEST_SECTOR_BYTES);
    const struct vhost_server_config config = {
        .name = disk_thread->name,
        .disk = disk_thread->disk,
        .loops = loops,
        .loop_count = engine->loop_count,
        .complain = complain,
        .sector_bytes = disk_thread->resources->sector_bytes,
    };
    int error = vhost_server_create(&config, server, failure);
    return error ? error : vhost_server_listen(*server, listening_fd, failure);
}

static int open_vhost(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    const struct listener *listeners = way->held;
    unsigned count = worker->engine->disk_thread_count;
    struct vhost_serving *serving = way->serving = calloc(1, sizeof *serving + count * sizeof(struct vhost_server *));
    if (!serving)
        return fail_out_of_memory(failure);
    serving->disk_count = count;
    guarded = serving;
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = bus_error, .sa_flags = SA_SIGINFO}, &serving->earlier_action);

    int error = 0;
    for (unsigned i = 0; i < count && !error; i++)
        if (listeners[i].fd >= 0)
            error = open_server(worker, i, listeners[i].fd, &serving->servers[i], failure);
    return error;
}

static void describe_vhost(const struct way_in *way, unsigned disk_index, json_t *status)
{
    const struct listener *listeners = way->held;
    const struct vhost_serving *serving = way->serving;
    const struct vhost_server *server = serving->servers[disk_index];
    if (!server)
        return;
    json_object_set_new(status, "vhost_user",
                        json_pack("{s:o, s:b, s:b}", "socket", json_text(listeners[disk_index].path), "connected",
                                  vhost_server_is_connected(server), "write_through",
                                  vhost_server_is_write_through(server)));
}

static void drop_vhost_disk(struct way_in *way, unsigned disk_index)
{
    struct vhost_serving *serving = way->serving;
    if (serving->servers[disk_index])
        vhost_server_withdraw(serving->servers[disk_index]);
}

static void close_vhost(struct way_in *way)
{
    struct vhost_serving *serving = way->serving;
    if (!serving)
        return;
    sigaction(SIGBUS, &serving->earlier_action, NULL);
    for (unsigned i = 0; i < serving->disk_count; i++)
        vhost_server_destroy(serving->servers[i]);
    free(serving);
}

static void release_vhost_disk(struct way_in *way, unsigned disk_index)
{
    struct listener *listeners = way->held;
    listener_close(&listeners[disk_index]);
}

static void release_vhost(struct way_in *way)
{
    struct listener *listeners = way->held;
    for (unsigned i = 0; listeners && i < way->disk_table->settings->disk_count; i++)
        listener_close(&listeners[i]);
    free(listeners);
}

const struct way_in_ops way_vhost = {
    .wanted = is_vhost_wanted,
    .take = take_vhost,
    .open = open_vhost,
    .describe = describe_vhost,
    .drop_disk = drop_vhost_disk,
    .release_disk = release_vhost_disk,
    .close = close_vhost,
    .release = release_vhost,
};
