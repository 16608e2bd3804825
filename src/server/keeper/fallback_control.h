/* The keeper answers the control sockets itself when no worker has served for a while, so that people can still act. */
#pragma once

#include "runtime/runtime.h"
#include "server/control/control.h"
#include "server/ipc/ipc.h"

struct stand_in {
    /* The caller sets these and zeroes the rest. */
    struct loop *loop;
    const struct disk_table *disk_table;
    const struct ledger *ledger;
    struct deposits *deposits;
    void (*force_stop)(struct stand_in *stand_in, unsigned disk_index);
    void (*restart)(struct stand_in *stand_in); /* these two must not close it on the spot */

    const char *trouble;
    struct desk *desks;
    unsigned desk_count;
};

/*
 * With a `trouble`, workers keep failing for that reason, and commands that need one are refused. Without, they wait,
 * and their clients ask again when stand_in_close hangs up.
 */
void stand_in_open(struct stand_in *stand_in, const char *trouble);
void stand_in_close(struct stand_in *stand_in);
