/*
 * The process that serves. Its first thread answers the control sockets and signals, and never touches data, so it
 * answers at once under any load. All that is declared here belongs to that thread.
 */
#pragma once

#include "engine/engine.h"
#include "engine/holdings.h"
#include "server/control.h"
#include "server/progress.h"
#include "server/ways.h"

struct served_disk {
    struct worker *worker;
    const struct home *home;
    struct control control;
    struct syncer syncer;
    struct sync_waiter stop_sync;
};

enum worker_state { WORKER_SERVING, WORKER_DRAINING, WORKER_DRAINED, WORKER_FORCED };

struct worker {
    const struct holdings *holdings;
    struct engine engine;
    struct ways *ways;
    struct loop *loop;
    struct loop_watch signals;
    struct served_disk *disks;
    unsigned disk_count;

    enum worker_state state;
    unsigned draining_count;
    int drain_error;
    struct failure drain_failure;
    struct progress progress;
    struct loop_timer progress_timer;
};

/* Prints the URIs and serves until it is stopped. An error means that it never began. signal_fd asks for a stop. */
int worker_run(const struct holdings *holdings, struct ways *ways, int signal_fd, struct failure *failure);
