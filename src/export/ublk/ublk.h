/*
 * Makes a disk a block device through the kernel's ublk driver, and serves its requests.
 *
 *   add, describe, [queues fetch], start ---> live ---stop---> stopped ---delete
 *                                            |    ^
 *                             the server dies|    |begin_recovery, [queues fetch], end_recovery
 *                                            v    |
 *                                       requests wait
 *
 * The caller adds, starts, stops and deletes the device, and a server takes the other steps. Any process may call the
 * ublk_control functions. They block, so a thread that serves a queue must not call them.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct disk;

#define UBLK_BLOCK_PREFIX "/dev/ublkb"

/* How many requests each queue can have. Each tag has a buffer, so more would be a little quicker but cost memory. */
enum { UBLK_TAGS = 64 };

struct ublk_device {
    uint32_t number;
    uint64_t mark; /* chosen by its creator, to tell it from a later device of the same number */
    unsigned queue_count;
};

enum ublk_state {
    UBLK_GONE,    /* or its number now belongs to another device */
    UBLK_STOPPED, /* or not yet started */
    UBLK_STARTED, /* whether or not it has a server */
};

/*
 * The caller sets the mark, and the most queues that it wants. This sets the number, and how many queues were granted.
 * A failure's text gives only the cause.
 */
int ublk_control_add(struct ublk_device *device, struct failure *failure);

/* Waits until every queue has fetched, and makes the block device, which reads its partition table. */
int ublk_control_start(const struct ublk_device *device, pid_t server_pid);

/* Returns an enum ublk_state, or a negative errno if the kernel cannot be asked. */
int ublk_control_state(const struct ublk_device *device);

/* Whether the kernel can change the device's size, which takes Linux 6.16. */
bool ublk_control_can_grow(const struct ublk_device *device);

/* Gives a started device a larger size, of whole sectors. */
int ublk_control_grow(const struct ublk_device *device, uint64_t size_bytes);

/* Removes the block device, in use or not. Requests that wait for a server fail. */
int ublk_control_stop(const struct ublk_device *device);

/* Deletes a stopped device. Its number becomes free once the last user has closed it. */
int ublk_control_delete(const struct ublk_device *device);

/* Serves each of the device's queues on one of the caller's loops. */
struct ublk_server;

struct ublk_server_config {
    struct ublk_device device;
    struct disk *disk;
    struct loop *const *loops;
    unsigned loop_count;
    uint32_t sector_bytes; /* the logical sector: a power of two from 512 to 4096 */
    bool wired;            /* take the buffers' memory now */
    bool flushes_are_free; /* as in struct disk_policy; the kernel then sends no flush */
    bool successor;        /* take over from a server that died; otherwise ublk_control_start is still to come */

    /*
     * Called from any thread if the server can serve no more. `step` completes "cannot ... the device". The requests
     * now wait for another process to take over.
     */
    void (*broke)(const char *step, int error);
};

/* If it sets *result, the caller must halt and destroy that server, even after a failure. */
int ublk_server_create(const struct ublk_server_config *config, struct ublk_server **result, struct failure *failure);

/*
 * Waits until a successor has taken the device over, at most until the deadline. Call it before a planned exit, so that
 * the kernel need not cope with a server that ends in the middle of a recovery.
 */
void ublk_server_finish_takeover(struct ublk_server *server, uint64_t deadline_ns);

/* Ends the server's own thread, if it has one. Call it while the loops still run. */
void ublk_server_halt(struct ublk_server *server);

/* Once the loops and the disk thread have ended. */
void ublk_server_destroy(struct ublk_server *server);
