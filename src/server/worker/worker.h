/*
 * The process that serves. Its first thread answers the control sockets and signals, and never touches data, so it
 * answers at once under any load. All that is declared here belongs to that thread.
 */
#pragma once

#include "base/base.h"
#include "runtime/runtime.h"
#include "server/control/control.h"
#include "server/frontend/frontend.h"
#include "server/worker/pending_stop.h"

struct served_disk {
    struct worker *worker;
    const struct disk_thread *disk_thread;
    struct control control;
    struct syncer syncer;
    struct sync_waiter stop_sync;
    bool is_draining;
    struct sync_waiter pending_sync; /* for pending_stop.c */

    struct loop_timer closing_timer; /* this and the rest are for departure.c */
    uint64_t closing_deadline_ns;
    struct loop_task round;
    unsigned visited_count;
};

enum worker_state { WORKER_SERVING, WORKER_DETACHING, WORKER_DRAINING, WORKER_DRAINED, WORKER_FORCED };

struct worker {
    struct disk_table *disk_table;
    struct engine engine;
    struct frontends *ways;
    struct deposits *deposits;
    struct loop *loop;
    struct lifeline *lifeline;
    struct loop_watch signals, news;
    struct served_disk *disks;
    unsigned disk_count;

    enum worker_state state;
    unsigned draining_count;
    int drain_error;
    struct failure drain_failure;
    struct progress progress;
    struct loop_timer progress_timer, extension_timer;
    uint64_t signalled_ns;
    uint64_t last_backlog_bytes; /* when extension_timer last expired */
    struct pending_stop pending;
    struct helper helper; /* with no keeper to run it */
};

static inline unsigned served_index(const struct served_disk *served)
{
    return (unsigned)(served - served->worker->disks);
}

/* False for a disk that has been stopped while others run on. */
static inline bool worker_serves(const struct worker *worker, unsigned disk_index)
{
    return worker->lifeline->ledger->fates[disk_index] == FATE_STAYING;
}

struct worker_config {
    struct disk_table *disk_table;
    struct frontends *ways;
    struct deposits *deposits;
    struct lifeline *lifeline;
    int signal_fd;
    bool successor;
    bool in_background; /* and still in the folder of the command that started it */
};

/* Serves until it is stopped. The ledger says how it ended. Returns false if a thread is stuck in a store. */
bool worker_run(const struct worker_config *config);
