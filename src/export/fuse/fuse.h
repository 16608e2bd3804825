/*
 * Serves a disk as the one file of a FUSE mount, for a loop device to stand on. docs/reference/devices.md has its
 * limits.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stdint.h>

struct disk;

/*
 * A FUSE connection and its mount, which outlast any one server, and which a fork inherits. The mount is in no
 * namespace: nobody can wander into it, and it ends with its last descriptor, so not even a crash leaves it behind.
 */
struct fuse_channel;

/* A failure leaves nothing behind. */
int fuse_channel_open(struct fuse_channel **result, struct failure *failure);

/* Writes the channel to a hand-over, or reads one. */
void fuse_channel_hand_over(struct handover *handover, struct fuse_channel **result);

/* The connection's number in fusectl. Once the mount has ended, another connection may get it. */
uint32_t fuse_channel_connection(const struct fuse_channel *channel);

/* Whether the kernel will repeat the requests that a dead server took. */
bool fuse_channel_can_resend(const struct fuse_channel *channel);

/* Opens the disk's file, which answers to any name. It waits for a server. */
int fuse_channel_open_file(const struct fuse_channel *channel, const char *name, bool read_only);

/*
 * Closes /dev/fuse in a process that is going to use the file. If that process kept it open, its requests would wait
 * for ever once the server had gone.
 */
void fuse_channel_leave(struct fuse_channel *channel);

/*
 * For any process: opens the file in fusectl that aborts the connection which has this number now. The descriptor stays
 * tied to that connection, even if the number goes to another. Returns a negative errno if there is none.
 */
int fuse_channel_open_abort(uint32_t connection);
void fuse_channel_abort(int abort_fd);

/* Frees it, and fails every request, now and later, even if a stuck process still has /dev/fuse open. */
void fuse_channel_close(struct fuse_channel *channel);

struct fuse_server;

/*
 * If a loop device's requests are no larger than this, the server has room to park all that the device can have in
 * flight, and still to receive one that hits the cache.
 */
enum { FUSE_PARKABLE_REQUEST_BYTES = 256 << 10 };

/* All of it stays the caller's, and outlives the server. */
struct fuse_server_config {
    const struct fuse_channel *channel;
    struct disk *disk;
    struct loop *const *loops; /* not yet running */
    unsigned loop_count;
    bool wired;            /* take the memory for parked requests now */
    bool flushes_are_free; /* as in struct disk_policy; the kernel then sends no flush to this or a later server */
};

/* Takes up where any earlier server of the channel left off. That one must be gone. */
int fuse_server_create(const struct fuse_server_config *config, struct fuse_server **server, struct failure *failure);

/* Takes no more requests, and waits until the process can end without failing any, or until the deadline. */
void fuse_server_quiesce(struct fuse_server *server, uint64_t deadline_ns);

/* Once the loops and the disk thread have stopped for good. After it the disk may only be closed. */
void fuse_server_destroy(struct fuse_server *server);
