/*
 * A ublk device's life, through /dev/ublk-control. Any process may call these. They block, so no queue's thread may.
 *
 *   add, describe, [queues fetch], start ---> live ---stop---> stopped ---delete
 *                                            |    ^
 *                             the server dies|    |begin_recovery, [queues fetch], end_recovery
 *                                            v    |
 *                                       requests wait
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define UBLK_BLOCK_PREFIX "/dev/ublkb"

struct ublk_device {
    uint32_t number;
    uint64_t mark; /* its maker's, by which it is told from a later device of the same number */
    unsigned queue_count;
};

enum ublk_state {
    UBLK_GONE,    /* or another's */
    UBLK_STOPPED, /* or not yet started */
    UBLK_STARTED, /* whether or not it has a server */
};

/* Takes the mark and the most queues; sets the number and the queues granted. A failure's text is only the cause. */
int ublk_control_add(struct ublk_device *device, struct failure *failure);

/* Opens what the queues are served through. One process at a time can have it. */
int ublk_control_open_channel(const struct ublk_device *device);

int ublk_control_describe(const struct ublk_device *device, uint64_t size_bytes, uint32_t sector_bytes, bool read_only);

/* Waits until every queue has fetched, and makes the block device, which reads its partition table. */
int ublk_control_start(const struct ublk_device *device, pid_t server_pid);

/* Returns an enum ublk_state, or a negative errno if the kernel cannot be asked. */
int ublk_control_state(const struct ublk_device *device);

/* Returns -EBUSY until the kernel has let go of the last server. */
int ublk_control_begin_recovery(const struct ublk_device *device);

/* Waits until every queue has fetched. The kernel then sends again whatever was not answered. */
int ublk_control_end_recovery(const struct ublk_device *device);

/* Removes the block device, in use or not. Requests that wait for a server fail. */
int ublk_control_stop(const struct ublk_device *device);

/* Its number is free once the last user has closed it. */
int ublk_control_delete(const struct ublk_device *device);
