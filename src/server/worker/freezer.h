/*
 * Holds a disk's file systems still for the instant of a snapshot.
 *
 * Freezing and thawing wait for the disk, so a helper process does both. It thaws when it is told to, when the worker
 * dies, or at a deadline. If the helper process dies instead, the worker starts another to thaw what it had frozen. The
 * command that asked for the snapshot has no part in this, so it may be killed at any time.
 */
#pragma once

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "server/ipc/ipc.h"

/* What the helper process and the worker tell each other. */
struct freeze_report {
    enum { FREEZE_NOTE, FREEZE_HOLDING, FREEZE_ENDED } step;
    dev_t frozen[MOUNTING_MAX_OPEN]; /* the devices whose file systems Weir may have frozen; 0 for none */
    struct outcome outcome;          /* of FREEZE_ENDED */
};

/* The caller embeds it, sets the first three fields, and zeroes the rest. */
struct freezer {
    struct loop *loop;
    void (*frozen)(struct freezer *freezer); /* nothing writes to the file systems until this returns */
    /* They have been thawed. Without an error, `frozen` was called, and they were still for all of that call. */
    void (*thawed)(struct freezer *freezer, const struct outcome *outcome);

    char device[32];
    pid_t pid; /* of the helper process; 0 if none is running */
    struct loop_watch watch;
    struct freeze_report report; /* the latest */
    bool is_clearing_up;         /* the helper process only thaws, after another died */
};

/* Only while no helper process is running. `thawed` is called unless this returns a negative errno. */
int freezer_start(struct freezer *freezer, const char *device);

/* Leaves any helper process to thaw by itself. */
void freezer_close(struct freezer *freezer);
