/*
 * All that a server holds apart from its threads: names, stores, arenas and control sockets. They are descriptors
 * and plain memory, so a process that has them may fork, and an engine may be opened on them more than once.
 */
#pragma once

#include "runtime/disk_thread.h"
#include "runtime/run_folder/run_folder.h"

struct disk_holdings {
    struct name_claim claim;
    struct listener control;
    struct backing backing;
    struct home_shapes *shapes; /* shared with every worker */
};

struct holdings {
    const struct settings *settings;
    struct run_folder folder;
    struct disk_holdings *disks;
    unsigned disk_count;
};

#define CONTROL_SUFFIX ".control"

/* The settings are finished, and outlive the holdings. A failure leaves nothing behind; -EINVAL is wrong usage. */
int holdings_take(struct holdings *holdings, const struct settings *settings, struct failure *failure);

/* Lets go of one disk. Its place stays, with its name and no descriptor. */
void holdings_release_disk(struct holdings *holdings, unsigned index);

/* `undo` also removes the files that were created as stores, for a start that failed. */
void holdings_release(struct holdings *holdings, bool undo);
