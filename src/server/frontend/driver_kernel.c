/*
 * The block driver that puts a loop device straight on a memfd. The disk's arena stays empty, and the server only
 * reports the device's status and stops it.
 */
#include "blockdev/blockdev.h"
#include "server/frontend/ops.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct kernel_memory {
    int fd;
};

static int take_kernel(struct frontend *frontend, struct failure *failure)
{
    const struct attachment *attachment = frontend->attachment;
    int error = loopdev_check(failure);
    if (error)
        return error;
    struct kernel_memory *memory = frontend->held = malloc(sizeof *memory);
    if (!memory)
        return fail_out_of_memory(failure);
    uint64_t size_bytes = disk_entry_settings(disk_table_first(frontend->table))->size_bytes;
    memory->fd = memfd_make(attachment->tag, size_bytes, NULL, 0);
    if (memory->fd < 0)
        return fail(failure, EIO, "cannot make a file in memory: %s", strerror(-memory->fd));
    return 0;
}

static void hand_over_kernel(struct handover *handover, struct frontend *frontend)
{
    struct kernel_memory *memory = frontend->held = handover_object(handover, frontend->held, sizeof *memory);
    if (memory)
        handover_fd(handover, "memory", &memory->fd);
}

static int attach_kernel(struct frontend *frontend, const struct disk_entry *entry, struct failure *failure)
{
    const struct kernel_memory *memory = frontend->held;
    const struct loopdev_config config = {
        .file_fd = memory->fd,
        .sector_bytes = resources_sector_bytes(disk_entry_resources(entry)),
        .read_only = disk_entry_settings(entry)->read_only,
        .partitioned = !disk_table_settings(frontend->table)->device->directory,
    };
    return loopdev_attach(frontend->attachment, &config, failure);
}

static int grow_kernel(struct frontend *frontend, uint64_t size_bytes)
{
    const struct kernel_memory *memory = frontend->held;
    return loopdev_grow(frontend->attachment, memory->fd, size_bytes);
}

static void describe_kernel(const struct frontend *frontend, json_t *status)
{
    const struct kernel_memory *memory = frontend->held;
    struct stat file;
    if (fstat(memory->fd, &file) == 0)
        json_object_set_new(status, "resident_bytes", json_integer((json_int_t)file.st_blocks * S_BLKSIZE));
}

static void release_kernel(struct frontend *frontend)
{
    struct kernel_memory *memory = frontend->held;
    if (memory && memory->fd >= 0)
        close(memory->fd);
    free(memory);
}

static const struct driver_ops kernel_ops = {
    .take = take_kernel,
    .hand_over = hand_over_kernel,
    .attach = attach_kernel,
    .grow = grow_kernel,
    .describe = describe_kernel,
    .release = release_kernel,
    .exists = loopdev_exists,
    .remove = loopdev_detach,
};

const struct driver driver_kernel = {.name = "kernel", .in_kernel = true, .ops = &kernel_ops};
