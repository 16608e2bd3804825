/*
 * Ending the worker, with all its disks.
 *
 *   SERVING --stop--> DETACHING --> DRAINING --every sync succeeded--> DRAINED
 *      ^                 |             |
 *      +-----refused-----+-------------+          any of the first three --force--> FORCED
 *
 * Writes are held from DRAINING on, so none is acknowledged that the last sync did not cover. A worker that dies before
 * the end leaves the wish in the ledger, and its successor begins again. A command's stop ends when it is refused. A
 * signal's stop is tried again: see pending_stop.h.
 */
#pragma once

#include "server/worker/worker.h"

/* Clients in CONTROL_AWAITING_STOP get the outcome. The stop goes on if they leave. */
void stop_when_durable(struct worker *worker);

/* The same, but the stop stays pending if it is refused, and the server's own standard error is told how it goes. */
void stop_on_signal(struct worker *worker);

void stop_after_detach(struct worker *worker, const struct verdict *verdict);

/* With the keeper gone, one more death would lose the data, so it goes to the store now. */
void stop_without_keeper(struct worker *worker);

/* Waits for nothing. One disk is left, and the caller has held its writes and counted what it gives up. */
void stop_by_force(struct worker *worker, uint64_t lost_bytes);

/* Whether a stop of this disk, or of the server, has come so far that writes must be held. */
bool stop_holds_writes(const struct served_disk *served);

/* The rest is for departure.c. If the worker is DRAINING, this begins that again, with the disks that it has now. */
void stop_drain_afresh(struct worker *worker);

/* Stops waiting for the sync of a stop, if the disk does. Writes stay held. */
void stop_cancel_drain(struct served_disk *served);

/* Logs any loss, and returns the reply for those who were waiting. */
json_t *stop_report_force(const char *name, uint64_t lost_bytes);
