/*
 * The process that holds what must last, and sees to it that there is a worker. It has one thread, so it may fork at
 * any time, and it never touches a disk's data, so little can go wrong in it.
 */
#pragma once

#include "server/frontend/frontend.h"
#include "server/ipc/ipc.h"

struct keeper_config {
    struct disk_table *disk_table;
    struct frontends *ways;
    struct deposits *deposits;
    int signal_fd; /* SIGCHLD, and the signals that ask for a stop */
    int report_fd; /* for background_report, which closes it; -1 in the foreground */
};

/* Returns when the server has stopped. An error means that it never became ready. */
int keeper_run(struct keeper_config *config, struct failure *failure);
