/* A loop device straight on a memfd. The disk's arena stays empty, and the server only answers for it. */
#include "blockdev/blockdev.h"
#include "server/frontend/driver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct kernel_memory {
    int fd;
};

static int take_kernel(struct way_in *way, struct failure *failure)
{
    const struct attachment *attachment = way->attachment;
    int error = loopdev_check(failure);
    if (error)
        return error;
    struct kernel_memory *memory = way->held = malloc(sizeof *memory);
    if (!memory)
        return fail_out_of_memory(failure);
    memory->fd = memfd_create(attachment->tag, MFD_CLOEXEC);
    if (memory->fd < 0 || ftruncate(memory->fd, (off_t)way->disk_table->settings->disks[0].size_bytes) < 0)
        return fail(failure, EIO, "cannot make a file in memory: %s", strerror(errno));
    return 0;
}

static int attach_kernel(struct way_in *way, struct failure *failure)
{
    const struct kernel_memory *memory = way->held;
    const struct loopdev_config config = {
        .file_fd = memory->fd,
        .sector_bytes = way->disk_table->disks[0].resources.sector_bytes,
        .read_only = way->disk_table->settings->disks[0].read_only,
        .partitioned = !way->disk_table->settings->device->directory,
    };
    return loopdev_attach(way->attachment, &config, failure);
}

static void describe_kernel(const struct way_in *way, unsigned disk_index, json_t *status)
{
    (void)disk_index;
    const struct kernel_memory *memory = way->held;
    struct stat file;
    if (fstat(memory->fd, &file) == 0)
        json_object_set_new(status, "resident_bytes", json_integer((json_int_t)file.st_blocks * S_BLKSIZE));
}

static void release_kernel(struct way_in *way)
{
    struct kernel_memory *memory = way->held;
    if (memory && memory->fd >= 0)
        close(memory->fd);
    free(memory);
}

const struct driver driver_kernel = {
    .name = "kernel",
    .in_kernel = true,
    .way = {.take = take_kernel, .attach = attach_kernel, .describe = describe_kernel, .release = release_kernel},
    .exists = loopdev_exists,
    .remove = loopdev_detach,
};
