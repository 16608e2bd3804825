/* The ublk driver's commands. Headers before Linux 6.4 have only bare numbers, which newer kernels may refuse. */
#pragma once

#include <liburing.h>
#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>
#include <stddef.h>
#include <string.h>

#define UBLK_QUERY(number) ((uint32_t)_IOR('u', number, struct ublksrv_ctrl_cmd))
#define UBLK_ORDER(number) ((uint32_t)_IOWR('u', number, struct ublksrv_ctrl_cmd))
#define UBLK_EXCHANGE(number) ((uint32_t)_IOWR('u', number, struct ublksrv_io_cmd))

enum {
    UBLK_SECTOR_SHIFT = 9,
    UBLK_QUEUES_MAX = 4,
    /* Each tag has a buffer for the largest request. More of either is a little quicker, and takes more memory. */
    UBLK_TAGS = 64,
    UBLK_REQUEST_BYTES = 256 << 10,
};

/* The ring's entries must have room for the body: 16 bytes, or 80 with IORING_SETUP_SQE128. */
static inline void ublk_prepare(struct io_uring_sqe *entry, int fd, uint32_t command, const void *body, size_t bytes)
{
    io_uring_prep_rw(IORING_OP_URING_CMD, entry, fd, NULL, 0, 0);
    entry->cmd_op = command;
    memcpy((char *)entry + offsetof(struct io_uring_sqe, cmd), body, bytes);
}
