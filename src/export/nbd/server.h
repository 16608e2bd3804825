/* The NBD server. docs/reference/nbd.md lists its features and limits. */
#pragma once

#include "base/base.h"

#include <stddef.h>
#include <stdint.h>

struct disk;
struct loop;
struct nbd_server;
struct nbd_tls;

struct nbd_export {
    const char *name;           /* a server with one export also answers to the empty name */
    struct disk *disk;          /* NULL if it is withdrawn from the start */
    size_t allowance_bytes;     /* for its clients' buffers (see bounds.h); 0 is the default */
    uint32_t least_block_bytes; /* what clients are told to align to; 0 for nothing. No request is refused for it. */
};

/* Both arrays are copied. The names, disks and loops stay the caller's, and outlive the server. */
struct nbd_server_config {
    const struct nbd_export *exports;
    unsigned export_count;
    struct loop *const *loops; /* each is run by a thread of the caller's; the first also accepts */
    unsigned loop_count;
    struct nbd_tls *tls; /* if set, clients must use TLS; it stays the caller's */
};

int nbd_server_create(const struct nbd_server_config *config, struct nbd_server **server, struct failure *failure);

/*
 * Accepts clients from a listening Unix or TCP socket, which it makes non-blocking and which stays the caller's. Call
 * it before the first loop runs, or on that loop's thread.
 */
int nbd_server_listen(struct nbd_server *server, int listening_fd, struct failure *failure);

/* Serves one connected, non-blocking socket, and closes it in the end. On the same thread as nbd_server_listen. */
void nbd_server_adopt(struct nbd_server *server, int fd);

/* Stops offering an export, and hangs up on its clients. From any thread. */
void nbd_server_withdraw(struct nbd_server *server, unsigned export_index);

/* How many clients are connected. From any thread. */
unsigned nbd_server_connection_count(const struct nbd_server *server);

/*
 * Closes every connection and frees everything, parked requests included. Call it once the loops and the disks' home
 * threads have stopped for good, and before loop_destroy. After it the disks may only be closed.
 */
void nbd_server_destroy(struct nbd_server *server);
