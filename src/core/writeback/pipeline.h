/*
 * A pipeline is the write-back to one store. Frames and range records pass through the same stages:
 *
 *   UNSENT --> WRITING --> WRITTEN --> FLUSHING --> durable
 *      ^----------+-----------+-----------'   after any failure of the store
 *      '------ SUSPECT <-- the operation that failed
 *
 * What failed is set aside until the rest has had a chance to become durable, so one bad sector holds only itself back.
 *
 * A flush waits until no stage holds a stamp before its ticket. Once a write is sent, its stamp travels with the
 * operation and not with the frame, so a page that is written again cannot hold an earlier flush up.
 */
#pragma once

#include "core/writeback/writeback.h"

enum stage { STAGE_NONE, STAGE_UNSENT, STAGE_WRITING, STAGE_WRITTEN, STAGE_FLUSHING, STAGE_SUSPECT };

enum {
    PIPELINE_TRANSFERS = 64,
    /* The oldest frames are sorted this many at a time: more saves seeks, fewer keeps closer to the order of age. */
    SWEEP_PAGES = 2048,
};

/* A write of neighbouring frames, or a fragment of a range record. */
struct transfer {
    struct queued_io queued_io;
    struct pipeline *pipeline;
    uint64_t oldest_ns; /* the oldest stamp of its frames */
    bool doomed;        /* the store failed while this was in flight, so its success proves nothing */
    uint32_t range;     /* the record's slot, or NO_RANGE for frames */
    uint32_t frame_count;
    struct iovec segments[STORE_MAX_SEGMENTS];
    struct {
        uint32_t first, end;
    } segment_frames[STORE_MAX_SEGMENTS]; /* the frames that each segment lies in */
};

/* One pipeline's part of a range record. It is UNSENT until every fragment has completed. */
struct range_part {
    struct span bytes;
    uint64_t sent_to;   /* the bytes before this offset have been sent */
    uint64_t oldest_ns; /* its stamp, or that of the oldest unsent frame that it replaced */
    uint32_t in_flight;
    enum stage stage;
    bool is_suspect;
};

/* How many bytes of one kind of range record a store has lately done, and in what time. */
struct zeroing_meter {
    uint64_t bytes, busy_ns;
    bool has_succeeded; /* at any length, also one that is too short to be measured */
};

struct pipeline {
    struct writeback *writeback;
    struct store *store;
    unsigned member;

    struct frame_list unsent, written, flushing, suspect; /* `unsent` is in the order of its stamps */
    uint32_t unsent_runs; /* of unsent pages in a row; not counted with epochs, which count their own */
    uint32_t writing_frames, written_ranges;
    uint64_t written_oldest_ns, flushing_oldest_ns, suspect_oldest_ns; /* stamps, or NEVER_NS when the stage is empty */
    uint64_t flush_due_ns, usual_flush_ns;
    struct queued_io flush;
    bool flush_in_flight;
    uint64_t drain_sent_ns, drained_ns; /* stamps: of the latest drain that was sent, and the latest that succeeded */

    struct pacer pacer;
    uint64_t last_write_end;   /* a write that starts anywhere else is a seek */
    bool range_goes_first;     /* frames and range records take turns */
    bool refuses[RANGE_KINDS]; /* the store has answered -EOPNOTSUPP to this kind of record */
    struct zeroing_meter zeroing_meters[RANGE_KINDS];
    uint64_t last_fragment_ended_ns;

    struct health health;     /* it recovers once all that a failure undid is durable */
    uint64_t redo_through_ns; /* the latest stamp of what a failure undid */
    bool flushed_since_failure;
    bool data_found_no_room; /* the latest failure was a lack of room for frames, not for a range record */
    unsigned narrowing;      /* writes are halved this many times, to close in on what fails */

    uint64_t writes, written_bytes, flushes;

    /* A *sweep* is a batch of unsent pages that are sent in the order of their offsets, which saves seeks. */
    uint32_t sweep_count, sweep_next;
    bool sweep_is_laundry, sweep_was_useful;
    uint64_t sweep[SWEEP_PAGES]; /* pages of the member, ascending */
    struct span run_pages;       /* pages in a row: from the sweep's last choice to the end of the last write */

    struct range_part ranges[RANGE_SLOTS]; /* by the record's slot */
    uint64_t busy_transfers;               /* a bit for each */
    struct transfer transfers[PIPELINE_TRANSFERS];
};

#define FOR_EACH_BUSY_TRANSFER(index, pipeline)               \
    for (uint64_t rest = (pipeline)->busy_transfers, (index); \
         rest && ((index) = (uint64_t)__builtin_ctzll(rest), true); rest &= rest - 1)

/* ---- pipeline.c ---- */

/* `pipeline` is zeroed. */
void pipeline_init(struct pipeline *pipeline, struct writeback *writeback, struct store *store, unsigned member);

/* Whether the store fails only for lack of room. Zeroes and trims may then succeed, and make room. */
static inline bool pipeline_is_full(const struct pipeline *pipeline)
{
    return health_error(&pipeline->health) && pipeline->data_found_no_room;
}

/* The oldest stamp that is unsent or being written, and the oldest in any stage; NEVER_NS if there is none. */
uint64_t pipeline_oldest_unwritten_ns(const struct pipeline *pipeline);
uint64_t pipeline_oldest_ns(const struct pipeline *pipeline);

/* The oldest stamp in any pipeline, which is the oldest that the stores do not hold durably; or NEVER_NS. */
uint64_t pipelines_oldest_ns(const struct writeback *writeback);

/*
 * Whether a change to these bytes of the member must wait, either for an operation in flight or for a range record that
 * is older than `sequence` and not yet written.
 */
bool pipeline_is_blocked(const struct pipeline *pipeline, struct span bytes, uint64_t sequence);

/* Takes a free transfer, of which there must be one. The caller fills in its operation and contents, and sends it. */
struct transfer *pipeline_begin_transfer(struct pipeline *pipeline);
void pipeline_send(struct transfer *transfer, uint64_t now_ns);

/* Sends a store flush if one is worth it, or a drain if one is wanted. Returns when to ask again. */
uint64_t pipeline_flush(struct pipeline *pipeline, uint64_t now_ns);

/*
 * Whether to hold writes back for the flush in flight. An I/O scheduler may serve a stream of writes before a file
 * system's commit for as long as the stream lasts, and meanwhile no frame becomes clean and writers run into the limit.
 */
bool pipeline_flush_is_overdue(const struct pipeline *pipeline, uint64_t now_ns);

/* Makes what was set aside after a failure unsent again. Returns whether there was any. */
bool pipeline_retry_suspects(struct pipeline *pipeline, uint64_t now_ns);

/* Says that a frame's missing sectors could not be read from the store, so that it cannot be written yet. */
void pipeline_fail_to_read(struct pipeline *pipeline, int error, uint64_t now_ns);

/* Notices a store that has stopped answering, or has caught up. Returns when to ask again. */
uint64_t pipeline_watch(struct pipeline *pipeline, uint64_t now_ns);

/* ---- flusher.c ---- */

/* Sends all that is due and that the pipeline's window and rate allow. Returns when time alone will allow more. */
uint64_t flusher_run(struct pipeline *pipeline, uint64_t now_ns);

/* Hands the frames that eviction is waiting for to the pipelines that have finished their sweep. */
void flusher_take_laundry(struct writeback *writeback);

/* Starts or stops lowering the amount of unsent data as that crosses a mark. */
void flusher_check_marks(struct writeback *writeback, uint64_t now_ns);

/* ---- backlog.c ---- */

/* The frame that is waiting to be written to this page of the member, or NO_FRAME. */
uint32_t pipeline_unsent_frame(const struct pipeline *pipeline, uint64_t member_page);

/* Every change to the unsent list is one of these. `before` is as for frame_list_insert. */
void backlog_add(struct pipeline *pipeline, uint32_t frame, uint32_t before);
void backlog_remove(struct pipeline *pipeline, uint32_t frame);

/* How long the store should need for the unsent frames. It is 0 until the store has been measured. */
uint64_t backlog_ns(const struct pipeline *pipeline, uint64_t now_ns);

/* Keeps a series of flushes from ending while one waits. Call it in each run, before the tickets are replaced. */
void backlog_follow_flushes(struct writeback *writeback, uint64_t now_ns);

/* Where the longest backlog stands between the flusher's marks on it. It is low unless the backlog is bounded. */
enum backlog_level { BACKLOG_LOW, BACKLOG_BETWEEN, BACKLOG_HIGH };
enum backlog_level backlog_level(const struct writeback *writeback, uint64_t now_ns);

/* How long one more unsent frame in this pipeline holds up the next writer, for the sake of flushes. */
uint64_t backlog_delay_ns(const struct pipeline *pipeline, uint64_t now_ns);

/* ---- zeroing.c ---- */

/* Whether the store has to be sent this kind of record as data. */
bool zeroing_writes_data(const struct pipeline *pipeline, enum range_kind kind);

/* The longest fragment of a record that one operation may carry. As data, it is at most write_bytes. */
uint64_t zeroing_fragment_bytes(const struct pipeline *pipeline, enum range_kind kind, uint64_t write_bytes);

/* Learns the store's speed from a fragment of a record that has just ended. */
void zeroing_measure(struct pipeline *pipeline, const struct transfer *transfer, uint64_t now_ns);

/* The most pages that a new record of this kind may cover. */
uint64_t zeroing_slice_pages(const struct writeback *writeback, enum range_kind kind);

/* How long the stores should take for a record of this kind and length. */
uint64_t zeroing_cost_ns(const struct writeback *writeback, enum range_kind kind, uint64_t pages);

/* How long the stores should take for all of the records that they have not yet completed. */
uint64_t zeroing_backlog_ns(const struct writeback *writeback);

/* Whether the table has a free slot, and the stores are nearly through with the records in it, or are failing. */
bool zeroing_has_room(const struct writeback *writeback, enum range_kind kind, bool stores_are_failing);
