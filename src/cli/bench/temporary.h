/* A memory disk that lasts for one subject, with its server as a child of this process. */
#pragma once

#include "cli/bench/plan.h"
#include "runtime/run_folder/run_folder.h"

struct temporary {
    struct disk_name name;
    pid_t keeper_pid; /* 0 if there is none */
};

/*
 * Fills in the subject's place and server. The child writes to `failure`, so that must be in shared memory. Whatever it
 * returns, end with temporary_stop.
 */
int temporary_start(struct temporary *temporary, uint64_t size_bytes, struct subject *subject, struct failure *failure);
int temporary_stop(struct temporary *temporary, struct failure *failure);
