/*
 * A stop that a signal asked for, or that the loss of the keeper began. Nobody is there to hear a refusal and ask
 * again, so the worker keeps serving and tries again itself:
 *
 *   refused --> pause --> sync every disk --succeeded--> stop again
 *                 ^              |
 *                 +----failed----+
 *
 * The sync holds no write back, so clients do not wait for a stop that a store would only refuse again. It also keeps
 * the stores up to date while a mount is busy, in case the next signal is SIGKILL.
 */
#pragma once

#include "base/base.h"

#include <jansson.h>

struct worker;

struct pending_stop {
    void (*try_again)(struct worker *worker); /* the worker sets this and zeroes the rest */

    bool is_postponed;       /* it has been refused at least once */
    bool store_has_failed;   /* the obstacle is a store, and not a device that is in use */
    struct failure obstacle; /* the latest */
    struct loop_timer timer;
    uint64_t pause_ns;
    unsigned syncing_count;
    bool sync_has_failed;
};

/* After a refusal. It logs only the first, and those that are of another kind than the one before. */
void pending_stop_postpone(struct worker *worker, const struct failure *obstacle, bool store_has_failed);

/* Adds `stop_pending` and `stop_obstacle` to a disk's status. */
void pending_stop_describe(const struct worker *worker, json_t *status);
