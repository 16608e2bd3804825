/*
 * Keeps the requests of an old connection from landing after those of a new one. Private to the NBD store.
 *
 * A copy of the connection's socket lies unread in a socket pair, which belongs to the claim. So the connection
 * outlives a worker that dies, and so does the ledger of its unanswered changes. End of file proves nothing: qemu-nbd
 * shuts a half-closed socket down at once, with writes still under way. So whoever connects next does this first:
 *
 * 1. It forgets the changes that TCP's byte count shows were never sent whole. It reads the replies that are due, for
 *    as long as they take, with the connection still open.
 * 2. It half-closes the connection and reads to its end.
 * 3. If a change is still unanswered, it waits until the server has closed its descriptor, which a server does only
 *    when the requests that came through it have ended.
 *
 * Only a Unix socket shows step 3. On any other, an unanswered change gets ten seconds between steps 1 and 2, during
 * which the store fails with STORE_UNFENCED so that the user hears of the doubt.
 */
#pragma once

#include "store/nbd/ledger.h"

struct nbd_fence {
    int ends[2];
    struct nbd_ledger *ledger; /* of the connection that is kept */
};

/* These return 0 or a negative errno. */
int nbd_fence_create(struct nbd_fence *fence);
void nbd_fence_destroy(struct nbd_fence *fence);

/* Call it before the first request is sent, and after nbd_fence_await has succeeded. */
int nbd_fence_keep(const struct nbd_fence *fence, struct nbd_handle *handle);

/*
 * Ends the connection that is kept, if any. It blocks for as long as that takes, or until cancel_fd is readable. After
 * STORE_UNFENCED, call it again.
 */
int nbd_fence_await(const struct nbd_fence *fence, int cancel_fd);

/*
 * Whether a kept socket is TCP and its peer has long stopped acknowledging; if so, discards all that is unsent. A peer
 * that acknowledges but does not read is only slow: it may yet perform what it has, so it must be waited for. That is
 * why TCP_USER_TIMEOUT, which gives up on both, is not used.
 */
bool nbd_fence_cut_if_dead(int socket_fd);
