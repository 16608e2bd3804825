/*
 * What the processes behind an RBD store share. Private to that store and its module.
 *
 *   claimer ---forks---> supervisor ---forks---> client: loads the module, holds the image's lock
 *      |                                          ^   ^
 *      +------------ control socket --------------+   |
 *   each opener ------ session, slots ----------------+
 *
 * librados survives no fork and abandons no operation, and a claimer must do both. So it runs in the client alone,
 * which lasts from claim to release: the lock is never let go between two openers.
 *
 * 1. The control socket is the source's descriptor. The first client sends a struct rbd_report through it. When it is
 *    shut down, the client lets go of the image, and both processes end.
 * 2. An opener sends one end of a new socket, its session, through the control socket. The client hangs up on the
 *    previous session, waits until all its operations have ended, and sends a greeting. Only then may the opener use
 *    the slots.
 * 3. The supervisor replaces a client that dies. The new one blocklists the old before it greets anybody.
 */
#pragma once

#include "base/base.h"
#include "store/store.h"

#include <stdatomic.h>
#include <stdbool.h>

/* Changes with any structure or rule in this file, so that a module of another version is not found. */
#define RBD_MODULE_ENTRY weir_rbd_client_2

#define RBD_SLOT_BYTES (256 * KIB)

enum {
    RBD_QUEUE_SLOTS = 64, /* the bits of a word */
    RBD_SLOT_COUNT = 2 * RBD_QUEUE_SLOTS,
    RBD_PART_BYTES = 256,
    RBD_ADDRESS_BYTES = 128,
    RBD_TIMEOUT_SECONDS = 10,
    RBD_CHECK_MS = 1000, /* how often the client looks at the lock and at the image's size */
};

struct rbd_name {
    char pool[RBD_PART_BYTES], space[RBD_PART_BYTES], image[RBD_PART_BYTES], snapshot[RBD_PART_BYTES];
};

struct rbd_shape {
    uint64_t size_bytes;
    char identity[5 * RBD_PART_BYTES];
};

struct rbd_report {
    int error;
    struct failure failure;
};

/* A source's `state`, in memory that all the processes share. */
struct rbd_remote {
    const char *text, *disk_name; /* the second may be NULL */
    struct rbd_name name;
    bool read_only;
    int server_pid;

    atomic_bool claimed;
    struct rbd_shape shape;          /* constant once it is claimed */
    char address[RBD_ADDRESS_BYTES]; /* of the client that last took the lock */
    _Atomic uint64_t seen_bytes;     /* the image's size when the client last looked */
    _Atomic uint64_t grown_bytes;    /* the size that an opener has grown the store to, or 0 */
    atomic_int permanent_error;      /* once it is set, the answer to every operation */

    char slots[RBD_SLOT_COUNT * RBD_SLOT_BYTES];
};

/* A source's `state`. */
struct rbd_claim {
    struct rbd_remote *remote; /* its two texts mean something only in the supervisor and its clients */
    int supervisor_fd;         /* a pidfd, or -1 */
};

static inline char *rbd_slot_data(struct rbd_remote *remote, uint32_t slot)
{
    return remote->slots + slot * RBD_SLOT_BYTES;
}

/* A request's data starts in its slot, and runs on into the following slots. */
struct rbd_request {
    uint64_t offset, length;
    uint32_t slot;
    uint16_t op, keep_allocated;
};

/* The first reply of a session is the greeting, and answers no request. */
struct rbd_reply {
    uint32_t slot;
    int32_t error;
};

/* The module's one symbol: the whole life of a client. The process must end when it returns. */
__attribute__((visibility("default"))) void RBD_MODULE_ENTRY(struct rbd_remote *remote, int control_fd);

/* How long a client may take to let go of the image, once the control socket is shut. */
enum { RBD_RELEASE_MS = 5000 };

/*
 * For a child that has just been forked, with every signal blocked. It closes all descriptors but the control socket.
 */
_Noreturn void rbd_supervisor_run(struct rbd_remote *remote, int control_fd);

int rbd_store_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);
