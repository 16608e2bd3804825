/* Serves a disk as the one file of a FUSE mount. docs/guide/devices.md has its limits. */
#pragma once

#include "export/fuse/channel.h"

struct disk;
struct fuse_server;
struct loop;

/* With requests no larger than this, all that a loop device has in flight can be parked, and a hit still gets by. */
enum { FUSE_PARKABLE_REQUEST_BYTES = 256 << 10 };

/* All of it stays the caller's, and outlives the server. */
struct fuse_server_config {
    const struct fuse_channel *channel;
    struct disk *disk;
    struct loop *const *loops; /* not yet running */
    unsigned loop_count;
    bool wired; /* take the room for parked requests now */
};

/* Takes up where any earlier server of the channel left off. That one must be gone. */
int fuse_server_create(const struct fuse_server_config *config, struct fuse_server **server, struct failure *failure);

/* Takes no more requests, and waits until the process can end without failing any, or until the deadline. */
void fuse_server_quiesce(struct fuse_server *server, uint64_t deadline_ns);

/* Once the loops and the disk's home thread have stopped for good. After it the disk may only be closed. */
void fuse_server_destroy(struct fuse_server *server);
