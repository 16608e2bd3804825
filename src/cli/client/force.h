/*
 * `weir stop --force`. Each step is taken only if the one before has not ended the disk in time:
 *
 * 1. Ask the server.
 * 2. Cut its block device off, which frees a thread that waits in the kernel for that very device. Kill its worker,
 *    which loses nothing, and ask again.
 * 3. Kill the whole server, and clear up after it.
 *
 * Other disks of the same server must keep their data. With any, there is no step 3, and step 2 needs a keeper.
 */
#pragma once

#include "cli/client/client_inner.h"

int force_stop(const struct client *client, struct failure *failure);
