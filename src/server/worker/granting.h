/* Answering a dependant's wish: the limits, the freeze, the snapshot, and the grant or the refusal. */
#pragma once

#include "server/worker/holding.h"

/* The responder calls this with its dependant as `context`. It takes `spill_fd`, which may be -1. */
void granting_take_wish(void *context, const struct snapshot_wish *wish, int spill_fd);

void granting_refuse(struct dependant *dependant, const char *cause);

/* Calls `start` with the disk's block device. Returns -ENODEV if it has none. */
int granting_run_freezer(struct dependants *all, int (*start)(struct freezer *freezer, const char *device));

/* The freezer calls these two while the file systems are still, and once they are thawed. */
void granting_take_snapshots(struct freezer *freezer);
void granting_thawed(struct freezer *freezer, const struct outcome *outcome);
