/* The keeper's changes to its table: removing a disk that has stopped, and its part in `weir set` and `weir reload`. */
#include "server/keeper/state.h"

#include "core/arena/arena.h"

#include <errno.h>
#include <unistd.h>

/* ---- Removing one disk of several ---- */

/* Frees all that the keeper holds for a disk which no worker uses any more. */
static void remove_disk(struct keeper *keeper, struct disk_entry *entry)
{
    ASSERT(disk_entry_state(entry) != DISK_SERVING);
    fallback_control_close(&keeper->fallback);
    descriptor_store_drop_disk(keeper->descriptors, disk_entry_id(entry));
    frontends_release_disk(keeper->frontends, disk_entry_id(entry));
    /* In any other state, a store may still be reading the frames, and would write zeroes if they were discarded. */
    if (disk_entry_state(entry) == DISK_CLOSED)
        arena_discard(resources_arena_fd(disk_entry_resources(entry)));
    disk_table_remove(keeper->table, entry);
}

void keeper_remove_closed_disk(struct keeper *keeper, disk_id id)
{
    struct disk_entry *entry = disk_table_find(keeper->table, id);
    /* The last entry stays in the table until the server ends. */
    if (entry && disk_entry_state(entry) != DISK_SERVING && disk_table_count(keeper->table) > 1)
        remove_disk(keeper, entry);
}

void keeper_remove_stopped_disks(struct keeper *keeper)
{
    ASSERT(!keeper->worker.pid);
    for (struct disk_entry *entry = disk_table_first(keeper->table), *next; entry; entry = next) {
        next = disk_table_next(entry);
        if (disk_entry_state(entry) != DISK_SERVING)
            remove_disk(keeper, entry);
    }
}

/* ---- Adding the new disks, all or none, and committing ---- */

static void remove_new_disks(struct keeper *keeper, disk_id last_old_id)
{
    for (struct disk_entry *entry = disk_table_first(keeper->table), *next; entry; entry = next) {
        next = disk_table_next(entry);
        if (disk_entry_id(entry) <= last_old_id)
            continue;
        frontends_release_disk(keeper->frontends, disk_entry_id(entry));
        disk_table_undo_add(keeper->table, entry);
    }
}

static int add_new_disks(struct keeper *keeper, struct settings *wanted, const disk_id *ids, struct failure *failure)
{
    for (unsigned i = 0; i < wanted->disk_count; i++) {
        if (ids[i])
            continue;
        int error = disk_table_add(keeper->table, &wanted->disks[i], wanted->disk_count, failure);
        if (error)
            return error;
        const struct disk_entry *entry = disk_table_find(keeper->table, disk_table_last_id(keeper->table));
        error = frontends_take_disk(keeper->frontends, entry, failure);
        if (error)
            return config_blame_disk(disk_table_settings(keeper->table), disk_entry_settings(entry), error, failure);
        disk_entry_log_findings(entry);
    }
    return 0;
}

/* Returns a socket with the new disks in it, for the worker. */
static int pack_new_disks(struct keeper *keeper, disk_id last_old_id, struct failure *failure)
{
    struct handover *handover = handover_create();
    if (!handover)
        return fail_out_of_memory(failure);
    frontends_hand_over_disks(handover, keeper->frontends, keeper->table, last_old_id);
    int fd = handover_send(handover, failure);
    handover_free(handover);
    return fd;
}

static int receive_change(int socket_fd, struct settings *wanted, disk_id *ids, struct failure *failure)
{
    struct handover *handover;
    int error = handover_receive(socket_fd, &handover, failure);
    if (error)
        return error;
    disk_table_hand_over_change(handover, wanted, ids);
    error = handover_finish(handover, failure);
    handover_free(handover);
    return error;
}

/* Returns what pack_new_disks does. */
static int make_change(struct keeper *keeper, struct settings *wanted, const disk_id *ids, enum message_type type,
                       struct failure *failure)
{
    disk_id last_old_id = disk_table_last_id(keeper->table);
    int error = add_new_disks(keeper, wanted, ids, failure);
    int fd = error ? error : pack_new_disks(keeper, last_old_id, failure);
    if (fd < 0) {
        remove_new_disks(keeper, last_old_id);
        return fd;
    }
    disk_table_log_change(keeper->table, wanted, ids, type == MESSAGE_SET ? "on command" : "by a reload");
    if (frontends_need_helper(keeper->frontends))
        keeper->device_must_grow |=
            wanted->disks[0].size_bytes > disk_entry_size_bytes(disk_table_first(keeper->table));
    disk_table_commit(keeper->table, wanted, ids);
    return fd;
}

static int try_new_disks(struct keeper *keeper, struct settings *wanted, const disk_id *ids, struct failure *failure)
{
    disk_id last_old_id = disk_table_last_id(keeper->table);
    int error = add_new_disks(keeper, wanted, ids, failure);
    remove_new_disks(keeper, last_old_id);
    return error;
}

void keeper_change(struct keeper *keeper, struct message *request)
{
    int socket_fd = request->fds.count > 0 ? passing_take(&request->fds, 0) : -1;
    struct settings wanted = {0};
    disk_id ids[SETTINGS_MAX_DISKS] = {0};
    struct message answer = {.type = MESSAGE_CHANGED};
    int error = receive_change(socket_fd, &wanted, ids, &answer.outcome.failure);
    if (!error && request->type == MESSAGE_TRY_RELOAD) {
        error = try_new_disks(keeper, &wanted, ids, &answer.outcome.failure);
    } else if (!error) {
        int fd = make_change(keeper, &wanted, ids, request->type, &answer.outcome.failure);
        answer.fds = (struct passed_fds){.all = {fd}, .count = fd >= 0};
        error = MIN(fd, 0);
    }
    answer.outcome.error = error;
    settings_free(&wanted);
    channel_send(keeper->channel, &answer);
    passing_close(&answer.fds);
}
