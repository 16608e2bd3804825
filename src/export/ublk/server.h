/* Serves a disk as a ublk device (control.h), with each queue on one of the caller's loops. */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"
#include "export/ublk/control.h"

struct ublk_server;

struct ublk_server_config {
    struct ublk_device device;
    struct disk *disk;
    struct loop *const *loops;
    unsigned loop_count;
    uint32_t sector_bytes; /* the logical sector: a power of two from 512 to 4096 */
    bool wired;            /* take the buffers' memory now */
    bool successor;        /* take over from a server that died; otherwise ublk_control_start is still to come */

    /* From any thread: it could not `step` the device, whose requests now wait for another process to take over. */
    void (*broke)(const char *step, int error);
};

/* Whatever it returns, halt and destroy a `result` that it has set. */
int ublk_server_create(const struct ublk_server_config *config, struct ublk_server **result, struct failure *failure);

/* While the loops still run. */
void ublk_server_halt(struct ublk_server *server);

/* Once the loops and the disk's home thread have ended. */
void ublk_server_destroy(struct ublk_server *server);
