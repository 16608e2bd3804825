/* How commands are sent to the ublk driver, and the steps in a device's life that only its server takes. */
#pragma once

#include "export/ublk/ublk.h"

#include <liburing.h>
#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>
#include <stddef.h>
#include <string.h>

/* Headers before Linux 6.4 have only the commands' bare numbers, which newer kernels may refuse. */
#define UBLK_QUERY(number) ((uint32_t)_IOR('u', number, struct ublksrv_ctrl_cmd))
#define UBLK_ORDER(number) ((uint32_t)_IOWR('u', number, struct ublksrv_ctrl_cmd))
#define UBLK_EXCHANGE(number) ((uint32_t)_IOWR('u', number, struct ublksrv_io_cmd))

enum {
    UBLK_SECTOR_SHIFT = 9,
    UBLK_QUEUES_MAX = 4,
    /* Each tag has a buffer for the largest request. A larger limit would be a little quicker, but cost memory. */
    UBLK_REQUEST_BYTES = 256 << 10,
};

/* The ring's entries must have room for the body: 16 bytes, or 80 with IORING_SETUP_SQE128. */
static inline void ublk_prepare(struct io_uring_sqe *entry, int fd, uint32_t command, const void *body, size_t bytes)
{
    io_uring_prep_rw(IORING_OP_URING_CMD, entry, fd, NULL, 0, 0);
    entry->cmd_op = command;
    memcpy((char *)entry + offsetof(struct io_uring_sqe, cmd), body, bytes);
}

/* Opens the character device through which the queues are served. One process at a time can have it open. */
int ublk_control_open_channel(const struct ublk_device *device);

struct ublk_description {
    uint64_t size_bytes;
    uint32_t sector_bytes;
    bool read_only, needs_flushes;
};

/* Tells the kernel the device's size and limits. */
int ublk_control_describe(const struct ublk_device *device, const struct ublk_description *disk);

/* Returns -EBUSY until the kernel has let go of the last server. */
int ublk_control_begin_recovery(const struct ublk_device *device);

/* Waits until every queue has fetched. The kernel then sends again whatever was not answered. */
int ublk_control_end_recovery(const struct ublk_device *device);
