/* libweir's clients as a way in. The keeper holds each disk's socket and its lease; clients reconnect by themselves. */
#include "export/direct/direct.h"
#include "core/arena/arena.h"
#include "server/frontend/ops.h"

#include <stdlib.h>

struct direct_disk {
    struct listener listener;
    struct arena lease;
    struct direct_server *server; /* only in a worker's copy */
};

static int take_direct(struct way_in *way, struct failure *failure)
{
    const struct disk_table *disk_table = way->disk_table;
    struct direct_disk *disks = way->held = calloc(disk_table->disk_count, sizeof *disks);
    if (!disks)
        return fail_out_of_memory(failure);
    for (unsigned i = 0; i < disk_table->disk_count; i++)
        disks[i].listener.fd = -1;

    int error = 0;
    for (unsigned i = 0; i < disk_table->disk_count && !error; i++) {
        struct run_path path =
            run_folder_path(&disk_table->folder, disk_table->disks[i].claim.name.text, DIRECT_SUFFIX);
        error = lease_take(&disks[i].lease, disk_table->disks[i].resources.arena_fd, failure);
        if (!error)
            error = listener_open_unix(&disks[i].listener, &disk_table->folder, path.text, failure);
    }
    return error;
}

static int open_direct(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    struct direct_disk *disks = way->held;
    int error = 0;
    for (unsigned i = 0; i < way->disk_table->disk_count && !error; i++) {
        const struct disk_thread *disk_thread = &worker->engine->disk_threads[i];
        if (!disk_thread->disk)
            continue;
        const struct direct_server_config config = {
            .disk = disk_thread->disk,
            .arena_fd = way->disk_table->disks[i].resources.arena_fd,
            .listening_fd = disks[i].listener.fd,
            .evicts = disk_thread->store_count > 0,
            .loops = worker->engine->loops,
            .loop_count = worker->engine->loop_count,
        };
        error = direct_server_create(&config, &disks[i].server, failure);
    }
    return error;
}

static void describe_direct(const struct way_in *way, unsigned disk_index, json_t *status)
{
    const struct direct_disk *disks = way->held;
    json_object_set_new(status, "library_connections",
                        json_integer(direct_server_connection_count(disks[disk_index].server)));
}

static void close_direct(struct way_in *way)
{
    struct direct_disk *disks = way->held;
    for (unsigned i = 0; i < way->disk_table->disk_count; i++) {
        if (disks[i].server)
            direct_server_destroy(disks[i].server);
        disks[i].server = NULL;
    }
}

static void release_direct_disk(struct way_in *way, unsigned disk_index)
{
    struct direct_disk *disks = way->held;
    lease_release(&disks[disk_index].lease);
    listener_close(&disks[disk_index].listener);
}

static void release_direct(struct way_in *way)
{
    for (unsigned i = 0; way->held && i < way->disk_table->disk_count; i++)
        release_direct_disk(way, i);
    free(way->held);
}

const struct way_in_ops way_direct = {
    .take = take_direct,
    .open = open_direct,
    .describe = describe_direct,
    .release_disk = release_direct_disk,
    .close = close_direct,
    .release = release_direct,
};
