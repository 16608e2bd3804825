/* The state of a worker, and what the files of this module offer each other. All of it belongs to the first thread. */
#pragma once

#include "base/base.h"
#include "runtime/runtime.h"
#include "server/control/control.h"
#include "server/worker/dependants.h"
#include "server/worker/syncer.h"
#include "server/worker/worker.h"

#include <sys/queue.h>

/* A disk of the table, as this worker has opened it. */
struct served_disk {
    struct worker *worker;
    struct disk_entry *entry;
    struct disk_thread *thread;
    struct control *control; /* NULL once it is closed */
    struct dependants *dependants;
    struct syncer syncer, resetter;
    TAILQ_ENTRY(served_disk) link;

    struct sync_waiter stop_sync;  /* the last sync of a stop, of this disk alone or of the server */
    bool is_draining;              /* stop_sync is waiting */
    struct sync_waiter retry_sync; /* the sync before the next try of a pending stop */

    bool is_removed; /* it has stopped while others go on, and is closing or stuck */
    struct loop_timer closing_timer;
    uint64_t closing_deadline_ns;
};

/* stop.c has the diagram. */
enum worker_state { WORKER_SERVING, WORKER_DETACHING, WORKER_DRAINING, WORKER_DRAINED, WORKER_FORCED };

/* A stop that is tried again and again, because nobody is there to hear a refusal. */
struct pending_stop {
    bool is_postponed;       /* it has been refused at least once */
    struct failure obstacle; /* the latest reason for that */
    bool store_has_failed;   /* the obstacle is a store, and not a device that is in use */
    struct loop_timer pause_timer;
    uint64_t pause_ns;
    unsigned syncing_count; /* disks whose retry_sync is waiting */
    bool sync_has_failed;   /* one of this round has */
};

/* The stop of the whole server. */
struct server_stop {
    unsigned draining_count; /* disks whose stop_sync is waiting */
    struct outcome drain;    /* has an error if one of those syncs has failed */
    struct pending_stop pending;
    struct helper helper;  /* used only when no keeper can run the helper process */
    uint64_t signalled_ns; /* when the latest signal came */

    struct progress progress; /* on the server's own standard error */
    struct loop_timer progress_timer;
    struct loop_timer extension_timer; /* asks systemd for more time */
    uint64_t last_backlog_bytes;       /* when extension_timer last expired */
};

/* The changes that clients have asked for. Only the first is under way. */
struct changes {
    TAILQ_HEAD(, change) queue;
    bool awaits_keeper;
    struct loop_timer next_timer;
};

struct worker {
    struct disk_table *table;
    struct frontends *frontends;
    struct channel *channel;
    struct descriptor_store *descriptors; /* what earlier workers left with the keeper */
    struct shared_state *shared;
    pid_t keeper_pid;
    unsigned restart_count;
    struct upgrades upgrades;

    struct engine *engine;
    struct loop *loop;
    struct loop_watch signals, messages;
    TAILQ_HEAD(, served_disk) disks;

    enum worker_state state;
    struct server_stop stop;
    struct changes changes;
};

/* The first disk, from this one on, that has not been removed. */
static inline struct served_disk *skip_removed(struct served_disk *served)
{
    while (served && served->is_removed)
        served = TAILQ_NEXT(served, link);
    return served;
}

/* Declares `served`, and visits each disk that has not been removed. */
#define SERVING_FOREACH(served, worker)                                                         \
    for (struct served_disk * (served) = skip_removed(TAILQ_FIRST(&(worker)->disks)); (served); \
         (served) = skip_removed(TAILQ_NEXT(served, link)))

/* ---- commands.c ---- */

/* The handler of a disk's control socket. The context is its struct served_disk. */
void commands_handle(void *context, struct control_client *client, json_t *request);

/* The worker closes nothing and just exits, so every planned restart tests the path that a crash takes. */
_Noreturn void worker_exit_for_restart(struct worker *worker);

/* ---- change.c ---- */

enum change_kind { CHANGE_SET, CHANGE_RELOAD, CHANGE_UPGRADE };

/* The client gets its reply when the change has had its turn. */
void changes_ask(struct served_disk *served, enum change_kind kind, struct control_client *client, json_t *request);

/* Goes on with a change after MESSAGE_CHANGED. */
void changes_after_keeper(struct worker *worker, struct message *answer);

/* Returns true if the keeper died during an upgrade. The worker then goes on serving. */
bool changes_after_keepers_death(struct worker *worker);

void changes_close(struct worker *worker);

/* ---- served_disk.c: adding a disk to the worker, and removing it ---- */

/* After a failure the worker must end, and closes whatever is in its list of disks. */
int served_disk_add(struct worker *worker, struct disk_entry *entry, struct failure *failure);

/*
 * After that failure, for a disk that a reload has added: if it has never served and nothing of it is open, this
 * removes it from the server and returns true, and the worker goes on.
 */
bool served_disk_drop_unopened(struct worker *worker, struct disk_entry *entry, const struct failure *cause);

/* Frees what this worker has opened for the disk. Either its frontends are idle, or the engine has halted. */
void served_disk_close(struct served_disk *served);

/* Whether the server has no other disk left, so that stopping this one stops the server. */
bool served_disk_is_last(const struct served_disk *served);

/* Stops one disk of several. Clients in CONTROL_AWAITING_STOP get the outcome. */
void served_disk_remove_when_durable(struct served_disk *served);

/* Waits for nothing. The disk is not the last, and the caller has held its writes and counted what it discards. */
void served_disk_remove_by_force(struct served_disk *served, uint64_t lost_bytes);

/* ---- stop.c: stopping the whole server ---- */

/* Clients in CONTROL_AWAITING_STOP get the outcome. The stop goes on if they leave. */
void stop_when_durable(struct worker *worker);

/* The same, but the stop stays pending if it is refused, and the server's own standard error is told how it goes. */
void stop_on_signal(struct worker *worker);

/* With the keeper gone, one more death would lose the data, so it is written to the stores now. */
void stop_without_keeper(struct worker *worker);

/* Goes on with a stop once the helper process has ended. */
void stop_after_detach(struct worker *worker, const struct outcome *outcome);

/* Waits for nothing. One disk is left, and the caller has held its writes and counted what it discards. */
void stop_by_force(struct worker *worker, uint64_t lost_bytes);

/* If the worker is in WORKER_DRAINING, this begins the drain again, with the disks that it has now. */
void stop_drain_afresh(struct worker *worker);

/* The next four serve the stop of one disk too. This one holds the disk's writes, and starts its stop_sync. */
void stop_begin_drain(struct served_disk *served, void (*done)(struct sync_waiter *waiter, int error));

/* Stops waiting for the stop_sync, if the disk does. Its writes stay held. */
void stop_cancel_drain(struct served_disk *served);

/* Whether a stop of this disk, or of the server, has come so far that writes must be held. */
bool stop_holds_writes(const struct served_disk *served);

/* Logs any loss from a forced stop, and returns the reply for the clients that were waiting. */
json_t *stop_report_force(const char *name, uint64_t lost_bytes);

/* ---- status.c: how a disk is doing ---- */

/* The reply to `status`. Returns NULL when out of memory. */
json_t *status_describe(const struct served_disk *served);

/* What is not yet durable, and how long a sync should take, zeroes included. That is NEVER_NS if it is not known. */
struct progress_left status_backlog(const struct disk_thread *thread);

/* After a sync has failed with `error`: a clause that says why. */
struct failure status_explain_sync(const struct disk_thread *thread, int error);

/* The same, as the whole message for a stop that is refused. */
struct failure status_explain_stop(const struct disk_thread *thread, int error);
