/*
 * The inside of a disk, for the files of this folder. Each calls only those below it:
 *
 *   disk.c                       opening, retiring and closing; statistics
 *   poll.c                       the disk thread's round
 *   submit.c                     running a request, a slice at a time
 *   reset.c                      making an overlay forget its changes
 *   read.c, write.c, extents.c   one slice of each kind of request
 *   compression.c                the memory of a disk over a compressed store, and its idle frames
 *   snapshots.c, outer_limit.c   keeping old pages for snapshots; the memory of a clone
 *   fill.c                       reading from the stores
 *   readahead.c, read_pacer.c    what to read before it is asked for, and how much of that at a time
 *   request.c, meters.c          the lock, parking and ending; latencies and hits
 *   writers.c                    copying a write's bytes without the lock
 *
 * Everything here needs the disk's lock, unless it says otherwise.
 */
#pragma once

#include "core/disk/disk.h"
#include "core/disk/meters.h"
#include "core/disk/read_pacer.h"
#include "core/disk/readahead.h"
#include "core/disk/writers.h"
#include "core/snapshot/snapshot.h"
#include "core/writeback/writeback.h"

#include <pthread.h>

enum {
    /* A request lets go of the lock after this many pages, so that a large one delays others by microseconds. */
    SLICE_PAGES = CLAIM_PAGES,
    /* The same for index lookups, when a range is searched for frames. */
    SLICE_LOOKUPS = 32768,
    FILL_SLOTS = 64,
    FILL_PAGES = 32, /* of a buffer, of which there are as many as slots: 8 MiB; only read-ahead takes several */
    EXTENT_QUERIES = 4,
};

TAILQ_HEAD(request_queue, disk_request);

/* What a parked request waits for. Those that wait for a certain fill or extent query are kept there instead. */
enum wait {
    WAIT_TURN,     /* nothing but the lock */
    WAIT_ROOM,     /* a frame to write to */
    WAIT_RECORD,   /* write-back to admit another range record */
    WAIT_THROTTLE, /* write-back to admit more dirty memory; first come, first served */
    WAIT_FILLER,   /* a free slot for a fill, and a frame for it */
    WAIT_LULL,     /* the same for DISK_BACKGROUND, and a store that has time to spare */
    WAIT_RETRY,    /* the end of the pause after a failed read */
    WAIT_QUERY,    /* a free extent query */
    WAIT_RELEASE,  /* the end of disk_hold_writes */
    WAIT_RESET,    /* the end of a reset */
    WAIT_DURABLE,  /* all before its ticket to be durable; in the order of tickets */
    WAIT_DRAINED,  /* a drain that was sent after its ticket; in the order of tickets */
    WAIT_KINDS,
};

/* How one slice of a request came out. */
enum step {
    STEP_ENDED,  /* `error` is the result */
    STEP_PARKED, /* it is on a queue */
    STEP_AGAIN,  /* there is more to do */
};

/* One read from a store. */
struct fill {
    struct queued_io queued_io;
    struct disk *disk;
    uint64_t buffers; /* its bits of taken_buffers */
    struct iovec buffer;
    struct span pages;
    unsigned member;
    struct paced_read read;
    struct request_queue waiters;
};

/* How the reads from one store have gone. */
struct read_record {
    uint64_t reads, bytes, errors;
    int error; /* of the latest read */
    uint64_t failing_since_ns, failed_ns;
    struct read_pacer pacer;
};

struct fills {
    char *buffers;
    uint64_t busy;            /* a bit for each slot */
    uint64_t taken_buffers;   /* and for each buffer */
    uint32_t frames;          /* that the busy slots have marked */
    uint64_t next_timeout_ns; /* overdue fills fail their waiters no sooner than this */
    struct fill slots[FILL_SLOTS];
    struct read_record members[LAYOUT_MAX_MEMBERS];
};

/* Asks the stores about one stretch of a DISK_EXTENTS request. */
struct extent_query {
    struct queued_io queued_io;
    struct disk *disk;            /* NULL while the query is free */
    struct disk_request *request; /* NULL once the request has stopped waiting for it */
    unsigned member;              /* the one that is being asked */
    struct member_extent {
        uint64_t end; /* an offset in the member */
        unsigned flags;
    } answers[LAYOUT_MAX_MEMBERS]; /* each member's latest, for this request */
};

/* How far this worker has come with a reset. It is zeroed between resets. */
struct reset {
    uint64_t next_page; /* the frames before it have been dropped */
    bool is_reverting;  /* `revert` is in flight */
    struct queued_io revert;
};

/* In the order of their moments. */
struct snapshots {
    unsigned count;
    struct snapshot *all[DISK_MAX_SNAPSHOTS];
};

struct compression_state {
    uint64_t usable_bytes;     /* the memory that the frames and the store share now */
    uint64_t pass_began_ns;    /* of the latest pass of aging */
    uint32_t next_frame;       /* of that pass; 0 between passes */
    uint32_t rewritten_frames; /* clean frames that have been dirtied again since that pass began */
    bool has_hot_writes;       /* so many were that it does not pay to compress early */
    _Atomic double fill_ratio; /* it is read without the lock */
};

struct disk {
    /* These are read without the lock, apart from the layout and what disk_retune changes in `config`. */
    struct disk_config config;
    struct cache *cache;
    struct writeback *writeback; /* NULL for a memory disk */
    /* How a fill or an extent query that has ended hands a waiting request back. It is request_resume. */
    void (*resume)(struct disk *disk, struct disk_request *request, uint64_t now_ns);
    struct layout layout;

    atomic_bool is_retired; /* set under the lock, and read without */
    struct hits hits;
    struct latency latency; /* needs no lock */
    struct writers writers;

    _Alignas(64) pthread_mutex_t lock;
    bool wants_poll;        /* something done under the lock needs the disk thread */
    bool poll_is_requested; /* the host has been asked to wake it, so need not be asked again */
    bool holds_writes;
    uint32_t available_frames; /* how many the disk could hold now */
    uint64_t written_bytes;
    uint64_t release_ns;                 /* when to give free frames back */
    const struct disk_request *admitted; /* the throttled writer whose turn it is */
    struct claim *claim;                 /* of the writer that holds the lock, if it will copy after it lets go */
    struct request_queue waiting[WAIT_KINDS];
    struct request_queue ended; /* their `done` is called once the lock is released */

    struct store_queue store_queue;
    struct fills fills;
    struct readahead readahead;
    struct extent_query queries[EXTENT_QUERIES];
    struct reset reset;
    uint32_t outer_frames; /* what it has told config.outer_limit that it has */
    struct snapshots snapshots;
    struct compression_state compression;
};

static inline bool disk_has_store(const struct disk *disk)
{
    return disk->config.store_count;
}

static inline bool disk_is_resetting(const struct disk *disk)
{
    return cache_resets(disk->cache) & 1;
}

static inline uint64_t disk_now_ns(const struct disk *disk)
{
    return disk->config.host->now_ns(disk->config.host);
}

static inline void disk_report_health(void *disk, const struct store *store, int error)
{
    struct disk_host *host = ((struct disk *)disk)->config.host;
    if (host->health_changed)
        host->health_changed(host, store, error);
}

/* The part of a range of bytes that lies in its first page. */
struct fragment {
    uint64_t page;
    uint32_t within, length;
};

static inline struct fragment fragment_at(uint64_t offset, uint64_t length)
{
    uint32_t within = offset % FRAME_BYTES;
    return (struct fragment){offset / FRAME_BYTES, within, (uint32_t)MIN(length, FRAME_BYTES - within)};
}

static inline uint64_t request_position(const struct disk_request *request)
{
    return request->offset + request->progress.done_bytes;
}

static inline struct span request_pages(const struct disk_request *request)
{
    return (struct span){request->offset / FRAME_BYTES, divide_up(request->offset + request->length, FRAME_BYTES)};
}

/* The next fragment that the request has to do. */
static inline struct fragment request_fragment(const struct disk_request *request)
{
    return fragment_at(request_position(request), request->length - request->progress.done_bytes);
}

static inline bool request_is_through(const struct disk_request *request)
{
    return request->progress.done_bytes == request->length;
}

/* Returns LATENCY_KINDS for a request that is not timed. */
static inline enum latency_kind request_latency_kind(const struct disk_request *request)
{
    if (request->op == DISK_READ)
        return LATENCY_READ;
    if (request->op == DISK_WRITE)
        return LATENCY_WRITE;
    return request->op == DISK_FLUSH ? LATENCY_FLUSH : LATENCY_KINDS;
}

/* ---- request.c ---- */

/* Also waits until no write is unfinished. */
void disk_lock(struct disk *disk);

/* Takes the lock without that wait, by rule 3 of writers.h. */
void disk_lock_as_writer(struct disk *disk);

/* Also wakes the disk thread, if what was done under the lock needs it. */
void disk_unlock(struct disk *disk);

/* Keeps the recent counts of hits in step with the clock. Call it without the lock, now and then while clients read. */
void disk_age_hits(struct disk *disk, uint64_t now_ns);

/* Arranges for free frames to go back to the system shortly. */
void disk_release_soon(struct disk *disk, uint64_t now_ns);

/* These two return the step for their caller to return. */
enum step request_park(struct disk *disk, struct disk_request *request, enum wait wait);
enum step request_fail(struct disk_request *request, int error);

/* On the disk thread: ends a request that was parked, or all those of a queue. */
void request_end(struct disk *disk, struct disk_request *request, int error);
void request_end_all(struct disk *disk, struct request_queue *queue, int error);

/* Returns NULL if the queue is empty. */
struct disk_request *request_pop(struct request_queue *queue);

/* What is left of the segment that holds the request's next byte. It needs no lock. */
struct iovec request_rest_of_segment(struct disk_request *request);

/* Where the request's next bytes are, or NULL if they are not in one segment. These three need no lock. */
void *request_bytes(struct disk_request *request, uint32_t length);
void request_gather(struct disk_request *request, void *to, uint32_t length);
void request_scatter(struct disk_request *request, const void *from, uint32_t length);

/* ---- fill.c ---- */

int fills_open(struct fills *fills);
void fills_close(struct fills *fills);

/* Starts fills for the pages that need one, as far as there is room. Returns the page that it reached. */
uint64_t fill_pages(struct disk *disk, struct span pages, enum fill_purpose purpose, uint64_t now_ns);

/* Parks the request until the page, which needs a fill, has had one. */
enum step fill_await(struct disk *disk, struct disk_request *request, uint64_t page, uint64_t now_ns);

/* The same for a background request, which also starts fills for the rest of `pages`. It fails if memory is full. */
enum step fill_await_in_background(struct disk *disk, struct disk_request *request, struct span pages, uint64_t now_ns);

/* Says that a read which belongs to no stream has missed this page, so that read-ahead yields at the page's store. */
void fill_saw_lone_miss(struct disk *disk, uint64_t page, uint64_t now_ns);

/* Starts a fill for a dirty frame, if it has none and a slot is free. */
void fill_for_writeback(struct disk *disk, uint32_t frame, uint64_t now_ns);

/* Fails the requests that wait on a store that has stopped answering. Returns when to look again. */
uint64_t fills_watch(struct disk *disk, uint64_t now_ns);

/* ---- snapshots.c ---- */

/* Whether the page must be kept for a snapshot before it changes. It needs either the lock or an admitted slot. */
bool snapshots_lack_page(const struct disk *disk, uint64_t page);

/* Keeps the page of the request's next fragment, and returns STEP_AGAIN; or parks the request. */
enum step snapshots_keep_for_write(struct disk *disk, struct disk_request *request, uint64_t now_ns);

/*
 * The same for the first of the pages, and as many more as it can: it cuts `pages` down to those. If the request
 * `leaves_zeroes` for sure, a page that is zeroes already needs no keeping.
 */
enum step snapshots_keep_for_zero(struct disk *disk, struct disk_request *request, struct span *pages,
                                  bool leaves_zeroes, uint64_t now_ns);

/*
 * For a parked request that is about to end with an error. If it was only waiting to read a page for snapshots, this
 * fails those instead, lets the request go on, and returns true.
 */
bool snapshots_give_way(struct disk *disk, struct disk_request *request, int error);

void snapshots_fail_all(struct disk *disk, int error);

/* ---- outer_limit.c ---- */

/* How many frames' worth the disk could have in all. */
uint64_t outer_limit_most_frames(struct disk *disk);

/* Whether the disk may have one more dirty frame. */
bool outer_limit_admits_frame(struct disk *disk);

/* On the disk thread of a disk that has such a limit. Returns whether it could do more at once. */
bool outer_limit_give_back(struct disk *disk);

/* ---- compression.c, for a disk whose policy compresses ---- */

/* Sets the limits of the cache and of the store. Returns the frames that write-back is to set its marks by. */
uint32_t compression_divide_memory(struct disk *disk);

/* With may_fill: whether a write to this page must be refused for want of memory. */
bool compression_is_full(struct disk *disk, uint64_t page);

/* See disk_fill_ratio. */
double compression_fill_ratio(const struct disk *disk);

/* Sends idle frames to the laundry, or evicts them. Returns when to do more. */
uint64_t compression_age_frames(struct disk *disk, uint64_t now_ns);

/* ---- read.c, write.c and extents.c ---- */

/* One slice of each kind of request. */
enum step read_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step write_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step zero_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step extents_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);

/*
 * Claims as many of the write's next pages as are overwrites, and counts them as done. Returns whether there were any.
 * It needs either the lock or an admitted slot.
 */
bool write_claim_overwrites(struct disk *disk, struct disk_request *request, struct claim *claim);

/* Reads as far as it can without the lock. */
void read_unlocked(struct disk *disk, struct disk_request *request);

/* Takes the page's live frame away. Returns the stamp that whatever replaces it must inherit, or NEVER_NS. */
uint64_t discard_frame(struct disk *disk, uint32_t frame, uint64_t now_ns);

/* Whether a zero or a trim may add a range record now. */
bool zero_may_go_on(const struct disk *disk, const struct disk_request *request, uint64_t now_ns);

/* Stops waiting for extent queries that a store has not answered in time. Returns when to look again. */
uint64_t extents_watch(struct disk *disk, uint64_t now_ns);

/* ---- reset.c ---- */

/* The one slice of a DISK_RESET. No reset is under way. */
enum step reset_step(struct disk *disk, struct disk_request *request);

/* On the disk thread: goes on with a reset, if one is under way. Returns when to do more. */
uint64_t reset_run(struct disk *disk, uint64_t now_ns);

/* ---- submit.c ---- */

/* Whether the request is a write that ends with its last copy, and so can copy without the lock. It needs no lock. */
bool request_may_claim(const struct disk *disk, const struct disk_request *request);

/*
 * Without the lock: runs one slice of such a write, all but the copy. Whatever the result, the caller then finishes the
 * claim. It is apart from disk_submit so that the simulator can put other work between those steps.
 */
enum step request_claim(struct disk *disk, struct disk_request *request, struct claim *claim, unsigned preferred_slot);

/* On the disk thread: runs a slice of a request that has been taken off its queue, and then parks or ends it. */
void request_resume(struct disk *disk, struct disk_request *request, uint64_t now_ns);

/* On the disk thread: moves on the requests whose flush or drain has been honoured. */
void request_settle_tickets(struct disk *disk, uint64_t now_ns);

/* ---- poll.c ---- */

/* Learns from the budget how much memory the disk may use, and returns how many frames it may keep. */
uint32_t disk_review_memory(struct disk *disk, uint64_t now_ns);
