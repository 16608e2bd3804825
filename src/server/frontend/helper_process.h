/* Runs ways_attach or ways_detach in a process of its own, and reports on a loop. way_in.h says why. */
#pragma once

#include "base/base.h"
#include "server/ipc/ipc.h"
#include "server/frontend/frontends.h"

typedef int errand_job(struct ways *ways, struct failure *failure);

struct errand {
    /* The caller sets these and zeroes the rest. */
    struct loop *loop;
    struct ways *ways;
    void (*prepare)(struct errand *errand); /* optional; in the new process, first of all */

    void (*done)(struct errand *errand, const struct verdict *verdict);
    struct loop_watch report;
    pid_t pid; /* 0 when none runs */
};

/* The job that begins the stop which the ledger describes. */
static inline errand_job *errand_detach_job(const struct ledger *ledger)
{
    return ledger->stop_is_pending ? ways_detach_for_good : ways_detach;
}

/* `done` is called once: from in here, if there is nothing to do or no process can be started. */
void errand_start(struct errand *errand, errand_job *job, void (*done)(struct errand *, const struct verdict *));

/* Kills it if it runs, and does not wait. */
void errand_abandon(struct errand *errand);
