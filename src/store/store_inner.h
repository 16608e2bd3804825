/*
 * Where bytes rest.
 *
 * The completion contract:
 * 1. A store belongs to one thread, that of the loop it was opened on. `submit` never blocks on the device, and takes
 *    up to STORE_MAX_IN_FLIGHT operations at once.
 * 2. `done` is called exactly once, on that thread, never from inside `submit`. It may submit more, but not close
 *    the store. There are no short transfers: `error` is 0 or a negative errno, and after an error the range may hold
 *    any mixture of old and new.
 * 3. Operations in flight together are not ordered.
 * 4. A flush that succeeds has made durable every write, zero and trim that completed between the submission of the
 *    previous flush and its own. So a store that may have lost some (it reconnected, say) fails its next flush.
 * 5. A store retries nothing and times nothing out; its caller does. One that is away fails operations promptly.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/uio.h>

enum {
    STORE_MAX_IN_FLIGHT = 256,
    STORE_MAX_SEGMENTS = 256,
};

/* Errors that have a meaning of their own here. store_error_text has their words. */
enum {
    STORE_LOCK_LOST = -ENOLCK,
    STORE_DELETED = -EIDRM,        /* the file can still be read and written, but goes when it is closed */
    STORE_SHRUNK = -ERANGE,        /* the file or device is shorter than it was, until somebody mends that */
    STORE_UNFENCED = -EINPROGRESS, /* changes sent over an earlier connection may still land */
};

enum store_op {
    STORE_READ,
    STORE_WRITE,
    STORE_ZERO,   /* may answer -EOPNOTSUPP; the caller then writes zeroes */
    STORE_TRIM,   /* a hint; may answer -EOPNOTSUPP */
    STORE_FLUSH,  /* offset and length are 0 */
    STORE_EXTENT, /* describes the start of the range; may answer -EOPNOTSUPP */
};

static inline bool store_op_changes(enum store_op op)
{
    return op == STORE_WRITE || op == STORE_ZERO || op == STORE_TRIM;
}

/* The same bits as NBD's base:allocation. 0 is data, and always safe to report. */
enum { EXTENT_HOLE = 1, EXTENT_ZERO = 2 };

struct extent {
    uint64_t length;
    unsigned flags;
};

/*
 * The offset, the length and each segment's address and length are multiples of the store's block_bytes, except that
 * an operation may end at the store's last byte, and that STORE_EXTENT has no alignment.
 */
struct store_io {
    enum store_op op;
    bool keep_allocated; /* STORE_ZERO: make no hole */
    uint64_t offset, length;
    const struct iovec *segments; /* STORE_READ and STORE_WRITE; they add up to length */
    int segment_count;
    void (*done)(struct store_io *io);

    int error;
    struct extent extent; /* STORE_EXTENT's answer: 1 to length bytes */

    /* The store's own, from submit until done. */
    TAILQ_ENTRY(store_io) link;
    uint64_t flush_error_count;
    int owed_error;
};

TAILQ_HEAD(store_io_queue, store_io);

struct store;

struct store_ops {
    void (*submit)(struct store *store, struct store_io *io);
    /* Operations in flight are abandoned: `done` is not called, and their memory is not touched after this returns. */
    void (*close)(struct store *store);
    /*
     * Optional, and never blocks. Returns 0 if all I/O that an earlier process sent to this store has ended, -EAGAIN if
     * it has not, or the error that keeps the store from telling. It is called again and again until it returns 0, and
     * nothing is submitted before.
     */
    int (*fence)(struct store *store);
    /*
     * Optional, for any thread, and never blocks: 0, or the error that every flush gets from now on. Other operations
     * get it too, unless it is STORE_DELETED.
     */
    int (*permanent_error)(const struct store *store);
};

struct store {
    const struct store_ops *ops;
    const char *name;   /* as the user gave it */
    const char *method; /* how it does I/O, for status: "io_uring, direct" */
    uint64_t size_bytes;
    uint32_t block_bytes;  /* a power of two from 512 to 4096 */
    uint32_t max_io_bytes; /* the longest read or write; a multiple of 4096 */
    bool zeroes_cheaply;   /* STORE_ZERO writes no data, so trims are sent as zeroes */
};

static inline void store_submit(struct store *store, struct store_io *io)
{
    store->ops->submit(store, io);
}

static inline bool store_fence(struct store *store)
{
    return !store->ops->fence || store->ops->fence(store) == 0;
}

static inline int store_permanent_error(const struct store *store)
{
    return store->ops->permanent_error ? store->ops->permanent_error(store) : 0;
}

/* Whether even the data that was flushed to this store will be lost when the disk stops. For any thread. */
static inline bool store_is_deleted(const struct store *store)
{
    return store_permanent_error(store) == STORE_DELETED;
}

/* A store's error in words for a person. */
static inline const char *store_error_text(int error)
{
    switch (error) {
    case STORE_LOCK_LOST:
        return "Its lock was lost, so nothing more is written to it";
    case STORE_DELETED:
        return "It was deleted or replaced, so copy the disk out while it runs, with nbdcopy or from its device";
    case STORE_SHRUNK:
        return "It has become smaller than it was at start, so give it its old size again";
    case STORE_UNFENCED:
        return "Writes of its last connection are unanswered and cannot be fenced, so restart its server if that is "
               "stalled";
    default:
        return strerror(-error);
    }
}

static inline void store_close(struct store *store)
{
    store->ops->close(store);
}
