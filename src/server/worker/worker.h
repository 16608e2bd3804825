/*
 * The process that serves a keeper's disks, until it is stopped or dies.
 *
 * Its first thread answers the control sockets, signals and the keeper. That thread never touches data, so it answers
 * at once under any load.
 */
#pragma once

#include "server/control/control.h"
#include "server/disk_table/disk_table.h"
#include "server/frontend/frontend.h"
#include "server/ipc/ipc.h"

struct worker_options {
    /* This process's copies of what the keeper holds. The worker takes each disk that it removes out of them. */
    struct disk_table *table;
    struct frontends *frontends;
    struct descriptor_store *descriptors;

    struct channel *channel;
    int signal_fd;
    pid_t keeper_pid;
    unsigned restart_count;
    struct upgrades upgrades;
    bool is_successor;  /* an earlier worker has served */
    bool in_background; /* and still in the folder of the command that started the server */
};

/*
 * Serves every disk of the table until the server is stopped. The keeper learns how that ended from the channel and the
 * shared state. Returns false if a thread is still stuck in a store.
 */
bool worker_run(const struct worker_options *options);

/* The helper process's job at the start of a stop. The keeper runs it for the worker, unless the keeper has gone. */
helper_job *worker_detach_job(const struct shared_state *shared);

/* A worker runs the program under this name, to freeze the file systems on a device for a snapshot. */
#define WORKER_FREEZER_NAME "weir-freeze"

/* The whole of that helper process. Returns its exit status. */
int worker_run_freezer(const char *device);
