/*
 * The frontend for vhost-user-blk. The keeper holds the listening sockets. A connection ends with its worker, and the
 * client brings all that the next worker needs when it reconnects, so a planned restart has nothing to wait for.
 */
#include "export/vhost/vhost.h"
#include "server/control/control.h"
#include "server/frontend/ops.h"

#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { GUEST_SECTOR_BYTES = 512 };

struct vhost_disk {
    struct vhost_server *server;
    _Atomic(struct vhost_disk *) next;
};

/*
 * What the SIGBUS handler needs, which has no other means to find it. The handler may run on any thread that touches a
 * guest's memory. It is installed for as long as the list is not empty.
 */
static struct {
    _Atomic(struct vhost_disk *) first;
    atomic_uint reader_count; /* handlers that are walking the list */
    struct sigaction earlier_action;
} guarded;

static void bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    bool is_fault = info->si_code > 0, is_absorbed = false;
    guarded.reader_count++;
    for (struct vhost_disk *disk = guarded.first; is_fault && disk && !is_absorbed; disk = disk->next)
        is_absorbed = vhost_server_absorb_fault(disk->server, info->si_addr);
    guarded.reader_count--;
    if (is_absorbed)
        return;
    /* No guest caused it, so the earlier action applies. A fault comes again by itself once this returns. */
    sigaction(number, &guarded.earlier_action, NULL);
    if (!is_fault)
        raise(number);
}

static void guard(struct vhost_disk *disk)
{
    disk->next = guarded.first;
    guarded.first = disk;
    if (!disk->next)
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = bus_error, .sa_flags = SA_SIGINFO},
                  &guarded.earlier_action);
}

/* Once this returns, no handler can be looking at the disk. A handler never blocks, so the wait is short. */
static void unguard(struct vhost_disk *disk)
{
    _Atomic(struct vhost_disk *) *link = &guarded.first;
    while (*link != disk)
        link = &(*link)->next;
    *link = disk->next;
    if (!guarded.first)
        sigaction(SIGBUS, &guarded.earlier_action, NULL);
    while (guarded.reader_count > 0)
        sched_yield();
}

static int take_vhost_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    const char *path = disk_entry_settings(disk->entry)->vhost_user_path;
    if (!path)
        return 0;
    struct listener *listener = disk->held = malloc(sizeof *listener);
    if (!listener)
        return fail_out_of_memory(failure);
    *listener = (struct listener){.fd = -1};
    return listener_open_unix(listener, disk_table_folder(frontend->table), path, failure);
}

static void hand_over_vhost_disk(struct handover *handover, struct frontend_disk *disk)
{
    disk->held = handover_object(handover, disk->held, sizeof(struct listener));
    if (disk->held)
        listener_hand_over(handover, "listener", disk->held);
}

static void release_vhost_disk(struct frontend_disk *disk)
{
    listener_close(disk->held);
    free(disk->held);
}

static void complain(const char *name, const char *problem)
{
    log_warning(name, "%s", problem);
}

static int create_server(const struct frontend *frontend, const struct frontend_disk *disk,
                         struct vhost_server **server, struct failure *failure)
{
    /* Each disk starts at another loop, or guests with one queue would all share the first. */
    unsigned loop_count = engine_loop_count(frontend->engine);
    struct loop *loops[MACHINE_MAX_CORES];
    for (unsigned i = 0; i < loop_count; i++)
        loops[i] = engine_loops(frontend->engine)[(disk_entry_id(disk->entry) - 1 + i) % loop_count];

    const struct vhost_server_config config = {
        .name = disk_entry_name(disk->entry),
        .disk = disk_thread_disk(disk->thread),
        .loops = loops,
        .loop_count = loop_count,
        .complain = complain,
        .sector_bytes = resources_sector_bytes(disk_entry_resources(disk->entry)),
    };
    uint64_t tail_bytes = disk_size(config.disk) % GUEST_SECTOR_BYTES;
    if (tail_bytes && !frontend->is_successor)
        log_warning(config.name,
                    "a guest sees whole sectors, so not the last %" PRIu64
                    " bytes; a size that is a multiple of %d hides none",
                    tail_bytes, GUEST_SECTOR_BYTES);
    return vhost_server_create(&config, server, failure);
}

static int add_vhost_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    const struct listener *listener = disk->held;
    if (!listener)
        return 0;
    struct vhost_disk *served = calloc(1, sizeof *served);
    if (!served)
        return fail_out_of_memory(failure);
    int error = create_server(frontend, disk, &served->server, failure);
    if (error) {
        free(served);
        return error;
    }
    disk->serving = served;
    guard(served);
    return vhost_server_listen(served->server, listener->fd, failure);
}

static void describe_vhost(const struct frontend *frontend, const struct frontend_disk *disk, json_t *status)
{
    (void)frontend;
    const struct listener *listener = disk->held;
    const struct vhost_disk *served = disk->serving;
    if (!served || listener->fd < 0)
        return;
    json_object_set_new(status, "vhost_user",
                        json_pack("{s:o, s:b, s:b}", "socket", json_text(listener->path), "connected",
                                  vhost_server_is_connected(served->server), "write_through",
                                  vhost_server_is_write_through(served->server)));
}

static void announce_vhost_size(struct frontend_disk *disk)
{
    const struct vhost_disk *served = disk->serving;
    vhost_server_announce_size(served->server);
}

static void withdraw_vhost_disk(struct frontend_disk *disk)
{
    const struct vhost_disk *served = disk->serving;
    listener_close(disk->held);
    vhost_server_withdraw(served->server);
}

static bool vhost_disk_is_idle(const struct frontend_disk *disk)
{
    const struct vhost_disk *served = disk->serving;
    return vhost_server_is_idle(served->server);
}

static void close_vhost_disk(struct frontend *frontend, struct frontend_disk *disk)
{
    (void)frontend;
    struct vhost_disk *served = disk->serving;
    unguard(served);
    vhost_server_destroy(served->server);
    free(served);
}

const struct frontend_ops frontend_vhost = {
    .name = "vhost-user",
    .take_disk = take_vhost_disk,
    .hand_over_disk = hand_over_vhost_disk,
    .release_disk = release_vhost_disk,
    .add_disk = add_vhost_disk,
    .describe = describe_vhost,
    .announce_size = announce_vhost_size,
    .withdraw_disk = withdraw_vhost_disk,
    .disk_is_idle = vhost_disk_is_idle,
    .close_disk = close_vhost_disk,
};
