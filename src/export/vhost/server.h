/* A vhost-user-blk back end for one disk and one front end at a time: see docs/guide/vhost-user.md. */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stdint.h>

struct disk;
struct loop;
struct vhost_server;

/* The name, the disk and the loops stay the caller's, and outlive the server. */
struct vhost_server_config {
    const char *name;
    struct disk *disk;
    struct loop *const *loops; /* the queues are dealt out over them; the first also handles messages */
    unsigned loop_count;
    /* Hears, on the first loop's thread, why a front end or a queue is not served. */
    void (*complain)(const char *name, const char *problem);
    uint32_t sector_bytes; /* the logical block size: 512 to 4096 */
};

int vhost_server_create(const struct vhost_server_config *config, struct vhost_server **server,
                        struct failure *failure);

/* Accepts from a non-blocking Unix socket, which stays the caller's. Before the first loop runs, or on its thread. */
int vhost_server_listen(struct vhost_server *server, int listening_fd, struct failure *failure);

/* Serves a connected, non-blocking socket, and closes it in the end. On that same thread, when none is connected. */
void vhost_server_adopt(struct vhost_server *server, int fd);

/*
 * From any thread, before the disk is retired. Answers nothing more, and hangs up on this front end and any later one,
 * so that the guest waits for another server instead of seeing I/O errors.
 */
void vhost_server_withdraw(struct vhost_server *server);

/* From any thread. A front end counts until its last request has ended. */
bool vhost_server_is_connected(const struct vhost_server *server);
bool vhost_server_is_write_through(const struct vhost_server *server);

/*
 * A front end can shrink the memory that it shared, and the next access raises SIGBUS, perhaps under the disk's lock.
 * The process's handler must call this. If it returns true the access may go on, on zeroes; no request that is in
 * flight will be answered, and the front end is disconnected.
 */
bool vhost_server_absorb_fault(struct vhost_server *server, const void *address);

/* Call it once the loops and the disk's home thread have stopped for good, and before loop_destroy. */
void vhost_server_destroy(struct vhost_server *server);
