/*
 * Stopping one disk of several, while the clients of the others notice nothing.
 *
 *   STAYING --stop--> DRAINING --the sync succeeded--> CLOSING --> GONE
 *      ^                 |                                            either of the first two --force--> CLOSING
 *      +-----refused-----+
 *
 * From CLOSING on, the ledger says that the disk has left, so no later worker opens it. The worker closes the stores
 * and waits for its loops to let go of the frames; then the keeper frees the memory, the stores and the name.
 */
#pragma once

#include "server/worker/worker.h"

/* Whether the server has no other disk left, so that stopping this one stops the server. */
bool departure_is_last(const struct served_disk *served);

/* Clients in CONTROL_AWAITING_STOP get the outcome. */
void departure_when_durable(struct served_disk *served);

/* Waits for nothing. The disk is not the last, and the caller has held its writes and counted what it gives up. */
void departure_by_force(struct served_disk *served, uint64_t lost_bytes);
