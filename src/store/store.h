/*
 * A store is where bytes rest. A *leaf* keeps them itself: a file, a block device, an NBD export or a Ceph image. A
 * *layer* is a store over other stores. Both keep the same contract, so a caller cannot tell them apart.
 *
 * 1. A store belongs to one thread, that of the loop it was opened on. `submit` never blocks on the device, and takes
 *    up to STORE_MAX_IN_FLIGHT operations at once.
 * 2. `done` is called exactly once, on that thread, never from inside `submit`. It may submit more, but not close
 *    the store. There are no short transfers: `error` is 0 or a negative errno, and after an error the range may hold
 *    any mixture of old and new.
 * 3. Operations in flight together are not ordered.
 * 4. A flush that succeeds has made durable every change (write, zero or trim) that completed between the submission of
 *    the previous flush and its own. So a store that may have lost some (it reconnected, say) fails its next flush.
 * 5. A store retries nothing and times nothing out; its caller does. One that is away fails operations promptly.
 * 6. A *drain* is a flush that goes all the way down. When it succeeds, every change that completed before its
 *    submission, and that no failed flush covered, is durable in the leaves where it belongs, and not only in a layer
 *    such as a log. Unless a store has `needs_drain`, each of its flushes is already a drain.
 * 7. A store that keeps operations waiting on purpose says so, with `pressure`. That is no failure: the caller does not
 *    count such time towards a timeout. A layer passes on the pressure of the stores below it. It reports none of its
 *    own while it waits for a store that has failed or hangs, so that its caller's timeout still ends the wait.
 * 8. A store's status names the stores directly below it, so that the whole stack can be shown from its top.
 *
 * After the contract come the tools that go with it: help for those who implement a store, sources, synchronous I/O,
 * and the layout of a disk over several stores. store/stack/stack.h knows the kinds of store, and builds stacks.
 */
#pragma once

#include "base/base.h"

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/uio.h>

enum {
    STORE_MAX_IN_FLIGHT = 256,
    STORE_MAX_SEGMENTS = 512,
    STORE_MAX_BELOW = 4, /* the stores directly below one layer */
};

/* The max_io_bytes of a leaf that has no limit of its own. At 100 requests a second, this carries over 400 MB/s. */
#define STORE_USUAL_MAX_IO_BYTES (4 * MIB)

/* Errors that have a meaning of their own here. store_error_text has their words. */
enum {
    STORE_LOCK_LOST = -ENOLCK,
    STORE_DELETED = -EIDRM,        /* the file can still be read and written, but goes when it is closed */
    STORE_SHRUNK = -ERANGE,        /* the file or device is shorter than it was, until somebody mends that */
    STORE_TOO_SMALL = -EDOM,       /* it cannot grow by itself, and what it stands on has not grown */
    STORE_UNFENCED = -EINPROGRESS, /* changes sent over an earlier connection may still land */

    /* Why a snapshot can no longer be read. */
    STORE_SNAPSHOT_FULL = -ETOOMANYREFS,
    STORE_SNAPSHOT_STALLED = -ETIME,
    STORE_SNAPSHOT_UNREAD = -ENOLINK,
    STORE_SNAPSHOT_UNSPILLED = -ENOANO,
    STORE_SOURCE_ENDED = -EOWNERDEAD,
    STORE_SOURCE_RESET = -ENOTRECOVERABLE,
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
    bool drain;          /* STORE_FLUSH: this flush is a drain (rule 6); a leaf ignores it */
    bool is_background;  /* a hint for a change: no client's flush is waiting for it yet */
    bool reverts;        /* STORE_TRIM, to an overlay alone: show the base again */
    uint64_t offset, length;
    const struct iovec *segments; /* STORE_READ and STORE_WRITE; they add up to length */
    int segment_count;
    void (*done)(struct store_io *io);

    int error;
    struct extent extent; /* STORE_EXTENT's answer: 1 to length bytes */

    /* These belong to the store from submit until done. A layer that uses them sends down an operation of its own. */
    TAILQ_ENTRY(store_io) link;
    uint64_t flush_error_count;
    int owed_error;
};

TAILQ_HEAD(store_io_queue, store_io);

/* Why a store keeps operations waiting (rule 7). Where two reasons apply, the later one here is reported. */
enum store_pressure {
    STORE_PRESSURE_NONE,
    STORE_PRESSURE_SLOW, /* it is pacing its caller, or is busy with a long drain */
    STORE_PRESSURE_FULL, /* changes wait while it makes room; a store that cannot make any fails them with -ENOSPC */
};

struct store;

/*
 * A *tier* is a fast store that a layer keeps before the slow one: a write log or a read cache. All the members of a
 * disk share it, so the layer of each member reports the same totals.
 */
struct tier_status {
    const char *role; /* "write_log" or "read_cache"; NULL for a store that has no tier */
    const char *name; /* of the fast store */
    uint64_t capacity_bytes, used_bytes;
    uint64_t hit_bytes, miss_bytes;             /* what the tier served, and what it left to the slow store */
    uint64_t read_bytes, written_bytes, errors; /* of the fast store */
    int error;                                  /* why the tier is out of use, or 0 */
};

/* The reads that a layer has passed down, if it answers others itself. */
struct passed_reads {
    bool are_counted;
    uint64_t count, bytes;
};

/* How the store below a layer takes changes, if that layer acknowledges them first and writes them later. */
struct passed_writes {
    bool are_counted;
    uint64_t count, bytes, flushes;
    uint64_t retried_errors;               /* of the layer's own writes, which its caller may never see */
    uint64_t bytes_per_second, latency_ns; /* 0 until measured */
    int error;                             /* why those writes are failing, or 0 */
    uint64_t failing_since_ns;
};

/* One store of a stack (rule 8). The pointers are good until the store is closed. */
struct store_status {
    const char *kind, *name, *method;
    uint64_t size_bytes;
    enum store_pressure pressure;
    int permanent_error;

    /* A layer's `describe` fills these in. */
    uint64_t undrained_bytes; /* what a drain would have to move down from this layer */
    uint64_t own_bytes;       /* the changes that an overlay has in its spill file */
    struct tier_status tier;
    struct passed_reads passed_reads;
    struct passed_writes passed_writes;
    unsigned below_count;
    const struct store *below[STORE_MAX_BELOW];
};

struct store_ops {
    const char *kind; /* one word for status, such as "file" or "nbd" */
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
     * Optional, and never blocks. Makes the store durably as large as this, or finds that it has become so, while other
     * operations go on. Both sizes are whole pages, and the fence has passed. It returns -EAGAIN, and is then called
     * again with the same size, until it returns an error, or 0 with size_bytes raised. A layer calls store_grow_layer.
     */
    int (*grow)(struct store *store, uint64_t size_bytes);

    /* The rest are optional, may be called from any thread, and never block. */

    /* 0, or the error that every flush gets from now on. Other operations get it too, unless it is STORE_DELETED. */
    int (*permanent_error)(const struct store *store);
    /* Rule 7. Nobody is told when the answer changes, so a caller asks before it takes an operation to be overdue. */
    enum store_pressure (*pressure)(const struct store *store);
    /* Rule 8. The status arrives with the fields that every store has filled in. */
    void (*describe)(const struct store *store, struct store_status *status);
    /*
     * Copies part of one 4 KiB page, if the store has it in RAM. After false, `to` holds anything, and the caller
     * submits a read. No change to that page is in flight.
     */
    bool (*peek)(const struct store *store, uint64_t offset, uint32_t length, void *to);
};

/* Each kind of store embeds this. Only its size changes once the store is in use. */
struct store {
    const struct store_ops *ops;
    const char *name;   /* as the user gave it */
    const char *method; /* how it does I/O, for status: "io_uring, direct" */
    _Atomic uint64_t size_bytes;
    uint32_t block_bytes;  /* a power of two from 512 to 4096 */
    uint32_t max_io_bytes; /* the longest read or write; a multiple of 4096 */
    bool zeroes_cheaply;   /* STORE_ZERO writes no data, so trims are sent as zeroes */
    bool needs_drain;      /* flushed changes may rest in this layer, or in one below it (rule 6) */
};

static inline void store_submit(struct store *store, struct store_io *io)
{
    store->ops->submit(store, io);
}

static inline void store_close(struct store *store)
{
    store->ops->close(store);
}

/* Returns as `fence` does. */
static inline int store_try_fence(struct store *store)
{
    return store->ops->fence ? store->ops->fence(store) : 0;
}

static inline bool store_fence(struct store *store)
{
    return store_try_fence(store) == 0;
}

/* Returns as `grow` does, or -EOPNOTSUPP. A store that is large enough already stays as it is. */
int store_try_grow(struct store *store, uint64_t size_bytes);

/* The `grow` of a layer that is as large as the one store below it. */
int store_grow_layer(struct store *layer, struct store *below, uint64_t size_bytes);

static inline int store_permanent_error(const struct store *store)
{
    return store->ops->permanent_error ? store->ops->permanent_error(store) : 0;
}

/* Whether even the data that was flushed to this store will be lost when the disk stops. For any thread. */
static inline bool store_is_deleted(const struct store *store)
{
    return store_permanent_error(store) == STORE_DELETED;
}

static inline enum store_pressure store_pressure(const struct store *store)
{
    return store->ops->pressure ? store->ops->pressure(store) : STORE_PRESSURE_NONE;
}

static inline bool store_peek(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    return store->ops->peek && store->ops->peek(store, offset, length, to);
}

/* For any thread. Call it again on each of `below` to walk a stack. */
struct store_status store_get_status(const struct store *store);

/* "none", "slow" or "full". */
const char *store_pressure_name(enum store_pressure pressure);

/* A store's error in words for a person. */
const char *store_error_text(int error);

/*
 * Flush errors: rule 4, kept for every kind of store.
 *
 * A failed flush or a lost connection may have cost changes that had been acknowledged. So either fails the flushes
 * that are under way, and also the flush that covers any change which it may have touched.
 */

/* A store embeds this, zeroed, and leaves the fields to the three functions. */
struct flush_errors {
    uint64_t count;
    int last_error;
    int owed_error; /* for the next flush that is submitted */
    bool changed;   /* a change has completed since the last flush was submitted */
};

/* Call it for each operation as it is submitted. A flush that then has an owed_error will fail, so need not be sent. */
void flush_errors_note_submission(struct flush_errors *errors, struct store_io *io);

/* Ends such an operation, with the answer that it got or with the error that it is owed, and calls its `done`. */
void flush_errors_complete(struct flush_errors *errors, struct store_io *io, int error);

void flush_errors_note_disconnection(struct flush_errors *errors, int error);

/*
 * Slots, for stores that take no vectors. Such a store passes each operation's data through a buffer of 64 slots, and
 * keeps one bit for each slot that is taken.
 */

/* Returns the bits of the first `count` free slots in a row, or 0 if there are none. `count` is from 1 to 63. */
uint64_t slots_find(uint64_t taken, uint64_t count);

static inline unsigned slots_first(uint64_t slots)
{
    return (unsigned)__builtin_ctzll(slots);
}

/* Copies a write's segments to `data`, or fills a read's segments from it. */
void slots_copy(const struct store_io *io, char *data);

/*
 * Sources. A source is a leaf that has been claimed for one server (by source_claim, in stack.h), but is not open.
 *
 * It is descriptors and plain memory, with no thread, so its holder may fork. It may be opened any number of times, by
 * the holder or its children, one after another.
 */

struct source_options {
    const char *text;      /* the STORE as the user wrote it; it outlives the source */
    const char *disk_name; /* optional, and outlives it too: what to tell others who want the store */
    bool read_only;
    bool discard;          /* trims and zeroes may make holes in a file that was preallocated */
    uint64_t create_bytes; /* if not 0, a file that is missing is created */
};

/* A plain value, which the kind fills in and anybody may read. */
struct source {
    struct source_options options;
    const struct source_kind *kind;
    int fd; /* keeps other servers out until its last copy closes; no I/O goes through it */
    bool created;
    uint64_t size_bytes;
    uint32_t sector_bytes; /* the logical sector of a drive or an export; 0 for a store that has none, such as a file */
    char *identity;        /* the canonical path or URI: the same from any folder, and in any run */
    void *state;           /* private to the kind */
};

struct source_kind {
    bool (*recognises)(const char *text);
    /* Fills in the source from `fd` on. If it fails, source_release frees whatever it has set. */
    int (*claim)(struct source *source, struct failure *failure);
    int (*open)(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);
    void (*release)(struct source *source); /* optional: frees `state` */
    /* Writes `state` to a hand-over, or makes it from one. The other fields have been dealt with. */
    void (*hand_over)(struct handover *handover, struct source *source);
};

/*
 * A remote store opens even while it is away, and holds back its operations until those of the previous opener, dead
 * or alive, have ended. The source outlives the store.
 */
int source_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure);

/* Removes a claimed file's name, unless that has since passed to another file. */
void source_remove(const struct source *source);

/* `undo` also removes a file that source_claim created. */
void source_release(struct source *source, bool undo);

/* Synchronous I/O, for the work that is done before a disk is served, such as reading labels or replaying a journal. */

/* How often to ask a store's `fence`. */
#define STORE_FENCE_PERIOD_NS (5 * MILLISECOND_NS)

/* Waits for the store's fence, and gives up after a few seconds. */
int store_await_fence(struct store *store, struct failure *failure);

/* Delivers the stores' completions while a caller waits. It is an event loop, or the simulator. */
struct store_waiter {
    /* Returns 0 once `stop` has been called, or an error once it has given up and closed the stores. */
    int (*run)(struct store_waiter *waiter);
    void (*stop)(struct store_waiter *waiter);
};

struct sync_io {
    struct store *store;
    struct store_io io; /* the caller sets op, offset and length */
    void *buffer;       /* for a read or a write, aligned as the store needs */

    /* Private to sync_io_run_batch. */
    struct iovec segment;
    struct sync_batch *batch;
};

/* Runs up to STORE_MAX_IN_FLIGHT operations at once, and returns the first error once all have ended. */
int sync_io_run_batch(struct store_waiter *waiter, struct sync_io *ios, size_t count);

/* Runs one operation. A read or a write may be longer than the store's max_io_bytes. */
int sync_io_run(struct store_waiter *waiter, struct store *store, enum store_op op, uint64_t offset, uint64_t length,
                void *buffer);

/* A waiter for stores that are open on `loop`. It waits for as long as they take. */
struct loop_waiter {
    struct store_waiter waiter;
    struct loop *loop;
};

struct loop_waiter loop_waiter_of(struct loop *loop);

/*
 * A source that is open for synchronous I/O alone, on a loop of its own, with a limit on every wait. Once it is closed
 * no thread is left, so the caller may fork.
 */
struct sync_store;

int sync_store_open(const struct source *source, uint64_t timeout_ns, struct sync_store **sync,
                    struct failure *failure);

/* Takes NULL too. */
void sync_store_close(struct sync_store *sync);

const struct source *sync_store_source(const struct sync_store *sync);

/* As sync_io_run. After a failure the store may only be closed. */
int sync_store_run(struct sync_store *sync, enum store_op op, uint64_t offset, uint64_t length, void *buffer,
                   struct failure *failure);

/* As sync_io_run_batch, but it sets each `store` itself. After a failure the store may only be closed. */
int sync_store_run_batch(struct sync_store *sync, struct sync_io *ios, size_t count, struct failure *failure);

/*
 * Asks for one extent, whose length is 0 if the store cannot tell. It fails only if the store does not answer in time.
 */
int sync_store_extent(struct sync_store *sync, uint64_t offset, uint64_t length, struct extent *extent,
                      struct failure *failure);

/*
 * The layout: how a disk's bytes are dealt out to its stores, which are its *members*.
 *
 * Pieces of stripe_bytes go to the members in turn. When the smallest is full the rest carry on without it, so the
 * disk is a row of zones, each striped over fewer members than the one before. Any range of the disk is therefore one
 * unbroken range of each member. A single store is the disk itself, to its last byte.
 */

enum { LAYOUT_MAX_MEMBERS = 32 };

struct layout_zone {
    uint64_t disk_start, member_start, member_end;
    uint8_t width;
    uint8_t members[LAYOUT_MAX_MEMBERS]; /* by column */
    uint8_t columns[LAYOUT_MAX_MEMBERS]; /* by member */
};

/* A plain value, which does not change once it is made. */
struct layout {
    uint64_t size_bytes, stripe_bytes;
    unsigned member_count, zone_count;
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS]; /* the part in use: whole pieces */
    struct layout_zone zones[LAYOUT_MAX_MEMBERS];
};

struct place {
    unsigned member;
    uint64_t offset;
    uint64_t run_bytes; /* how far the disk stays on this member from here */
};

/* With several members, stripe_bytes is a multiple of 4096 and no member is smaller than it. */
void layout_init(struct layout *layout, const uint64_t *member_bytes, unsigned count, uint64_t stripe_bytes);

/* The same, from the sizes of open stores. */
void layout_of_stores(struct layout *layout, struct store *const *stores, unsigned count, uint64_t stripe_bytes);

/* These two are inverses, for offsets inside the disk and inside the member. */
struct place layout_locate(const struct layout *layout, uint64_t disk_offset);
uint64_t layout_disk_offset(const struct layout *layout, unsigned member, uint64_t member_offset);

/* How many of the disk's first disk_offset bytes lie on the member. It turns a disk range into a member range. */
uint64_t layout_bytes_before(const struct layout *layout, unsigned member, uint64_t disk_offset);
