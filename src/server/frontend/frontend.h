/*
 * The frontends through which clients reach a server's disks: NBD, vhost-user, libweir and a block device.
 *
 * A server is a *keeper*, which has one thread and holds what must last, and a *worker* that it forks, and forks anew
 * whenever that ends. A step that does I/O on a disk runs in a *helper process*, which is short-lived, so that a
 * worker's death never leaves the keeper or a dying thread waiting for that I/O.
 *
 *   keeper   take ---fork-----------------------------------------------fork--------------------------- release
 *   worker            open, add_disk ... killed, or quiesce              open, add_disk ... halt, close
 *   helper                          attach                                              detach
 *
 * One disk of several is removed like this, while the clients of the others go on:
 *
 *   worker   withdraw_disk; retire the disk; poll disk_is_idle; close_disk
 *   keeper                                                                 release_disk
 *
 * In each process one thread makes all of these calls. Each call goes to every frontend that the settings ask for.
 */
#pragma once

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "runtime/runtime.h"
#include "server/disk_table/disk_table.h"
#include "server/ipc/ipc.h"

#include <jansson.h>
#include <stdio.h>

struct frontends;

/* ---- In the keeper ---- */

/*
 * Takes what must outlast any one worker, such as listening sockets, for every disk in the table. It starts no thread.
 * The table outlives the frontends. Whatever it returns, end with frontends_release.
 */
int frontends_take(const struct disk_table *table, struct frontends **result, struct failure *failure);

/*
 * The same for a disk that has been added to the table since. Whatever it returns, frontends_release_disk may follow.
 */
int frontends_take_disk(struct frontends *frontends, const struct disk_entry *entry, struct failure *failure);

/* Writes what was taken for the whole server to a hand-over, or reads it. The table is each side's own. */
void frontends_hand_over(struct handover *handover, struct frontends **result, const struct disk_table *table);

/* The same for the disks whose ids are above that one, together with their entries of the table. */
void frontends_hand_over_disks(struct handover *handover, struct frontends *frontends, struct disk_table *table,
                               disk_id last_known_id);

/* A hand-over carries no leases. Whoever is to hold them from now on, in the keeper's place, calls this. */
int frontends_take_leases(struct frontends *frontends, struct failure *failure);

/* Prints how clients can reach the disks, once all is ready. */
void frontends_announce(const struct frontends *frontends, FILE *out);

/* Gives up all that was taken for one disk. Call it before the disk's entry and memory are freed. */
void frontends_release_disk(struct frontends *frontends, disk_id id);

/*
 * Leaves nothing behind, and never waits for I/O on a disk. Call it when no worker serves any more, in the keeper or in
 * a worker that has lost its keeper. It also clears up after a forced stop, which skips frontends_detach. Accepts NULL.
 */
void frontends_release(struct frontends *frontends);

/* ---- In a worker ---- */

/*
 * Opens what the disks share, before the engine runs. `is_successor` says that an earlier worker has served. Whatever
 * this and frontends_add_disk return, end with frontends_halt, engine_halt and frontends_close.
 */
int frontends_open(struct frontends *frontends, struct engine *engine, bool is_successor, struct failure *failure);

/* Starts to serve a disk of the table. The engine may be running, unless the disk is to be a block device. */
int frontends_add_disk(struct frontends *frontends, const struct disk_entry *entry, struct disk_thread *thread,
                       struct failure *failure);

/* Adds keys to the status of a disk that has been added. */
void frontends_describe(const struct frontends *frontends, disk_id id, json_t *status);

/* Refuses if a frontend could not follow a disk that grows. */
int frontends_check_growth(const struct frontends *frontends, struct failure *failure);

/* Tells the clients that can be told that the disk has grown. A block device follows only with frontends_grow. */
void frontends_announce_size(struct frontends *frontends, disk_id id);

/* Takes no more clients for the disk, and starts to hang up on those that it has. It never waits. */
void frontends_withdraw_disk(struct frontends *frontends, disk_id id);

/*
 * For a withdrawn disk: whether its thread has ended, and no connection, request, task or timer refers to it any more.
 * It never waits, and each call moves the work on, so poll it. No client can keep it false.
 */
bool frontends_disk_is_idle(struct frontends *frontends, disk_id id);

/*
 * Frees what served the disk. Either the disk is idle, or engine_halt has ended every thread. If the disk was
 * withdrawn, this also drops this process's copies of what the keeper took for it.
 */
void frontends_close_disk(struct frontends *frontends, disk_id id);

/*
 * Before a planned restart: takes no more requests, and waits for those already taken, at most until the deadline on
 * clock_now_ns's scale. The worker must then exit on the spot, as if it were killed.
 */
void frontends_quiesce(struct frontends *frontends, uint64_t deadline_ns);

/* Ends any threads of the frontends' own, while the engine still runs. */
void frontends_halt(struct frontends *frontends);

/* Frees what was opened, including the disks that are left. Leave it out if engine_halt could not end every thread. */
void frontends_close(struct frontends *frontends);

/* ---- In a helper process ---- */

/* Whether there is a block device. Without one, the jobs below have nothing to do, and must not be called. */
bool frontends_need_helper(const struct frontends *frontends);

/*
 * Makes the block device, and mounts it if the settings say so. Run it once, when the first worker serves. If it fails
 * it undoes its own steps, and the server should end with its failure.
 */
int frontends_attach(struct frontends *frontends, struct failure *failure);

/*
 * Unmounts and removes the block device at the start of a stop, while the disk still serves. A failure refuses the stop
 * and leaves everything working. It may be run again for each later stop, even after it has succeeded.
 *
 * A positive result says that the device is gone, but that the kernel had lost writes, as the failure describes. The
 * stop should then go on, and be reported as failed.
 */
int frontends_detach(struct frontends *frontends, struct failure *failure);

/*
 * The same for a pending stop, which is tried again and again until it succeeds. It does not disturb those who still
 * use the disk, and it does not undo the steps that it could take.
 */
int frontends_detach_for_good(struct frontends *frontends, struct failure *failure);

/*
 * Grows the block device, and any file system that the server mounted, to the size in the settings, which the worker's
 * disk must already have. It may be run again. A failure says what has grown, and how to grow the rest.
 */
int frontends_grow(struct frontends *frontends, struct failure *failure);

/* Runs one of those jobs in a process of its own, and reports on a loop. Its owner embeds it. */
struct helper {
    /* The caller sets these and zeroes the rest. */
    struct loop *loop;
    struct frontends *frontends;
    void (*prepare)(struct helper *helper); /* optional; the first thing that the new process does */

    void (*done)(struct helper *helper, const struct outcome *outcome);
    struct loop_watch report;
    pid_t pid; /* 0 when no process runs */
};

typedef int helper_job(struct frontends *frontends, struct failure *failure);

/* `done` is called once. If there is nothing to do, or no process can be started, that happens within this call. */
void helper_start(struct helper *helper, helper_job *job, void (*done)(struct helper *, const struct outcome *));

static inline bool helper_is_running(const struct helper *helper)
{
    return helper->pid != 0;
}

/* Kills the process if it runs, and does not wait for it. */
void helper_abandon(struct helper *helper);

/* ---- Block drivers. These need no server, so commands use them too. ---- */

/* One means of making a disk a block device. */
struct driver {
    const char *name;
    /* Requests never reach the server, so no other frontend can share the disk. `--via auto` never picks it. */
    bool in_kernel;
    const struct driver_ops *ops; /* private */
};

/* In the order in which `--via auto` tries them; NULL past the last. */
const struct driver *driver_at(size_t index);

/* NULL if there is none of that name. */
const struct driver *driver_find(const char *name);

bool driver_device_exists(const struct attachment *attachment);

/*
 * For a device whose server is gone or stuck for good: fails the requests that wait for it, and all later ones. This
 * frees whoever waits for them, be it an unmount or a worker in memory reclaim.
 */
void driver_cut_off(const struct attachment *attachment);

enum { DRIVER_LOST_WRITES = 1 };

/*
 * Unmounts and removes the device. What is in use is refused and all stays as it was, unless `force`. Returns
 * DRIVER_LOST_WRITES, with the failure's text, if both are gone but the kernel had failed to write data to the device.
 */
int driver_take_down(const struct attachment *attachment, bool force, struct failure *failure);
