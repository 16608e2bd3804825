/*
 * A disk serves requests from its memory and its stores, and is the one interface that every frontend uses.
 *
 * A disk starts no thread and reads no clock. Requests come from any thread, and one that needs no store ends on that
 * thread. All else happens in disk_poll, on the *disk thread*: the one that the disk's stores belong to.
 */
#pragma once

#include "base/base.h"
#include "core/cache/cache.h"

#include "store/compress/compress.h"
#include "store/store.h"

#include <stddef.h>

struct disk;

enum durability { DURABILITY_SAFE, DURABILITY_THROUGH, DURABILITY_DEFERRED };

/* How a disk treats its clients and its stores. All false is a writable cache in `safe` mode. */
struct disk_policy {
    bool export_is_read_only; /* a client's write, zero or trim fails with -EROFS */
    bool store_is_read_only;  /* the stores are opened for reading, and are sent no change and no flush */
    bool is_overlay;          /* the one store is read-only, but the disk is given an overlay on it, which is not */
    bool holds_changes;       /* the overlay takes no writes, so written frames stay dirty for ever */

    bool store_starts_blank; /* the store holds only what this disk has written to it; the rest reads as zeroes */
    bool flushes_are_free;   /* nothing is promised to be durable, so even a sync ends at once */
    bool writes_lazily;      /* data goes to the store only when memory runs short, and never because of its age */
    bool compresses; /* the store is compressed RAM: it shares the disk's memory, and idle data goes there too */
    bool may_fill;   /* that store has no spill file, so writes fail with -ENOSPC once the memory is used up */

    bool writes_through;      /* each write, zero and trim is durable before it is acknowledged */
    bool orders_writes;       /* writes reach the stores in epochs, which needs a journal */
    bool flush_does_not_wait; /* a flush is acknowledged at once; only a sync waits for the stores */
};

/* What the user asked for. */
struct disk_mode {
    enum durability durability;
    bool has_store;  /* the disk is a cache in front of stores; a spill file does not count */
    bool spills;     /* it is a memory disk or an overlay, with a spill file */
    bool compresses; /* it is one of those two, with a compressed store above any spill file */
    bool overlay;    /* its one store is only read */
    bool read_only;
};

/* The one place where settings become a policy. */
struct disk_policy disk_policy_for(struct disk_mode mode);

/* How many bytes of changes a disk with holds_changes can hold in that much memory. */
uint64_t disk_room_for_changes(uint64_t size_bytes, uint64_t memory_bytes);

/* How much a disk with may_fill lets its store hold, in that much memory. */
uint64_t disk_room_for_compressed(uint64_t memory_bytes);

/* The memory in which such a disk never fills, even if nothing compresses. */
uint64_t disk_memory_to_compress(uint64_t size_bytes);

/* What the disk needs from whoever runs it. Each is called from any thread, maybe under the disk's lock. */
struct disk_host {
    uint64_t (*now_ns)(struct disk_host *host);
    /* Asks for a disk_poll soon. */
    void (*wake)(struct disk_host *host);
    /* Optional: a store began to fail with this negative errno, or (0) has caught up again. */
    void (*health_changed)(struct disk_host *host, const struct store *store, int error);
    /* Optional: called before each write to the arena's metadata, which is where the simulator kills the worker. */
    void (*before_arena_store)(struct disk_host *host);
    /*
     * Optional: called just before a commit goes to the journal. Unlike the rest, it is called only on the disk thread
     * and with no lock held. A negative errno holds the commit back, as if the journal had failed with that error.
     */
    int (*before_commit)(struct disk_host *host);
    /* Optional: called before a wait for the writer in a slot, which the simulator's one thread must finish first. */
    void (*before_writer_wait)(struct disk_host *host, unsigned slot);
};

/* Memory that a disk shares with other processes. Its owner embeds it. Both are called under the disk's lock. */
struct outer_limit {
    uint64_t (*room_frames)(struct outer_limit *limit);              /* how many more the disk may take */
    void (*note_frames)(struct outer_limit *limit, uint32_t frames); /* how many it has now */
};

struct disk_config {
    struct disk_host *host;
    struct budget *budget; /* it may be shared with other disks, and outlives the disk */
    int arena_fd;          /* from disk_create_arena; it stays the caller's */
    uint64_t memory_bytes; /* the most data that it may hold; 0 for all that the arena has room for */
    bool wired;            /* allocate and lock that much now */
    struct disk_policy policy;
    enum pageout_policy pageout;
    struct outer_limit *outer_limit; /* optional, with holds_changes or may_fill: a further limit on its changes */
    struct compress_gauge *gauge;    /* if the policy compresses: the store's, and then memory_bytes is for both */
    bool never_reads_ahead;          /* a baseline, which only the simulator chooses */

    struct store *stores[LAYOUT_MAX_MEMBERS]; /* they stay the caller's; with none it is a memory disk */
    unsigned store_count;
    uint64_t stripe_bytes;

    struct store *journal;     /* needed if the policy orders writes; as journal_recover left it */
    uint64_t run_id;           /* with a journal: random, and new for each disk_open */
    uint64_t delay_ns;         /* the age at which dirty data is written */
    uint64_t store_timeout_ns; /* how long a store may keep failing before waiting requests get its error */
    uint64_t max_rate;         /* background write-back to each store, in bytes a second; 0 is no cap */
};

#define DISK_MAX_BYTES (UINT64_C(1) << 52)
#define DISK_MIN_MEMORY_BYTES (UINT64_C(64) << 10)     /* the least that a disk can work in; it is not quick */
#define DISK_MIN_COMPRESSING_BYTES (UINT64_C(1) << 20) /* the same for one that compresses */
#define DISK_MAX_MEMORY_BYTES (UINT64_C(1) << 42)

/* Makes an empty arena for a disk that may hold up to memory_bytes of data. Returns a memfd or a negative errno. */
int disk_create_arena(const char *name, uint64_t size_bytes, uint64_t memory_bytes, struct failure *failure);

/* The size of the disk that the arena belongs to, whether that is open or not. */
uint64_t disk_arena_size(int arena_fd);

/* Whether the disk's journal may hold, or is about to be sent, a commit that the stores lack. */
bool disk_arena_needs_journal(int arena_fd);

/*
 * Serves whatever the arena holds: nothing if it is new, or else all that an earlier worker acknowledged.
 * `result` is set before the first store to the arena, and is NULL after a failure.
 */
int disk_open(const struct disk_config *config, struct disk **result, struct failure *failure);

/*
 * Writes nothing and forgets parked requests; the arena keeps its contents. Close the stores first, so that none of
 * their operations is in flight, and the disk last.
 */
void disk_close(struct disk *disk);

/*
 * Ends the disk while the threads that use it run on. Call it on the disk thread, which must not poll it again. Parked
 * and later requests fail with -ESHUTDOWN, and its memory is credited to the budget. Its frames are unused once the
 * stores are closed and the calls that had begun have returned.
 */
void disk_retire(struct disk *disk);

/* It takes no lock. */
bool disk_is_retired(const struct disk *disk);

/*
 * Does the background work, on the disk thread, and returns when it next wants to run, or NEVER_NS. Call it once after
 * disk_open, then at that time and after each `wake`. The disk submits to its stores nowhere else, and the first call
 * tells it that no I/O of an earlier worker is still in flight.
 */
uint64_t disk_poll(struct disk *disk);

uint64_t disk_size(const struct disk *disk);
bool disk_is_read_only(const struct disk *disk);

/* Any thread may change a disk with these, while it serves. Only disk_grow's change outlasts disk_close. */

void disk_retune(struct disk *disk, uint64_t delay_ns, uint64_t max_rate, uint64_t store_timeout_ns);

/* The budget that the disk was opened with, or that disk_set_memory last gave it. */
uint64_t disk_memory(struct disk *disk);

/* The most that disk_set_memory can give the disk. */
uint64_t disk_memory_ceiling(const struct disk *disk);

/*
 * A larger limit can be used at once. Under a smaller one the disk writes, evicts and frees memory until it fits, and
 * keeps what has nowhere to go. It fails only if wired memory cannot be locked.
 */
int disk_set_memory(struct disk *disk, uint64_t memory_bytes, struct failure *failure);

/*
 * The disk has no store, or one that is already that large, and then both sizes are whole pages. It does nothing if the
 * disk is large enough, and fails only for want of memory.
 */
int disk_grow(struct disk *disk, uint64_t size_bytes, struct failure *failure);

enum disk_op {
    DISK_READ,
    DISK_WRITE,
    DISK_ZERO,     /* needs no memory; a long one goes at about the speed at which the stores can zero */
    DISK_TRIM,     /* a zero, except that a store which cannot zero cheaply may later show other bytes there */
    DISK_FLUSH,    /* what the durability mode promises; offset and length are ignored */
    DISK_SYNC,     /* all that was acknowledged before it is durable and drained (store.h), in any mode */
    DISK_PREFETCH, /* brings the range into the cache, as far as it fits */
    DISK_EXTENTS,  /* describes the range from its start: at least one byte, and no more than was asked */
    DISK_RESET,    /* an overlay forgets every change, in one step; offset and length are ignored */
};

enum {
    DISK_FUA = 1,     /* write, zero, trim: a flush follows before it is acknowledged */
    DISK_NO_HOLE = 2, /* zero: the store stays allocated */
    DISK_BULK = 4,    /* read, write: the disk thread does most of it, to keep the caller's thread free */
    DISK_FAST = 8, /* zero: fail with -EOPNOTSUPP, and change nothing, if the stores might take as long as to write */
    /* prefetch: yield to clients at the stores, and evict nothing; it fails with -ENOBUFS when memory is full */
    DISK_BACKGROUND = 16,
    DISK_HOT = 32, /* prefetch: the pages are known to be reused, so they join the working set */
};

/*
 * Any offset, length and alignment inside the disk. Errors: -EINVAL outside the disk, -EROFS, -ENOSPC from a memory
 * disk at its budget, or a store's own. A write that fails may have changed any part of its range.
 */
struct disk_request {
    enum disk_op op;
    unsigned flags;
    uint64_t offset, length;
    const struct iovec *segments; /* read, write: at least `length` bytes, which stay put until the request ends */
    struct extent *extents;       /* extents: room for extent_room of them, at least one */
    uint32_t extent_room;
    struct reader_guesses *guesses; /* optional, for a read: the calling thread's, for reader_copy_guessing */
    void (*done)(struct disk_request *request);

    int error; /* the result: 0 or a negative errno */
    uint32_t extent_count;

    struct disk_progress { /* the disk's own; disk_submit resets it */
        TAILQ_ENTRY(disk_request) link;
        uint64_t began_ns, done_bytes;
        uint64_t segment_start;              /* how many bytes of the request come before `segment` */
        uint64_t ticket_ns;                  /* of the flush or the drain that it waits for */
        uint64_t failing_since_ns, retry_ns; /* while the read that it needs keeps failing */
        uint64_t uncached_end;               /* extents: up to this offset, only the stores can answer */
        uint64_t zeroed_pages;
        uint64_t old_page_end; /* one more than the page whose old bytes it awaits for a snapshot; or 0 */
        uint64_t resets;       /* arena_resets when it began */
        uint32_t segment, extent_steps;
        bool missed;          /* it has waited for a store */
        bool advised;         /* read-ahead has been told of it */
        bool passed_throttle; /* for the page that it is about to write */
    } progress;
};

/*
 * Returns true if the request has ended; `done` is then not called. Otherwise it is parked, and `done` is called once,
 * from disk_poll on the disk thread with no lock held, perhaps before this returns. Never blocks on a store.
 */
bool disk_submit(struct disk *disk, struct disk_request *request);

/*
 * Writes as much of the start of the range as needs no lock, and returns how many bytes that was. The caller submits
 * the rest as a write of its own. This never waits, is no cancellation point, and is left out of the disk's latencies.
 */
uint64_t disk_overwrite(struct disk *disk, const void *bytes, uint64_t length, uint64_t offset);

/*
 * While writes are held, every write, zero and trim parks where it is, unacknowledged. A stop holds them and then
 * syncs; if the sync fails it lets them go, and clients have seen only a pause.
 */
void disk_hold_writes(struct disk *disk, bool hold);

struct snapshot;

enum { DISK_MAX_SNAPSHOTS = 256 };

/*
 * From now on, the disk keeps each page for the snapshot before it changes that page. So this call is the moment of a
 * new snapshot. A new worker adds those of the last before it takes any request. The snapshot stays the caller's.
 */
void disk_add_snapshot(struct disk *disk, struct snapshot *snapshot);
void disk_remove_snapshot(struct disk *disk, const struct snapshot *snapshot);

/*
 * Reading without a copy, for the length of one non-blocking system call. A pinned frame's bytes do not change.
 * The caller sets the arrays and `room`; each 4 KiB page takes at most one entry of each array.
 */
struct disk_pins {
    struct iovec *segments;
    uint32_t *frames;
    uint32_t segment_count, frame_count, room;
};

/*
 * Appends the longest start of the range that is cached and fits, and returns its length, which may be 0: use
 * DISK_READ for the rest. The range is inside the disk. Between calls the caller may append segments of its own.
 */
size_t disk_pin(struct disk *disk, uint64_t offset, size_t length, struct disk_pins *pins);

/*
 * A hint that reads at these offsets, which may be anything, are about to come. Their lookups then wait for memory
 * together instead of one after another. It takes no lock.
 */
void disk_expect_reads(struct disk *disk, const uint64_t *offsets, size_t count);

/* Neighbouring pages that are cached, and equally hot. */
struct cached_run {
    struct span pages;
    enum heat heat;
};

/*
 * Describes the cached pages from `*page` on, in order, in at most `room` runs, and returns how many it wrote. It holds
 * the lock only briefly, so it may write none. It moves `*page` on, to the disk's end or beyond once all are described.
 */
size_t disk_list_cached(struct disk *disk, uint64_t *page, struct cached_run *runs, size_t room);

/* Releases every frame, and sets both counts to 0. */
void disk_unpin(struct disk *disk, struct disk_pins *pins);

struct reference_map;

/*
 * For mapped clients, which read the arena themselves from other processes. Counts the uses and hits in a client's map,
 * and clears them. The map may hold anything.
 */
void disk_fold_references(struct disk *disk, struct reference_map *map);

/* Soon gives back any holes that mapped clients have allocated by touching them. It is cheap when there are none. */
void disk_sweep_holes(struct disk *disk);

/* The traffic and the health of one store, or of the journal. */
struct disk_store_stats {
    uint64_t in_flight_bytes, window_bytes;
    uint64_t bytes_per_second, latency_ns; /* measured on writes; 0 until then */
    uint64_t read_bytes, written_bytes, reads, writes, flushes, errors;
    int error; /* why it is failing, as a negative errno; 0 when it is healthy */
    uint64_t failing_ns;
};

struct disk_stats {
    uint64_t size_bytes, memory_bytes, resident_bytes; /* the last two count a compressed store too */
    uint64_t raw_bytes;                                /* the frames alone */
    uint64_t available_bytes;                          /* what it could hold now, without taking from another disk */
    uint64_t dirty_bytes;                              /* data that is not yet durable; 0 for a memory disk */
    uint64_t own_bytes;       /* of an overlay, or a disk that compresses: the changes that only frames hold */
    uint64_t writing_ns;      /* how long the stores should take for dirty_bytes; NEVER_NS until that is measured */
    uint64_t zeroing_bytes;   /* zeroes and trims that are not yet durable */
    uint64_t zeroing_ns;      /* how long the stores should take for what they have yet to be given of those */
    uint64_t in_flight_bytes; /* writes */
    uint64_t oldest_dirty_ns; /* an age */
    uint64_t dirty_low_bytes, dirty_high_bytes, dirty_throttle_bytes, dirty_limit_bytes;
    uint64_t hit_bytes, miss_bytes, written_bytes; /* by clients, since disk_open; what was read ahead is a miss */
    uint64_t recent_hit_bytes, recent_miss_bytes;  /* in the last 10 to 15 seconds */
    unsigned store_count;
    struct disk_store_stats stores[LAYOUT_MAX_MEMBERS];

    bool has_journal;
    const struct store *journal_store;
    struct disk_store_stats journal;
    uint64_t behind_ns;         /* how far back a power cut now would take the disk */
    uint64_t unjournaled_bytes; /* of dirty_bytes: what must first be written to the journal too */
};

/* A retired disk leaves the figures of its stores and of write-back at zero. */
void disk_get_stats(struct disk *disk, struct disk_stats *stats);

/* How near a disk with may_fill is to refusing writes, from 0 to 1, as of its last poll. It takes no lock. */
double disk_fill_ratio(const struct disk *disk);

/* From here on, the log and the status warn that memory is running out. */
#define NEARLY_FULL_RATIO 0.9

enum latency_kind { LATENCY_READ, LATENCY_WRITE, LATENCY_FLUSH, LATENCY_KINDS };

struct latency_summary {
    uint64_t count, total_ns; /* since disk_open */
    uint64_t recent_count;    /* this and the rest cover the last 30 to 60 seconds */
    uint64_t p50_ns, p99_ns, p999_ns;
};

/* How long requests of one kind take inside the disk. It takes no lock. */
struct latency_summary disk_get_latency(struct disk *disk, enum latency_kind kind);

/* For tests: checks every structure against every other. Returns NULL, or the rule that is broken. */
const char *disk_check(struct disk *disk);

/* For tests: how many frames are pinned by readers and by writes in flight. */
uint32_t disk_pinned_frames(struct disk *disk);

/* For the simulator, which has one thread and so needs no lock: the disk's parts. A memory disk has no write-back. */
struct writeback;
struct cache *disk_cache(struct disk *disk);
struct writeback *disk_writeback(struct disk *disk);
