/* Runs ways_attach or ways_detach in a process of its own, and reports on a loop. way_in.h says why. */
#pragma once

#include "base/base.h"
#include "server/frontend/frontends.h"
#include "server/ipc/ipc.h"

typedef int helper_job(struct ways *ways, struct failure *failure);

struct helper {
    /* The caller sets these and zeroes the rest. */
    struct loop *loop;
    struct ways *ways;
    void (*prepare)(struct helper *helper); /* optional; in the new process, first of all */

    void (*done)(struct helper *helper, const struct verdict *verdict);
    struct loop_watch report;
    pid_t pid; /* 0 when none runs */
};

/* The job that begins the stop which the ledger describes. */
static inline helper_job *helper_detach_job(const struct ledger *ledger)
{
    return ledger->stop_is_pending ? ways_detach_for_good : ways_detach;
}

/* `done` is called once: from in here, if there is nothing to do or no process can be started. */
void helper_start(struct helper *helper, helper_job *job, void (*done)(struct helper *, const struct verdict *));

/* Kills it if it runs, and does not wait. */
void helper_abandon(struct helper *helper);
