/* The disk as a ublk device. The keeper adds it, each worker serves its queues, and an errand starts it. */
#include "base/base.h"
#include "blockdev/blockdev.h"
#include "export/ublk/ublk.h"
#include "server/frontend/driver.h"

#include <errno.h>
#include <linux/fs.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* The same memory in every process. */
struct ublk_held {
    struct ublk_device device;
    pid_t first_worker_pid;
};

static uint64_t mark_of(const struct attachment *attachment)
{
    const char *nonce = strrchr(attachment->tag, '-');
    return nonce ? strtoull(nonce + 1, NULL, 16) : 0;
}

/* As ublk_control_state. */
static int find_device(const struct attachment *attachment, struct ublk_device *device)
{
    size_t prefix_length = strlen(UBLK_BLOCK_PREFIX);
    if (strncmp(attachment->device, UBLK_BLOCK_PREFIX, prefix_length) != 0)
        return UBLK_GONE;
    *device = (struct ublk_device){.number = (uint32_t)strtoul(attachment->device + prefix_length, NULL, 10),
                                   .mark = mark_of(attachment)};
    return ublk_control_state(device);
}

static int take_ublk(struct way_in *way, struct failure *failure)
{
    struct attachment *attachment = way->attachment;
    struct ublk_held *held = mmap(NULL, sizeof *held, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (held == MAP_FAILED)
        return fail_out_of_memory(failure);
    way->held = held;
    held->device = (struct ublk_device){.mark = mark_of(attachment), .queue_count = engine_count_cores()};
    int error = ublk_control_add(&held->device, failure);
    if (!error)
        (void)snprintf(attachment->device, sizeof attachment->device, UBLK_BLOCK_PREFIX "%u", held->device.number);
    return error;
}

/* The kernel hands a queue on only when its thread has died. */
static void make_way(const char *step, int error)
{
    log_line("cannot %s the ublk device: %s", step, strerror(-error));
    _exit(EXIT_FAILURE);
}

static int open_ublk(struct way_in *way, const struct way_in_worker *worker, struct failure *failure)
{
    struct ublk_held *held = way->held;
    if (!worker->successor)
        held->first_worker_pid = getpid();
    const struct engine *engine = worker->engine;
    const struct ublk_server_config config = {
        .device = held->device,
        .disk = engine->disk_threads[0].disk,
        .loops = engine->loops,
        .loop_count = engine->loop_count,
        .sector_bytes = way->disk_table->disks[0].resources.sector_bytes,
        .wired = way->disk_table->settings->disks[0].wired,
        .successor = worker->successor,
        .broke = make_way,
    };
    struct ublk_server *server = NULL;
    int error = ublk_server_create(&config, &server, failure);
    way->serving = server;
    return error;
}

static int attach_ublk(struct way_in *way, struct failure *failure)
{
    const struct attachment *attachment = way->attachment;
    const struct ublk_held *held = way->held;
    /* Only a device that has started can be taken over. */
    if (kill(held->first_worker_pid, 0) < 0)
        return fail(failure, EIO, "the worker died before %s had started; try again", attachment->device);
    int error = ublk_control_start(&held->device, held->first_worker_pid);
    if (error)
        return fail(failure, EIO, "cannot start %s: %s; try --via fuse", attachment->device, strerror(-error));
    /*
     * One tag of each queue stays unused. Before Linux 6.15 the kernel learns of a server's death from a pending fetch,
     * and for a queue that has none, only from a timeout of 30 s.
     */
    const struct tuning_limits limits = {.queue_depth = UBLK_TAGS - 1,
                                         .dirty_bytes = way->disk_table->settings->device->dirty_limit_bytes};
    tuning_apply(attachment->device, &limits);
    return 0;
}

static void halt_ublk(struct way_in *way)
{
    if (way->serving)
        ublk_server_halt(way->serving);
}

static void close_ublk(struct way_in *way)
{
    if (way->serving)
        ublk_server_destroy(way->serving);
}

static void cut_off_ublk(const struct attachment *attachment)
{
    struct ublk_device device;
    if (find_device(attachment, &device) == UBLK_STARTED)
        (void)ublk_control_stop(&device); /* remove_ublk tries again, and reports */
}

static void release_ublk(struct way_in *way)
{
    cut_off_ublk(way->attachment);
    if (way->held)
        munmap(way->held, sizeof(struct ublk_held));
}

/* One that cannot be asked about may well be there, with a file system that has yet to write. */
static bool ublk_exists(const struct attachment *attachment)
{
    struct ublk_device device;
    return find_device(attachment, &device) != UBLK_GONE;
}

/*
 * The kernel fails whatever is still dirty when the device stops, and a writer's close writes nothing out while the
 * claim is open. A claim does not keep a new writer away either. So once the long write-out is over, the device turns
 * read-only, and a second one takes what came meanwhile.
 */
static int write_out_and_stop(const struct attachment *attachment, const struct ublk_device *device, int claim_fd,
                              struct failure *loss)
{
    page_cache_write_out(attachment->device, loss);
    (void)ioctl(claim_fd, BLKROSET, &(int){true});
    page_cache_write_out(attachment->device, loss);
    int error = ublk_control_stop(device);
    if (error)
        (void)ioctl(claim_fd, BLKROSET, &(int){false});
    return error;
}

static int remove_ublk(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    struct ublk_device device;
    int state = find_device(attachment, &device);
    if (state == UBLK_GONE)
        return 0;
    int error;
    if (state == UBLK_STARTED && !force) {
        int claim_fd = users_claim_device(attachment->device, failure);
        if (claim_fd < 0)
            return claim_fd;
        error = write_out_and_stop(attachment, &device, claim_fd, loss);
        close(claim_fd);
    } else {
        error = state < 0 ? state : ublk_control_stop(&device);
    }
    if (!error)
        error = ublk_control_delete(&device);
    return error ? fail(failure, EIO, "%s cannot be removed: %s", attachment->device, strerror(-error)) : 0;
}

const struct driver driver_ublk = {
    .name = "ublk",
    .way = {.take = take_ublk,
            .open = open_ublk,
            .attach = attach_ublk,
            .halt = halt_ublk,
            .close = close_ublk,
            .release = release_ublk},
    .cut_off = cut_off_ublk,
    .exists = ublk_exists,
    .remove = remove_ublk,
};
