/*
 * Takes and reads snapshots of a machine's first disk, during a random run.
 *
 * The source's side of a snapshot dies with each worker. The reader's side stands for another process, and lives until
 * the power fails.
 */
#pragma once

#include "machine.h"

/* These go around the workload. The second reads all that is left of each snapshot. */
void snapshots_begin(struct machine *machine);
void snapshots_finish(void);

/* A new worker has opened the disk. */
void snapshots_reattach(struct host *host);

/* The disk's server has ended. */
void snapshots_lose_source(struct host *host);
