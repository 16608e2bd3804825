/* The frontend for libweir. The keeper holds each disk's socket and its lease; clients reconnect by themselves. */
#include "export/direct/direct.h"
#include "core/arena/arena.h"
#include "server/frontend/ops.h"

#include <stdlib.h>

struct direct_held {
    struct listener listener;
    struct arena lease;
};

static int take_direct_lease(struct frontend_disk *disk, struct failure *failure)
{
    struct direct_held *held = disk->held;
    lease_release(&held->lease); /* a worker has a copy of the keeper's mapping */
    return lease_take(&held->lease, resources_arena_fd(disk_entry_resources(disk->entry)), failure);
}

static int take_direct_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    struct direct_held *held = disk->held = calloc(1, sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    held->listener.fd = -1;
    const struct run_folder *folder = disk_table_folder(frontend->table);
    struct run_path path = run_folder_path(folder, disk_entry_name(disk->entry), DIRECT_SUFFIX);
    int error = take_direct_lease(disk, failure);
    return error ? error : listener_open_unix(&held->listener, folder, path.text, failure);
}

static void hand_over_direct_disk(struct handover *handover, struct frontend_disk *disk)
{
    struct direct_held *held = disk->held = handover_object(handover, disk->held, sizeof *held);
    if (held)
        listener_hand_over(handover, "listener", &held->listener);
}

static void release_direct_disk(struct frontend_disk *disk)
{
    struct direct_held *held = disk->held;
    lease_release(&held->lease);
    listener_close(&held->listener);
    free(held);
}

static int add_direct_disk(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure)
{
    const struct direct_held *held = disk->held;
    const struct direct_server_config config = {
        .disk = disk_thread_disk(disk->thread),
        .arena_fd = resources_arena_fd(disk_entry_resources(disk->entry)),
        .listening_fd = held->listener.fd,
        .evicts = disk_thread_store_count(disk->thread) > 0,
        .loops = engine_loops(frontend->engine),
        .loop_count = engine_loop_count(frontend->engine),
    };
    struct direct_server *server = NULL;
    int error = direct_server_create(&config, &server, failure);
    disk->serving = server;
    return error;
}

static void describe_direct(const struct frontend *frontend, const struct frontend_disk *disk, json_t *status)
{
    (void)frontend;
    json_object_set_new(status, "library_connections", json_integer(direct_server_connection_count(disk->serving)));
}

/* The socket's file goes first. A client that is hung up on reconnects, and takes its absence to mean a stop. */
static void withdraw_direct_disk(struct frontend_disk *disk)
{
    struct direct_held *held = disk->held;
    listener_close(&held->listener);
    direct_server_withdraw(disk->serving);
}

static bool direct_disk_is_idle(const struct frontend_disk *disk)
{
    return direct_server_is_idle(disk->serving);
}

static void close_direct_disk(struct frontend *frontend, struct frontend_disk *disk)
{
    (void)frontend;
    direct_server_destroy(disk->serving);
}

const struct frontend_ops frontend_direct = {
    .name = "library",
    .take_disk = take_direct_disk,
    .hand_over_disk = hand_over_direct_disk,
    .take_lease = take_direct_lease,
    .release_disk = release_direct_disk,
    .add_disk = add_direct_disk,
    .describe = describe_direct,
    .withdraw_disk = withdraw_direct_disk,
    .disk_is_idle = direct_disk_is_idle,
    .close_disk = close_direct_disk,
};
