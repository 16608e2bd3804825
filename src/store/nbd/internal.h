/* What the files of the NBD store share: the fence between two connections, a claimed export, and connecting to it. */
#pragma once

#include "base/base.h"
#include "store/nbd/tracker.h"
#include "store/store.h"

#include <libnbd.h>
#include <pthread.h>

/*
 * The fence keeps the requests of an old connection from landing after those of a new one.
 *
 * A copy of the connection's socket lies unread in a socket pair, which belongs to the claim. So the connection
 * outlives a worker that dies, and so does the tracker of its unanswered changes. End of file proves nothing: qemu-nbd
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

struct nbd_fence {
    int ends[2];
    struct nbd_tracker *tracker; /* of the connection that is kept */
};

/* These return 0 or a negative errno. */
int nbd_fence_create(struct nbd_fence *fence);
void nbd_fence_destroy(struct nbd_fence *fence);
void nbd_fence_hand_over(struct handover *handover, struct nbd_fence *fence);

/* Call it before the first request is sent, and after nbd_fence_await has succeeded. */
int nbd_fence_keep(const struct nbd_fence *fence, struct nbd_handle *handle);

/*
 * Ends the connection that is kept, if any. It blocks for as long as that takes, or until cancel_fd is readable. After
 * STORE_UNFENCED, call it again.
 */
int nbd_fence_await(const struct nbd_fence *fence, int cancel_fd);

/* Shuts down the connection that is kept, if any, and waits for nothing. It is for a server that is about to end. */
void nbd_fence_hang_up(const struct nbd_fence *fence);

/*
 * Whether a kept socket is TCP and its peer has long stopped acknowledging; if so, discards all that is unsent. A peer
 * that acknowledges but does not read is only slow: it may yet perform what it has, so it must be waited for. That is
 * why TCP_USER_TIMEOUT, which gives up on both, is not used.
 */
bool nbd_fence_cut_if_dead(int socket_fd);

/* A claimed export, and the blocking calls that connect to it. */

/* The protocol's lengths have 32 bits. */
#define NBD_MAX_PART_BYTES GIB

struct nbd_shape {
    uint64_t size_bytes;
    uint32_t block_bytes, max_io_bytes;
    uint32_t sector_bytes;  /* the least block that the server states, or 0 if that is under 512 bytes */
    uint32_t payload_bytes; /* the longest request that the server is bound to take */
    bool read_only, can_flush, can_fua, can_zero, can_trim, can_extents;
};

struct nbd_link;

/* A source's `state`; constant once it is claimed. */
struct nbd_remote {
    char *uri; /* with a socket's path made absolute; NULL for an image */
    struct nbd_shape shape;
    struct nbd_fence fence;

    /* These are for an image. Each descriptor is otherwise -1. */
    int socket_fd;     /* an O_PATH descriptor of qemu-nbd's socket, which has no name */
    int control_fd;    /* the supervisor ends when this is shut down, or its last copy closes */
    int supervisor_fd; /* a pidfd */
    bool needs_name;   /* the file is written, so it must not be deleted */
};

/* Gives the source a `state` that has only its fence, and frees one with all that it holds. */
int nbd_remote_create(struct source *source, struct failure *failure);
void nbd_remote_destroy(struct source *source);
void nbd_remote_hand_over(struct handover *handover, struct source *source);

/* Connects once to learn the export's shape. After a success the caller closes the link. */
int nbd_remote_measure(struct source *source, struct nbd_link *link, struct failure *failure);

struct nbd_link {
    struct nbd_handle *handle;
    struct nbd_shape shape;
    struct nbd_tracker *tracker;
    uint64_t part_bytes; /* the longest zero or trim that is sent as one request */
};

/* Connects and negotiates, for ten seconds at most, or until cancel_fd (which may be -1) is readable. */
int nbd_link_dial(struct nbd_link *link, const struct source *source, int cancel_fd, struct failure *failure);

/* Sends a disconnect request if the link still works, and closes it without waiting. It may already be closed. */
void nbd_link_close(struct nbd_link *link);

int nbd_store_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);

/* The dialer makes one attempt to connect. It does so on a thread, because the fence and name resolution both block. */

struct nbd_dialer {
    /* The caller sets these and zeroes the rest. */
    const struct source *source;
    struct loop *loop;
    uint64_t least_bytes;   /* the store's size; it may be raised between attempts */
    struct loop_task ended; /* posted when it is time for nbd_dialer_finish */

    bool running;
    pthread_t thread;
    int cancel_fd, error;
    struct nbd_link link;
};

/* These return 0 or a negative errno; -EMEDIUMTYPE is an export that has shrunk or has stricter block sizes. */
int nbd_dialer_start(struct nbd_dialer *dialer);
int nbd_dialer_finish(struct nbd_dialer *dialer, struct nbd_link *link);

/* Abandons the attempt, if there is one. */
void nbd_dialer_cancel(struct nbd_dialer *dialer);

/* The supervisor is a process that keeps one qemu-nbd running for a claimed image. */

struct image_service {
    const struct source *source;
    const char *format;
    const char *path; /* absolute, but with its links kept, since a backing file is sought beside the name */
    bool is_device;
    int listening_fd, control_fd;
};

/* The supervisor's one message, which says whether the first qemu-nbd has opened the image. */
struct image_report {
    int error;
    struct failure failure;
};

/* How long qemu-nbd has to close its image before it is killed. */
enum { IMAGE_CLOSE_MS = 5000 };

/* Call it in a new process that has every signal blocked. */
_Noreturn void image_supervisor_run(const struct image_service *service);
