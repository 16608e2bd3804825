/*
 * The process that owns a server's disks, and sees to it that a worker serves them.
 *
 * The keeper has one thread, so it may fork at any time. It never touches a disk's data and never waits for a worker,
 * so little can go wrong in it.
 */
#pragma once

#include "server/disk_table/disk_table.h"

/* What the keeper's process has beside its disks. */
struct keeper_process {
    int signal_fd; /* a signalfd for SIGCHLD and for the signals that ask for a stop */
    int report_fd; /* that of daemon_fork, or -1 in the foreground; it becomes -1 once a success has been reported */
    int guard_fd;  /* that of daemon_enter_scopes */
    struct run_path log;
    char *program; /* where an upgrade looks for the new program */
};

/*
 * Returns when the server has stopped. An error means that it never became ready. Disks that are stopped one by one
 * are removed from the table; the rest are still in it afterwards.
 */
int keeper_run(struct disk_table *table, struct keeper_process *process, struct failure *failure);

/* An upgrade runs the new program as: weir COMMAND SOCKET NAME [OPTION]. */
#define KEEPER_TAKE_OVER_COMMAND "take-over"
#define KEEPER_REHEARSAL_OPTION "--rehearse"

/*
 * In that program: reads the table and the rest of `process` from the hand-over in the socket, and goes on as
 * keeper_run does. After a failure or a rehearsal, exit without releasing anything.
 */
int keeper_take_over(int socket_fd, bool is_rehearsal, struct keeper_process *process, struct disk_table **table,
                     struct failure *failure);
