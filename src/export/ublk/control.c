/* The commands that add, start, grow, recover, stop and delete a device, which go through /dev/ublk-control. */
#include "export/ublk/control.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define CONTROL_PATH "/dev/ublk-control"
#define RECOVERY_FLAGS (UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE)

/*
 * Most calls get a long timeout, since a start reads from the store. A deletion gets a short one: it only waits for the
 * device's users, who may never leave.
 */
#define TIMEOUT_NS (60 * SECOND_NS)
#define DELETE_TIMEOUT_NS SECOND_NS

/* These are UBLK_F_UPDATE_SIZE and the number of UBLK_U_CMD_UPDATE_SIZE, from Linux 6.16. */
enum { FLAG_UPDATE_SIZE = 1 << 10, COMMAND_UPDATE_SIZE = 0x15 };

enum { PAGE_SHIFT = 12, ZERO_SECTORS_MAX = GIB >> UBLK_SECTOR_SHIFT };

static int await_result(struct io_uring *ring, uint64_t timeout_ns)
{
    uint64_t deadline_ns = clock_now_ns() + timeout_ns;
    for (uint64_t now_ns; (now_ns = clock_now_ns()) < deadline_ns;) {
        uint64_t left_ns = deadline_ns - now_ns;
        struct __kernel_timespec left = {(int64_t)(left_ns / SECOND_NS), (int64_t)(left_ns % SECOND_NS)};
        struct io_uring_cqe *completion;
        int error = io_uring_wait_cqe_timeout(ring, &completion, &left);
        if (!error)
            return completion->res;
        if (error != -EINTR && error != -ETIME)
            return error;
    }
    return -ETIMEDOUT;
}

/* Each call has a ring of its own, so none is shared across a fork, and closing it cancels a call that is overdue. */
static int call(uint32_t command, struct ublksrv_ctrl_cmd body, uint64_t timeout_ns)
{
    int fd = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    struct io_uring ring;
    int result = io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);
    if (result == 0) {
        body.queue_id = UINT16_MAX;
        ublk_prepare(io_uring_get_sqe(&ring), fd, command, &body, sizeof body);
        result = io_uring_submit(&ring);
        /* The kernel may be writing to the caller's buffer, so a call that has one is never given up. */
        if (result >= 0)
            do
                result = await_result(&ring, timeout_ns);
            while (result == -ETIMEDOUT && body.addr);
        io_uring_queue_exit(&ring);
    }
    close(fd);
    return result;
}

static int call_with_buffer(uint32_t command, uint32_t number, void *buffer, uint16_t bytes)
{
    return call(command, (struct ublksrv_ctrl_cmd){.dev_id = number, .addr = (uintptr_t)buffer, .len = bytes},
                TIMEOUT_NS);
}

static int order(const struct ublk_device *device, uint32_t command, pid_t pid)
{
    return call(command, (struct ublksrv_ctrl_cmd){.dev_id = device->number, .data = {(unsigned)pid}}, TIMEOUT_NS);
}

struct channel_path {
    char text[32];
};

static struct channel_path channel_path_of(const struct ublk_device *device)
{
    struct channel_path path;
    (void)snprintf(path.text, sizeof path.text, "/dev/ublkc%u", device->number);
    return path;
}

static int check_kernel(struct failure *failure)
{
    int fd = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return fail(failure, EIO, "cannot open " CONTROL_PATH ": %s (it needs root, and \"modprobe ublk_drv\")",
                    strerror(errno));
    close(fd);
    struct io_uring ring;
    int error = io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);
    if (error)
        return fail(failure, EIO, "cannot use io_uring: %s (kernel.io_uring_disabled or seccomp may forbid it)",
                    strerror(-error));
    io_uring_queue_exit(&ring);
    return 0;
}

int ublk_control_add(struct ublk_device *device, struct failure *failure)
{
    int error = check_kernel(failure);
    if (error)
        return error;
    struct ublksrv_ctrl_dev_info info = {
        .nr_hw_queues = (uint16_t)MIN(device->queue_count, UBLK_QUEUES_MAX),
        .queue_depth = UBLK_TAGS,
        .max_io_buf_bytes = UBLK_REQUEST_BYTES,
        .dev_id = UINT32_MAX,                       /* any */
        .flags = RECOVERY_FLAGS | FLAG_UPDATE_SIZE, /* a kernel clears the flags that it does not know */
        .ublksrv_flags = device->mark,
    };
    error = call_with_buffer(UBLK_ORDER(UBLK_CMD_ADD_DEV), info.dev_id, &info, sizeof info);
    if (error)
        return fail(failure, EIO, "the kernel adds no ublk device: %s (it needs Linux 6.4, and CAP_SYS_ADMIN)",
                    strerror(-error));
    device->number = info.dev_id;
    device->queue_count = info.nr_hw_queues;

    struct channel_path path = channel_path_of(device);
    if (access(path.text, R_OK | W_OK) == 0)
        return 0;
    error = fail(failure, EIO, "cannot use %s: %s (it needs devtmpfs on /dev)", path.text, strerror(errno));
    (void)ublk_control_delete(device);
    return error;
}

int ublk_control_open_channel(const struct ublk_device *device)
{
    int fd = open(channel_path_of(device).text, O_RDWR | O_CLOEXEC);
    return fd < 0 ? -errno : fd;
}

int ublk_control_describe(const struct ublk_device *device, const struct ublk_description *disk)
{
    /* The kernel sends flushes only to a device that has a volatile cache. */
    uint32_t cache_attributes = disk->needs_flushes ? UBLK_ATTR_VOLATILE_CACHE | UBLK_ATTR_FUA : 0;
    struct ublk_params params = {
        .len = sizeof params,
        .types = UBLK_PARAM_TYPE_BASIC | (disk->read_only ? 0U : UBLK_PARAM_TYPE_DISCARD),
        .basic = {.attrs = disk->read_only ? UBLK_ATTR_READ_ONLY : cache_attributes,
                  .logical_bs_shift = (uint8_t)__builtin_ctz(disk->sector_bytes),
                  .physical_bs_shift = PAGE_SHIFT,
                  .io_min_shift = PAGE_SHIFT,
                  .io_opt_shift = PAGE_SHIFT,
                  .max_sectors = UBLK_REQUEST_BYTES >> UBLK_SECTOR_SHIFT,
                  .dev_sectors = round_down(disk->size_bytes, disk->sector_bytes) >> UBLK_SECTOR_SHIFT},
        .discard = {.discard_granularity = 1U << PAGE_SHIFT,
                    .max_discard_sectors = ZERO_SECTORS_MAX,
                    .max_write_zeroes_sectors = ZERO_SECTORS_MAX,
                    .max_discard_segments = 1},
    };
    return call_with_buffer(UBLK_ORDER(UBLK_CMD_SET_PARAMS), device->number, &params, sizeof params);
}

int ublk_control_start(const struct ublk_device *device, pid_t server_pid)
{
    return order(device, UBLK_ORDER(UBLK_CMD_START_DEV), server_pid);
}

int ublk_control_state(const struct ublk_device *device)
{
    /* A deleted device answers for as long as it is open, but has no node. */
    if (access(channel_path_of(device).text, F_OK) < 0)
        return errno == ENOENT ? UBLK_GONE : -errno;
    struct ublksrv_ctrl_dev_info info = {0};
    int error = call_with_buffer(UBLK_QUERY(UBLK_CMD_GET_DEV_INFO), device->number, &info, sizeof info);
    /* An unprivileged user's device, which ours never is, refuses this form of the question as invalid. */
    if (error == -ENODEV || error == -EINVAL || (!error && info.ublksrv_flags != device->mark))
        return UBLK_GONE;
    if (error)
        return error;
    return info.state == UBLK_S_DEV_DEAD ? UBLK_STOPPED : UBLK_STARTED;
}

bool ublk_control_can_grow(const struct ublk_device *device)
{
    struct ublksrv_ctrl_dev_info info = {0};
    return call_with_buffer(UBLK_QUERY(UBLK_CMD_GET_DEV_INFO), device->number, &info, sizeof info) == 0 &&
           info.flags & FLAG_UPDATE_SIZE;
}

int ublk_control_grow(const struct ublk_device *device, uint64_t size_bytes)
{
    /* Some kernels crash if they are given the size of a device that has stopped. */
    int state = ublk_control_state(device);
    if (state != UBLK_STARTED)
        return state < 0 ? state : -ENODEV;
    const struct ublksrv_ctrl_cmd body = {.dev_id = device->number, .data = {size_bytes >> UBLK_SECTOR_SHIFT}};
    return call(UBLK_ORDER(COMMAND_UPDATE_SIZE), body, TIMEOUT_NS);
}

int ublk_control_begin_recovery(const struct ublk_device *device)
{
    int error = order(device, UBLK_ORDER(UBLK_CMD_START_USER_RECOVERY), 0);
    /* Before Linux 6.15, EINVAL means that a server began a recovery and died before it fetched. We can carry it on. */
    return error == -EINVAL ? 0 : error;
}

int ublk_control_end_recovery(const struct ublk_device *device)
{
    return order(device, UBLK_ORDER(UBLK_CMD_END_USER_RECOVERY), getpid());
}

int ublk_control_stop(const struct ublk_device *device)
{
    return order(device, UBLK_ORDER(UBLK_CMD_STOP_DEV), 0);
}

int ublk_control_delete(const struct ublk_device *device)
{
    int error =
        call(UBLK_ORDER(UBLK_CMD_DEL_DEV), (struct ublksrv_ctrl_cmd){.dev_id = device->number}, DELETE_TIMEOUT_NS);
    return error == -ETIMEDOUT && ublk_control_state(device) == UBLK_GONE ? 0 : error;
}
