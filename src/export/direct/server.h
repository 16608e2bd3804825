/* The server of one disk's libweir clients. engine/direct_message.h has the protocol. */
#pragma once

#include "base/base.h"

#include <stdbool.h>

struct disk;
struct loop;
struct direct_server;

/* All of it stays the caller's, and outlives the server. */
struct direct_server_config {
    struct disk *disk;
    int arena_fd, listening_fd;
    bool evicts;               /* the disk has a store, so it matters to it what clients read */
    struct loop *const *loops; /* not yet running; the first also accepts */
    unsigned loop_count;
};

int direct_server_create(const struct direct_server_config *config, struct direct_server **server,
                         struct failure *failure);

/* From any thread. */
unsigned direct_server_connection_count(const struct direct_server *server);

/* Call it once the loops and the disk's home thread have stopped for good, and before loop_destroy. */
void direct_server_destroy(struct direct_server *server);
