/* The disk as a FUSE file, under a direct-I/O loop device. */
#include "blockdev/blockdev.h"
#include "export/fuse/fuse.h"
#include "server/frontend/driver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int take_fuse(struct way_in *way, struct failure *failure)
{
    int error = loopdev_check(failure);
    if (error)
        return error;
    struct fuse_channel *channel = way->held = malloc(sizeof *channel);
    if (!channel)
        return fail_out_of_memory(failure);
    error = fuse_channel_open(channel, failure);
    if (!error)
        way->attachment->fuse_connection = channel->connection;
    return error;
}

static int open_fuse(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    const struct engine *engine = worker->engine;
    const struct disk_settings *disk = &way->disk_table->settings->disks[0];
    const struct fuse_server_config config = {way->held, engine->disk_threads[0].disk, engine->loops,
                                              engine->loop_count, disk->wired && !settings_is_plain(disk)};
    struct fuse_server *server = NULL;
    int error = fuse_server_create(&config, &server, failure);
    way->serving = server;
    return error;
}

static int attach_fuse(struct way_in *way, struct failure *failure)
{
    struct attachment *attachment = way->attachment;
    const struct disk_settings *disk = &way->disk_table->settings->disks[0];
    const struct loopdev_config config = {
        .file_fd = fuse_channel_open_file(way->held, attachment->tag, disk->read_only),
        .sector_bytes = way->disk_table->disks[0].resources.sector_bytes,
        .read_only = disk->read_only,
        .partitioned = !way->disk_table->settings->device->directory,
        .direct = true,
        .needs_flushes = disk->store_count && !disk->read_only,
        .limits = {.request_bytes = settings_is_plain(disk) ? 0 : FUSE_PARKABLE_REQUEST_BYTES,
                   .dirty_bytes = way->disk_table->settings->device->dirty_limit_bytes},
    };
    if (config.file_fd < 0)
        return fail(failure, EIO, "cannot open the disk through FUSE: %s", strerror(-config.file_fd));
    int error = loopdev_attach(attachment, &config, failure);
    close(config.file_fd);
    return error;
}

static void describe_fuse(const struct way_in *way, unsigned disk_index, json_t *status)
{
    (void)disk_index;
    const struct fuse_channel *channel = way->held;
    json_object_set_new(status, "resends", json_boolean(channel->can_resend));
}

static void quiesce_fuse(struct way_in *way, uint64_t deadline_ns)
{
    fuse_server_quiesce(way->serving, deadline_ns);
}

static void close_fuse(struct way_in *way)
{
    if (way->serving)
        fuse_server_destroy(way->serving);
}

static void release_fuse(struct way_in *way)
{
    if (way->held)
        fuse_channel_close(way->held);
    free(way->held);
}

static void enter_helper(struct way_in *way)
{
    fuse_channel_leave(way->held);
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

const struct driver driver_fuse = {
    .name = "fuse",
    .way = {.take = take_fuse,
            .open = open_fuse,
            .attach = attach_fuse,
            .describe = describe_fuse,
            .quiesce = quiesce_fuse,
            .close = close_fuse,
            .release = release_fuse},
    .enter_helper = enter_helper,
    .cut_off = cut_off_fuse,
    .exists = loopdev_exists,
    .remove = loopdev_detach,
};
