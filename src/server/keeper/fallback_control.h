/* The keeper answers the control sockets itself when no worker has served for a while, so that people can still act. */
#pragma once

#include "server/control/control.h"
#include "server/disk_table/disk_table.h"

#include <sys/queue.h>

struct fallback_control {
    /* The keeper sets these and zeroes the rest. The callbacks must not close the fallback control themselves. */
    struct loop *loop;
    const struct disk_table *table;
    const struct shared_state *shared;
    struct descriptor_store *descriptors;
    const unsigned *restart_count;
    const struct upgrades *upgrades;
    int (*upgrade)(struct fallback_control *fallback, struct failure *failure); /* it returns only if it fails */
    void (*force_stop)(struct fallback_control *fallback, struct disk_entry *entry);
    void (*restart)(struct fallback_control *fallback);

    const char *trouble;
    SLIST_HEAD(, endpoint) endpoints; /* one for each disk, while it is open */
};

/*
 * `trouble` says why workers keep failing, and commands that need a worker are then refused. If it is NULL they wait,
 * and their clients ask again when fallback_control_close hangs up. Close it before a disk is removed from the table.
 */
void fallback_control_open(struct fallback_control *fallback, const char *trouble);

/* It need not be open. */
void fallback_control_close(struct fallback_control *fallback);
