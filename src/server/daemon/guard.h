/*
 * The process that holds up a shutdown until a server's data is on its stores. scopes.h says where systemd puts it.
 *
 * It sleeps until the server ends or SIGTERM comes. During a shutdown it then waits until systemd has stopped all that
 * it can stop first, and stops the disks. If a disk is still in use, it makes what was written durable, and ends, so
 * that the shutdown can go on to the disk's users. At any other time it passes SIGTERM on to the server.
 */
#pragma once

#include "runtime/runtime.h"

/* A glob for the scopes of all guards. */
#define GUARD_UNITS "weir-guard-*.scope"

struct guard_config {
    const struct disk_table *disk_table;
    bool only_syncs;     /* the server belongs to a service, which will stop it later */
    bool leaves_session; /* the server may have a terminal, whose signals are not for the guard */
};

/* Call it in the keeper. The guard ends by itself once the keeper and all its other children have. */
int guard_fork(const struct guard_config *config, pid_t *pid, struct failure *failure);
