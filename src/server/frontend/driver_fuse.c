/* The block driver that serves the disk as a FUSE file, with a direct-I/O loop device on top of it. */
#include "blockdev/blockdev.h"
#include "export/fuse/fuse.h"
#include "server/frontend/ops.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static int take_fuse(struct frontend *frontend, struct failure *failure)
{
    int error = loopdev_check(failure);
    if (error)
        return error;
    struct fuse_channel *channel = NULL;
    error = fuse_channel_open(&channel, failure);
    frontend->held = channel;
    if (!error)
        frontend->attachment->fuse_connection = fuse_channel_connection(channel);
    return error;
}

static void hand_over_fuse(struct handover *handover, struct frontend *frontend)
{
    struct fuse_channel *channel = frontend->held;
    fuse_channel_hand_over(handover, &channel);
    frontend->held = channel;
}

static int open_fuse(struct frontend *frontend, struct disk_thread *thread, struct failure *failure)
{
    const struct disk_settings *disk = disk_thread_settings(thread);
    const struct fuse_server_config config = {
        .channel = frontend->held,
        .disk = disk_thread_disk(thread),
        .loops = engine_loops(frontend->engine),
        .loop_count = engine_loop_count(frontend->engine),
        .wired = disk->wired && !settings_is_plain(disk),
        .flushes_are_free = settings_policy(disk).flushes_are_free,
    };
    struct fuse_server *server = NULL;
    int error = fuse_server_create(&config, &server, failure);
    frontend->serving = server;
    return error;
}

static int attach_fuse(struct frontend *frontend, const struct disk_entry *entry, struct failure *failure)
{
    struct attachment *attachment = frontend->attachment;
    const struct disk_settings *disk = disk_entry_settings(entry);
    const struct loopdev_config config = {
        .file_fd = fuse_channel_open_file(frontend->held, attachment->tag, disk->read_only),
        .sector_bytes = resources_sector_bytes(disk_entry_resources(entry)),
        .read_only = disk->read_only,
        .partitioned = device_shows_partitions(disk_table_settings(frontend->table)->device),
        .direct = true,
        .needs_flushes = !settings_policy(disk).flushes_are_free && !disk->read_only,
        .never_waits = settings_is_plain(disk),
        .limits = {.request_bytes = settings_is_plain(disk) ? 0 : FUSE_PARKABLE_REQUEST_BYTES,
                   .dirty_bytes = disk_table_settings(frontend->table)->device->dirty_limit_bytes},
    };
    if (config.file_fd < 0)
        return fail(failure, EIO, "cannot open the disk through FUSE: %s", strerror(-config.file_fd));
    int error = loopdev_attach(attachment, &config, failure);
    close(config.file_fd);
    return error;
}

static int grow_fuse(struct frontend *frontend, uint64_t size_bytes)
{
    int fd = fuse_channel_open_file(frontend->held, frontend->attachment->tag, false);
    if (fd < 0)
        return fd;
    int error = loopdev_grow(frontend->attachment, fd, size_bytes);
    close(fd);
    return error;
}

static void describe_fuse(const struct frontend *frontend, json_t *status)
{
    const struct fuse_channel *channel = frontend->held;
    json_object_set_new(status, "resends", json_boolean(fuse_channel_can_resend(channel)));
}

static void quiesce_fuse(struct frontend *frontend, uint64_t deadline_ns)
{
    fuse_server_quiesce(frontend->serving, deadline_ns);
}

static void close_fuse(struct frontend *frontend)
{
    fuse_server_destroy(frontend->serving);
}

static void release_fuse(struct frontend *frontend)
{
    if (frontend->held)
        fuse_channel_close(frontend->held);
}

static void enter_helper(struct frontend *frontend)
{
    fuse_channel_leave(frontend->held);
}

/*
 * The loop device holds the FUSE file open, and with it the connection's number. So if the device is still ours after
 * the abort file was opened, that file belongs to our connection and not to a later one of the same number.
 */
static void cut_off_fuse(const struct attachment *attachment)
{
    int abort_fd = fuse_channel_open_abort(attachment->fuse_connection);
    if (abort_fd < 0)
        return;
    if (loopdev_exists(attachment))
        fuse_channel_abort(abort_fd);
    close(abort_fd);
}

static const struct driver_ops fuse_ops = {
    .take = take_fuse,
    .hand_over = hand_over_fuse,
    .open = open_fuse,
    .attach = attach_fuse,
    .grow = grow_fuse,
    .describe = describe_fuse,
    .quiesce = quiesce_fuse,
    .close = close_fuse,
    .release = release_fuse,
    .enter_helper = enter_helper,
    .cut_off = cut_off_fuse,
    .exists = loopdev_exists,
    .remove = loopdev_detach,
};

const struct driver driver_fuse = {.name = "fuse", .ops = &fuse_ops};
