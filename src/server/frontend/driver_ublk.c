/* The ublk block driver. The keeper adds the device, each worker serves its queues, and a helper process starts it. */
#include "base/base.h"
#include "blockdev/blockdev.h"
#include "export/ublk/ublk.h"
#include "server/frontend/ops.h"

#include <errno.h>
#include <linux/fs.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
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

/* Fills in the device that the attachment names, and returns what ublk_control_state does. */
static int find_device(const struct attachment *attachment, struct ublk_device *device)
{
    size_t prefix_length = strlen(UBLK_BLOCK_PREFIX);
    if (strncmp(attachment->device, UBLK_BLOCK_PREFIX, prefix_length) != 0)
        return UBLK_GONE;
    *device = (struct ublk_device){.number = (uint32_t)strtoul(attachment->device + prefix_length, NULL, 10),
                                   .mark = mark_of(attachment)};
    return ublk_control_state(device);
}

static int take_ublk(struct frontend *frontend, struct failure *failure)
{
    struct attachment *attachment = frontend->attachment;
    struct ublk_held *held = shared_memory_create(sizeof *held);
    if (!held)
        return fail_out_of_memory(failure);
    frontend->held = held;
    held->device = (struct ublk_device){.mark = mark_of(attachment), .queue_count = machine_count_cores()};
    int error = ublk_control_add(&held->device, failure);
    if (!error)
        (void)snprintf(attachment->device, sizeof attachment->device, UBLK_BLOCK_PREFIX "%u", held->device.number);
    return error;
}

static void hand_over_ublk(struct handover *handover, struct frontend *frontend)
{
    frontend->held = handover_shared(handover, "ublk", frontend->held, sizeof(struct ublk_held));
}

/* The kernel gives a queue to a new server only when the thread that served it has died. */
static void end_worker(const char *step, int error)
{
    log_line("cannot %s the ublk device: %s", step, strerror(-error));
    _exit(EXIT_FAILURE);
}

static int open_ublk(struct frontend *frontend, struct disk_thread *thread, struct failure *failure)
{
    struct ublk_held *held = frontend->held;
    if (!frontend->is_successor)
        held->first_worker_pid = getpid();
    const struct ublk_server_config config = {
        .device = held->device,
        .disk = disk_thread_disk(thread),
        .loops = engine_loops(frontend->engine),
        .loop_count = engine_loop_count(frontend->engine),
        .sector_bytes = resources_sector_bytes(disk_thread_resources(thread)),
        .wired = disk_thread_settings(thread)->wired,
        .flushes_are_free = settings_policy(disk_thread_settings(thread)).flushes_are_free,
        .successor = frontend->is_successor,
        .broke = end_worker,
    };
    struct ublk_server *server = NULL;
    int error = ublk_server_create(&config, &server, failure);
    frontend->serving = server;
    return error;
}

static int attach_ublk(struct frontend *frontend, const struct disk_entry *entry, struct failure *failure)
{
    (void)entry;
    const struct attachment *attachment = frontend->attachment;
    const struct ublk_held *held = frontend->held;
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
    const struct tuning_limits limits = {
        .queue_depth = UBLK_TAGS - 1, .dirty_bytes = disk_table_settings(frontend->table)->device->dirty_limit_bytes};
    tuning_apply(attachment->device, &limits);
    return 0;
}

static int check_ublk_growth(const struct frontend *frontend, struct failure *failure)
{
    const struct ublk_held *held = frontend->held;
    if (ublk_control_can_grow(&held->device))
        return 0;
    return fail(failure, ENOTSUP,
                "cannot grow %s: a ublk device keeps its size before Linux 6.16; start the disk with --via fuse to be "
                "able to grow it",
                frontend->attachment->device);
}

static int grow_ublk(struct frontend *frontend, uint64_t size_bytes)
{
    const struct ublk_held *held = frontend->held;
    return ublk_control_grow(&held->device, size_bytes);
}

static void quiesce_ublk(struct frontend *frontend, uint64_t deadline_ns)
{
    ublk_server_finish_takeover(frontend->serving, deadline_ns);
}

static void halt_ublk(struct frontend *frontend)
{
    ublk_server_halt(frontend->serving);
}

static void close_ublk(struct frontend *frontend)
{
    ublk_server_destroy(frontend->serving);
}

static void cut_off_ublk(const struct attachment *attachment)
{
    struct ublk_device device;
    if (find_device(attachment, &device) == UBLK_STARTED)
        (void)ublk_control_stop(&device); /* remove_ublk tries again, and reports */
}

static void release_ublk(struct frontend *frontend)
{
    cut_off_ublk(frontend->attachment);
    shared_memory_free(frontend->held);
}

/* If the kernel cannot be asked, assume that the device is there: its file system may have yet to write. */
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

static const struct driver_ops ublk_ops = {
    .take = take_ublk,
    .hand_over = hand_over_ublk,
    .open = open_ublk,
    .attach = attach_ublk,
    .check_growth = check_ublk_growth,
    .grow = grow_ublk,
    .quiesce = quiesce_ublk,
    .halt = halt_ublk,
    .close = close_ublk,
    .release = release_ublk,
    .cut_off = cut_off_ublk,
    .exists = ublk_exists,
    .remove = remove_ublk,
};

const struct driver driver_ublk = {.name = "ublk", .ops = &ublk_ops};
