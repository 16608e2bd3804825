/*
 * One store's pipeline, inside write-back. Frames and range records pass through the same stages:
 *
 *   UNSENT --> WRITING --> WRITTEN --> FLUSHING --> durable
 *      ^----------+-----------+-----------'   after any failure of the store
 *      '------ SUSPECT <-- the operation that failed
 *
 * What failed is set aside until the rest has had a chance to become durable, so one bad sector holds only itself back.
 *
 * Each write has a *stamp*: a time, made unique. What a flush waits for is that no stage holds a stamp before its own.
 * A stamp travels with the operation, not the frame, so a page that is written again cannot hold an earlier flush up.
 */
#pragma once

#include "core/cache/cache.h"
#include "core/writeback/zeroing.h"
#include "store/pacing/pacing.h"

enum stage { STAGE_NONE, STAGE_UNSENT, STAGE_WRITING, STAGE_WRITTEN, STAGE_FLUSHING, STAGE_SUSPECT };

enum {
    DEVICE_TRANSFERS = 64,
    /* The oldest frames are sorted this many at a time: more saves seeks, fewer keeps closer to the order of age. */
    SWEEP_PAGES = 2048,
    NO_RANGE = RANGE_SLOTS,
};

/* A write of neighbouring frames, or a piece of a range record. */
struct transfer {
    struct queued_io queued_io;
    struct device *device;
    uint64_t oldest_ns;
    bool doomed; /* the store failed while this was in flight, so its success proves nothing */
    uint32_t range, frame_count;
    uint32_t frames[STORE_MAX_SEGMENTS];
    struct iovec segments[STORE_MAX_SEGMENTS];
};

/* One device's part of a range record. It is UNSENT until every piece has completed. */
struct range_part {
    struct span bytes;
    uint64_t sent_to, oldest_ns;
    uint32_t in_flight;
    enum stage stage;
    bool is_suspect;
};

struct device {
    struct writeback *writeback;
    struct store *store;
    unsigned member;

    struct frame_list unsent, written, flushing, suspect; /* `unsent` is in the order of its stamps */
    uint32_t writing_frames, written_ranges;
    uint64_t written_oldest_ns, flushing_oldest_ns, suspect_oldest_ns; /* stamps, or NEVER_NS when the stage is empty */
    uint64_t flush_due_ns, usual_flush_ns;
    struct queued_io flush;
    bool flush_in_flight;

    struct pacer pacer;
    bool range_goes_first;
    bool refuses[RANGE_KINDS];
    struct zeroing_meter zeroing_meters[RANGE_KINDS];
    uint64_t last_piece_ended_ns;

    struct health health; /* it recovers once all that a failure undid is durable */
    uint64_t redo_through_ns;
    bool flushed_since_failure;
    bool data_found_no_room; /* the latest failure was that, and not one of a range record or of its flush */
    unsigned narrowing;      /* writes are halved this many times, to close in on what fails */

    uint64_t writes, written_bytes, flushes;

    uint32_t sweep_count, sweep_next;
    bool sweep_is_laundry, sweep_was_useful;
    uint64_t sweep[SWEEP_PAGES]; /* pages of the member, ascending */
    struct span run_pages;       /* from the sweep's last choice to the end of the last write */

    struct range_part ranges[RANGE_SLOTS];
    uint64_t busy_transfers; /* a bit for each */
    struct transfer transfers[DEVICE_TRANSFERS];
};

#define FOR_EACH_BUSY_TRANSFER(index, device)                                                                          \
    for (uint64_t rest = (device)->busy_transfers, (index); rest && ((index) = (uint64_t)__builtin_ctzll(rest), true); \
         rest &= rest - 1)

void device_init(struct device *device, struct writeback *writeback, struct store *store, unsigned member);

/* Whether the store fails only for lack of room, so that zeroes and trims may well succeed, and make some. */
static inline bool device_is_full(const struct device *device)
{
    return device->health.error && device->data_found_no_room;
}

/* The oldest stamp that is unsent or being written, and the oldest in any stage; NEVER_NS if there is none. */
uint64_t device_oldest_unwritten_ns(const struct device *device);
uint64_t device_oldest_ns(const struct device *device);

/* Whether a write to these bytes of the member must wait: for one in flight, or for an earlier range record. */
bool device_is_blocked(const struct device *device, struct span bytes, uint64_t sequence);

/* The caller fills in the transfer's operation and contents, and then sends it. A transfer is free. */
struct transfer *device_begin_transfer(struct device *device);
void device_send(struct transfer *transfer, uint64_t now_ns);

/* Sends a store flush if one is worth it. Returns when to ask again. */
uint64_t device_flush(struct device *device, uint64_t now_ns);

/*
 * Whether to hold writes back for the flush in flight. An I/O scheduler may serve a stream of writes before a file
 * system's commit for as long as the stream lasts, and meanwhile no frame becomes clean and writers run into the limit.
 */
bool device_flush_is_overdue(const struct device *device, uint64_t now_ns);

/* What was set aside after a failure becomes unsent again. Returns whether there was any. */
bool device_retry_suspects(struct device *device, uint64_t now_ns);

/* A frame could not be completed from the store, so it cannot be written yet. */
void device_fail_to_read(struct device *device, int error, uint64_t now_ns);

/* Notices a store that has stopped answering, or has caught up. Returns when to ask again. */
uint64_t device_watch(struct device *device, uint64_t now_ns);
