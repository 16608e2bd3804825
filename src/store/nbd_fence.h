/*
 * Keeps the requests of an old connection from landing after those of a new one. Private to the NBD store.
 *
 * A copy of the connection's socket lies unread in a socket pair, which belongs to the claim. So the connection
 * outlives a worker that dies, and whoever connects next first half-closes it and waits for the server to close its
 * side, which a server does when it has finished the requests that it had.
 */
#pragma once

#include <stdbool.h>

struct nbd_fence {
    int ends[2];
};

/* These return 0 or a negative errno. */
int nbd_fence_create(struct nbd_fence *fence);
void nbd_fence_destroy(struct nbd_fence *fence);

/* Call it before the first request is sent, and after nbd_fence_await has succeeded. */
int nbd_fence_keep(const struct nbd_fence *fence, int socket_fd);

/* Ends the connection that is kept, if any. It blocks for as long as that takes, or until cancel_fd is readable. */
int nbd_fence_await(const struct nbd_fence *fence, int cancel_fd);

/*
 * Whether a kept socket is TCP and its peer has long stopped acknowledging; if so, discards all that is unsent. A peer
 * that acknowledges but does not read is only slow: it may yet perform what it has, so it must be waited for. That is
 * why TCP_USER_TIMEOUT, which gives up on both, is not used.
 */
bool nbd_fence_cut_if_dead(int socket_fd);
