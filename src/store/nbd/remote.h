/* A claimed export, and the blocking calls that connect to it. Private to the NBD store. */
#pragma once

#include "base/base.h"
#include "store/nbd/fence.h"
#include "store/store.h"

#include <libnbd.h>

/* The protocol's lengths have 32 bits. */
#define NBD_MAX_PIECE_BYTES GIB

struct nbd_shape {
    uint64_t size_bytes;
    uint32_t block_bytes, max_io_bytes;
    uint32_t sector_bytes;  /* the least block that the server states, or 0 if that is under 512 bytes */
    uint32_t payload_bytes; /* the longest request that the server is bound to take */
    bool read_only, can_flush, can_fua, can_zero, can_trim, can_extents;
};

/* A source's `state`; constant once it is claimed. */
struct nbd_remote {
    char *uri; /* with a socket's path made absolute */
    struct nbd_shape shape;
    struct nbd_fence fence;
};

struct nbd_link {
    struct nbd_handle *handle;
    struct nbd_shape shape;
    struct nbd_ledger *ledger;
    uint64_t piece_bytes; /* the longest zero or trim that is sent as one request */
};

/* Connects and negotiates, for ten seconds at most, or until cancel_fd (which may be -1) is readable. */
int nbd_link_dial(struct nbd_link *link, const struct source *source, int cancel_fd, struct failure *failure);

/* Says goodbye if the link still works, without waiting. It may already be closed. */
void nbd_link_close(struct nbd_link *link);

int nbd_store_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);
