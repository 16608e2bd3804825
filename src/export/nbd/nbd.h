/*
 * The NBD server, which offers disks by name to clients on stream sockets. docs/reference/nbd.md lists its features and
 * limits.
 *
 * The server starts no thread: it spreads its connections over the caller's loops. One controlling thread creates it,
 * adds and removes exports, and destroys it.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct disk;

/* What a server proves itself with, and checks its clients against. docs/guide/tls.md has the file layouts. */
struct nbd_tls;

/* These read every file now, so the result may be inherited through fork, and no handshake waits for a disk. */
int nbd_tls_load_certificates(const char *folder, struct nbd_tls **tls, struct failure *failure);
int nbd_tls_load_keys(const char *path, struct nbd_tls **tls, struct failure *failure);
void nbd_tls_free(struct nbd_tls *tls);

/* Returns how many TLS handshakes have failed. `cause` is set to why the last one did, or to NULL if none has. */
unsigned nbd_tls_refusals(const struct nbd_tls *tls, const char **cause);

struct nbd_server;

/* The array is copied. The loops and the TLS credentials stay the caller's, and outlive the server. */
struct nbd_server_config {
    struct loop *const *loops; /* each is run by a thread of the caller's; the first also accepts clients */
    unsigned loop_count;
    struct nbd_tls *tls; /* if set, clients must use TLS */
};

int nbd_server_create(const struct nbd_server_config *config, struct nbd_server **server, struct failure *failure);

/*
 * Accepts clients from a listening Unix or TCP socket, which it makes non-blocking and which stays the caller's. Call
 * it before the first loop runs, or on that loop's thread.
 */
int nbd_server_listen(struct nbd_server *server, int listening_fd, struct failure *failure);

/* Serves one connected, non-blocking socket, and closes it in the end. On the same thread as nbd_server_listen. */
void nbd_server_adopt(struct nbd_server *server, int fd);

/* How many clients are connected. From any thread. */
unsigned nbd_server_connection_count(const struct nbd_server *server);

/*
 * Closes every connection and frees everything, including the exports that are left and their parked requests. Call it
 * once the loops and the disk threads have stopped for good, and before loop_destroy. It does not touch the disks.
 */
void nbd_server_destroy(struct nbd_server *server);

/* One disk of a server. Exports may be added and removed while the loops run. */
struct nbd_export;

/* The name and the disk stay the caller's. They must last until the export is idle, or the loops have stopped. */
struct nbd_export_config {
    const char *name;
    struct disk *disk;
    bool is_default;            /* it also answers to the empty name */
    size_t allowance_bytes;     /* the memory for its clients' buffers; 0 for the usual amount */
    uint32_t least_block_bytes; /* what clients are told to align to, or 0; unaligned requests are still served */
};

int nbd_export_add(struct nbd_server *server, const struct nbd_export_config *config, struct nbd_export **export,
                   struct failure *failure);

/* Stops offering the export, and hangs up on its clients. It does not wait for that. */
void nbd_export_withdraw(struct nbd_export *export);

/* Whether it is withdrawn, its clients are gone, and the disk has given back all their requests. */
bool nbd_export_is_idle(const struct nbd_export *export);

/* Frees an export that is idle. */
void nbd_export_remove(struct nbd_export *export);
