/*
 * Holds a disk's file systems still for the instant of a snapshot.
 *
 * Freezing and thawing wait for the disk, so a helper process does both. It thaws when it is told to, when the worker
 * dies, or at a deadline. The command that asked for the snapshot has no part in this, so it may be killed at any time.
 *
 * Before it freezes a file system, it writes that down in the *note*, a memfd that outlives workers. So if it dies,
 * even together with the worker, another helper process can thaw just that. Each holds a lock on the note while it
 * runs, or one that a dead worker left could thaw what the next relies on.
 */
#pragma once

#include "base/base.h"
#include "server/ipc/ipc.h"

/* What the helper process tells the worker. */
struct freeze_report {
    enum { FREEZE_BEGUN, FREEZE_HOLDING, FREEZE_ENDED } step;
    struct outcome outcome; /* of FREEZE_ENDED */
};

/* The caller embeds it, sets the first four fields, and zeroes the rest. */
struct freezer {
    struct loop *loop;
    int note_fd; /* an empty memfd at first, which stays the caller's; needed from freezer_start on */
    void (*frozen)(struct freezer *freezer); /* nothing writes to the file systems until this returns */
    /* They have been thawed. Without an error, `frozen` was called, and they were still for all of that call. */
    void (*thawed)(struct freezer *freezer, const struct outcome *outcome);

    char device[32];
    pid_t pid; /* of the helper process; 0 if none is running */
    struct loop_watch watch;
    struct freeze_report report; /* the latest */
    bool only_thaws;
    bool has_died; /* a helper process has, since the caller started one */
};

/* Only while no helper process is running. `thawed` is called unless this returns a negative errno. */
int freezer_start(struct freezer *freezer, const char *device);

/* Whether a helper process may have left a file system frozen. */
bool freezer_has_frozen(const struct freezer *freezer);

/* As freezer_start, for a new worker: only thaws that. */
int freezer_clear_up(struct freezer *freezer, const char *device);

/* Leaves any helper process to thaw by itself. */
void freezer_close(struct freezer *freezer);
