/* The inside of a disk, for the files of this folder. All of it is under `lock` unless it says otherwise. */
#pragma once

#include "core/disk/disk.h"
#include "core/disk/fill.h"
#include "core/writeback/writeback.h"

#include <pthread.h>

enum {
    /* A request lets go of the lock after this many pages, so that a large one delays others by microseconds. */
    SLICE_PAGES = 64,
    /* The same for index lookups, when a range is searched for frames. */
    SLICE_LOOKUPS = 32768,
    EXTENT_QUERIES = 4,
};

/* What a parked request waits for. */
enum wait {
    WAIT_TURN,     /* nothing but the lock */
    WAIT_ROOM,     /* a frame to write to */
    WAIT_RECORD,   /* leave to add a range record */
    WAIT_THROTTLE, /* leave to dirty more memory; first come, first served */
    WAIT_FILLER,   /* a fill, and a frame for it */
    WAIT_RETRY,    /* the end of the pause after a failed read */
    WAIT_QUERY,    /* an extent query */
    WAIT_RELEASE,  /* the end of disk_hold_writes */
    WAIT_DURABLE,  /* its ticket; in the order of tickets */
    WAIT_KINDS,
};

enum step {
    STEP_ENDED,  /* `error` is the result */
    STEP_PARKED, /* it is on a queue */
    STEP_AGAIN,  /* it has done a slice */
};

struct extent_query {
    struct queued_io queued_io;
    struct disk *disk; /* NULL while the query is free */
    struct disk_request *request;
    unsigned member; /* the one that is being asked */
    struct member_extent {
        uint64_t end; /* an offset in the member */
        unsigned flags;
    } answers[LAYOUT_MAX_MEMBERS]; /* each member's latest, for this request */
};

struct disk {
    struct disk_config config; /* this and the layout never change */
    struct layout layout;
    atomic_bool is_retired; /* set under the lock, and read without */
    struct hits hits;
    struct latency latency; /* needs no lock */

    _Alignas(64) pthread_mutex_t lock;
    struct cache cache;
    struct writeback writeback;
    struct store_queue store_queue;
    struct fills fills;
    struct readahead readahead;
    struct extent_query queries[EXTENT_QUERIES];

    struct request_queue waiting[WAIT_KINDS], ended;
    const struct disk_request *admitted; /* the throttled writer whose turn it is */
    bool holds_writes;
    bool wants_poll, poll_is_requested;
    uint64_t release_ns; /* when to give free frames back */
    uint32_t reach_frames;
    uint64_t written_bytes;
};

static inline bool disk_has_store(const struct disk *disk)
{
    return disk->config.store_count;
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

/* Whether a store's file has been deleted, so that not even what was flushed to it is durable. */
bool disk_has_deleted_store(const struct disk *disk);

void disk_lock(struct disk *disk);
/* Also wakes the home thread, if what was done under the lock needs it. */
void disk_unlock(struct disk *disk);

/* Without the lock, now and then while clients read: keeps the recent counts of hits in step with the clock. */
void disk_age_hits(struct disk *disk, uint64_t now_ns);

/* Free frames will go back to the system shortly. */
void disk_release_soon(struct disk *disk, uint64_t now_ns);
/* Learns from the budget how much memory the disk may use, and returns how many frames it may keep. */
uint32_t disk_review_memory(struct disk *disk, uint64_t now_ns);
/* Reviews, and gives back what is owed or due. Returns when to do so again, if that is not release_ns. */
uint64_t disk_manage_memory(struct disk *disk, uint64_t now_ns);

enum step request_park(struct disk *disk, struct disk_request *request, enum wait wait);
enum step request_fail(struct disk_request *request, int error);
void request_end(struct disk *disk, struct disk_request *request, int error);
void request_end_all(struct disk *disk, struct request_queue *queue, int error);
struct disk_request *request_pop(struct request_queue *queue);

/* The request's next bytes: where they are, or NULL if they are not in one segment. */
void *request_bytes(struct disk_request *request, uint32_t length);
void request_gather(struct disk_request *request, void *to, uint32_t length);
void request_scatter(struct disk_request *request, const void *from, uint32_t length);

/* The part of a request's remainder that lies in one page. */
struct piece {
    uint64_t page;
    uint32_t within, length;
};

static inline struct piece piece_at(uint64_t offset, uint64_t length)
{
    uint32_t within = offset % FRAME_BYTES;
    return (struct piece){offset / FRAME_BYTES, within, (uint32_t)MIN(length, FRAME_BYTES - within)};
}

static inline uint64_t request_position(const struct disk_request *request)
{
    return request->offset + request->progress.done_bytes;
}

static inline struct span request_pages(const struct disk_request *request)
{
    return (struct span){request->offset / FRAME_BYTES, divide_up(request->offset + request->length, FRAME_BYTES)};
}

static inline struct piece request_piece(const struct disk_request *request)
{
    return piece_at(request_position(request), request->length - request->progress.done_bytes);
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

/* On the home thread: runs a slice of a request that has been taken off its queue, or ends it. */
void request_resume(struct disk *disk, struct disk_request *request, uint64_t now_ns);

/* One slice of each kind of request. */
enum step read_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step write_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step zero_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);
enum step extents_step(struct disk *disk, struct disk_request *request, uint64_t now_ns);

/* Whether a zero or a trim may add a range record now. */
bool zero_may_go_on(const struct disk *disk, const struct disk_request *request, uint64_t now_ns);

/* Parks the request until the page, which needs a fill, has had one. */
enum step fill_await(struct disk *disk, struct disk_request *request, uint64_t page, uint64_t now_ns);

/* Reads as far as it can without the lock. */
void read_unlocked(struct disk *disk, struct disk_request *request);

/* Writes the request's next piece from `bytes`. STEP_AGAIN means that it did. */
enum step write_piece(struct disk *disk, struct disk_request *request, const void *bytes, uint64_t now_ns);

/* Takes the page's live frame away. Returns the stamp that whatever replaces it must inherit, or NEVER_NS. */
uint64_t write_discard_frame(struct disk *disk, uint32_t frame, uint64_t now_ns);

/* Stops waiting for extent queries that a store has not answered in time. Returns when to look again. */
uint64_t extents_watch(struct disk *disk, uint64_t now_ns);
