/*
 * How a way in plugs into the server: one file here with a struct way_in_ops, and one row in ways.c.
 *
 * A server is a *keeper*, which has one thread and holds what must last, and a *worker* that it forks, and forks anew
 * whenever that ends. A step that does I/O on the disk runs in an *errand*, a short-lived third process, so that a
 * worker's death never leaves the keeper or a dying thread waiting for it.
 *
 *   keeper   take ---fork----------------------------------------------fork------------------------- release
 *   worker            open ........ killed, or quiesce                  open ........ drain, halt, close
 *   errand                 attach                                            detach
 *
 * Every operation is optional. Setting up goes in the table's order, and taking down in reverse.
 */
#pragma once

#include "runtime/runtime.h"

#include <jansson.h>

struct way_in {
    const struct way_in_ops *ops;
    const struct disk_table *disk_table; /* the settings, the run folder, and each disk's name and arena */
    struct attachment *attachment;       /* a route's (route.h); the same memory in every process */
    void *held;                          /* for `take` to set; workers and errands get a copy, with its descriptors */
    void *serving;                       /* for `open` to set; NULL in each new worker */
};

struct way_in_worker {
    struct engine *engine; /* homes[i] is the disk of holdings->disks[i]; its loops start to run after `open` */
    bool successor;        /* an earlier worker has served */
};

struct way_in_ops {
    /* If this says no, nothing else is called. */
    bool (*wanted)(const struct settings *settings);

    /* Keeper, before the first fork; it starts no thread. `release` follows even if it fails. */
    int (*take)(struct way_in *way, struct failure *failure);

    /* Worker. `halt` and `close` follow even if it fails, and must leave the way fit for a successor to open. */
    int (*open)(struct way_in *way, const struct way_in_worker *worker, struct failure *failure);

    /*
     * Errand, once, when the first worker serves. It may block and run programs, and leaves its results in shared
     * memory. If it fails it undoes its own steps, and the server ends with its failure. Only one way may have it.
     * An errand has copies of the keeper's descriptors: close any whose last close is what would end its wait.
     */
    int (*attach)(struct way_in *way, struct failure *failure);

    /* Keeper, when all is ready: lines for standard output. If a way has an `attach`, it alone is asked. */
    void (*announce)(const struct way_in *way, FILE *out);

    /* Worker, first thread: adds keys to a disk's status. */
    void (*describe)(const struct way_in *way, unsigned disk_index, json_t *status);

    /*
     * Worker, first thread, before a planned restart: takes no more requests, and waits for those it has taken, at most
     * until the deadline on clock_now_ns's scale. The worker then exits on the spot, as if killed.
     */
    void (*quiesce)(struct way_in *way, uint64_t deadline_ns);

    /*
     * Errand, at the start of a stop, while the disk still serves. A failure refuses the stop, and must leave
     * everything working. It is called again for each later stop, also after it has succeeded. It goes with `attach`.
     * A positive result says that it has detached, but that the kernel had lost writes, as the failure describes. The
     * stop then goes on, and is reported as failed.
     */
    int (*detach)(struct way_in *way, struct failure *failure);

    /*
     * Errand, in place of `detach`, for a pending stop (pending_stop.h). It is called again and again until it
     * succeeds, so it must not disturb those who still use the disk, and it need not undo the steps that it could take.
     */
    int (*detach_for_good)(struct way_in *way, struct failure *failure);

    /*
     * For one disk of several that stops (departure.h). First in the worker's first thread, where it must not wait:
     * requests to the disk fail from now on anyway. Then in the keeper, before the disk's memory is freed. In a later
     * worker, the disk's home has no `disk`.
     */
    void (*drop_disk)(struct way_in *way, unsigned disk_index);
    void (*release_disk)(struct way_in *way, unsigned disk_index);

    /* Worker, while the engine still runs: ends any threads of the way's own. Requests may be parked for good. */
    void (*halt)(struct way_in *way);

    /* Worker, once the engine's threads have ended: frees `serving`. Left out if a store is stuck in the kernel. */
    void (*close)(struct way_in *way);

    /*
     * Keeper, or a worker that has lost its keeper, last of all: leaves nothing behind. No worker serves any more, so
     * it must not wait for I/O on the disk. After a forced stop, `detach` has not been called.
     */
    void (*release)(struct way_in *way);
};

extern const struct way_in_ops way_nbd;
extern const struct way_in_ops way_vhost;
extern const struct way_in_ops way_direct;
extern const struct way_in_ops way_device;
