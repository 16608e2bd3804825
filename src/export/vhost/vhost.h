/*
 * A vhost-user-blk server, which gives one disk to one virtual machine at a time. See docs/reference/vhost-user.md.
 *
 * The *client* is the machine's monitor, such as QEMU. The specification and Weir's messages call it the front end.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stdint.h>

struct disk;
struct vhost_server;

/* The array is copied. The name, the disk and the loops stay the caller's, and outlive the server. */
struct vhost_server_config {
    const char *name;
    struct disk *disk;
    struct loop *const *loops; /* the queues are spread over them; the first also handles messages */
    unsigned loop_count;
    /* Called on the first loop's thread, with the reason why a client or a queue is not served. */
    void (*complain)(const char *name, const char *problem);
    uint32_t sector_bytes; /* the logical block size: 512 to 4096 */
};

int vhost_server_create(const struct vhost_server_config *config, struct vhost_server **server,
                        struct failure *failure);

/* Accepts clients from its own duplicate of a non-blocking Unix socket. Call it once; the loops may be running. */
int vhost_server_listen(struct vhost_server *server, int listening_fd, struct failure *failure);

/* Serves a connected, non-blocking socket, and closes it in the end. On the first loop, while there is no client. */
void vhost_server_adopt(struct vhost_server *server, int fd);

/* From any thread, before it is withdrawn: tells the client, if there is one, that the disk has grown. */
void vhost_server_announce_size(struct vhost_server *server);

/*
 * From any thread, before the disk is retired. The server answers nothing more, stops listening and hangs up, so that
 * the guest waits for another server instead of seeing I/O errors.
 */
void vhost_server_withdraw(struct vhost_server *server);

/* From any thread: whether it is withdrawn, its client is gone, and the disk has given back every request. */
bool vhost_server_is_idle(const struct vhost_server *server);

/* From any thread. A client counts as connected until its last request has ended. */
bool vhost_server_is_connected(const struct vhost_server *server);
bool vhost_server_is_write_through(const struct vhost_server *server);

/*
 * A client can shrink the memory that it shared, and the next access raises SIGBUS, perhaps under the disk's lock.
 * The process's handler must call this. If it returns true the access may go on, on zeroes; no request that is in
 * flight will be answered, and the client is disconnected.
 */
bool vhost_server_absorb_fault(struct vhost_server *server, const void *address);

/*
 * Call it once the loops and the disk thread have stopped for good, and before loop_destroy. Accepts NULL.
 *
 * The loops may go on running if the server is idle and the disk thread has ended. Tasks of the server may still be
 * posted at that point, so first pass a task through all its loops, and then through its first loop again.
 */
void vhost_server_destroy(struct vhost_server *server);
