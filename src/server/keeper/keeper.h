/*
 * The process that owns a server's disks, and sees to it that a worker serves them.
 *
 * The keeper has one thread, so it may fork at any time. It never touches a disk's data and never waits for a worker,
 * so little can go wrong in it.
 */
#pragma once

#include "server/disk_table/disk_table.h"

/*
 * Returns when the server has stopped. An error means that it never became ready. Disks that are stopped one by one
 * are removed from the table; the rest are still in it afterwards.
 *
 * `signal_fd` is a signalfd for SIGCHLD and for the signals that ask for a stop. *report_fd is that of daemon_fork, or
 * -1 in the foreground. It becomes -1 once a success has been reported through it.
 */
int keeper_run(struct disk_table *table, int signal_fd, int *report_fd, struct failure *failure);
