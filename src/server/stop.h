/*
 * Ending the worker, with all its disks.
 *
 *   SERVING --stop--> DRAINING --every sync succeeded--> DRAINED
 *      ^                 |
 *      +--a sync failed--+           SERVING or DRAINING --force--> FORCED
 *
 * Writes are held in every state but SERVING, so none is acknowledged that the last sync did not cover.
 */
#pragma once

#include "server/worker.h"

/* Clients in CONTROL_AWAITING_STOP get the outcome. The stop goes on if they leave. */
void stop_when_durable(struct worker *worker);

/* The same, telling the server's own standard error how it goes. */
void stop_on_signal(struct worker *worker);

/* Waits for nothing. Returns how many bytes of changes it gives up. */
uint64_t stop_by_force(struct worker *worker);
