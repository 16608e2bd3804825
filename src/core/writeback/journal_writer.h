/*
 * The journal writer commits one epoch at a time, and retires it once the stores hold it:
 *
 *   read the witnesses; write the segments, flush; write the commit, flush; ... ; write the retirement, flush
 *
 * Each step is repeated until it succeeds. Pages are copied to the writer's own buffers, so no frame is pinned.
 * core/journal/journal.h says what witnesses, segments and commits are.
 */
#pragma once

#include "core/journal/journal.h"
#include "core/writeback/writeback.h"

enum { JOURNAL_WRITES = 16 }; /* the most operations in flight, each with a buffer of its own */

enum journal_step {
    JOURNAL_IDLE,
    JOURNAL_FLUSH_WITNESSES, /* only for an inherited epoch */
    JOURNAL_READ_WITNESSES,
    JOURNAL_WRITE_SEGMENTS,
    JOURNAL_FLUSH_SEGMENTS,
    JOURNAL_WRITE_STATE,
    JOURNAL_FLUSH_STATE,
};

struct journal_io {
    struct queued_io queued_io;
    struct journal_writer *journal;
    struct iovec buffer;
    bool is_busy;
};

/* The epoch that is being committed: whatever is unsent and stamped up to through_ns. */
struct journal_epoch {
    uint32_t number;
    uint64_t through_ns;
    bool is_inherited; /* a dead worker may have written part of it in place */
};

struct journal_writer {
    struct writeback *writeback;
    struct store *store;
    char *buffers;
    uint32_t segment_pages;   /* the most pages in one segment */
    uint32_t capacity_frames; /* the most frames in one epoch */

    enum journal_step step;
    bool step_is_sent; /* all operations of this step have been sent */
    bool retires;      /* the state that is being written is the retirement, and not a commit */
    int step_error;
    uint32_t in_flight;
    struct journal_epoch epoch;
    struct journal_commit commit; /* end_bytes is where the next segment goes */
    struct journal_segment witnesses;
    /* Where the next segment takes up the epoch. */
    uint32_t next_member, next_frame;
    uint64_t next_range_sequence;

    struct pacer pacer;
    struct health health;
    struct health witness_health; /* of witness_store: the member whose witness last failed or hung */
    const struct store *witness_store;
    uint64_t writes, written_bytes, flushes;
    struct journal_io ios[JOURNAL_WRITES];
};

/* `run_id` is random, and new for each worker. Returns 0 or -ENOMEM. */
int journal_writer_open(struct journal_writer *journal, struct writeback *writeback, struct store *store,
                        uint64_t run_id);
void journal_writer_close(struct journal_writer *journal);

/* Each of these needs the step to be JOURNAL_IDLE. It is so again once the commit or the retirement is durable. */
void journal_writer_begin_commit(struct journal_writer *journal, struct journal_epoch epoch);
void journal_writer_begin_retirement(struct journal_writer *journal);

/* Sends what the current step needs, and moves on from a step that is over. Returns when to run again. */
uint64_t journal_writer_run(struct journal_writer *journal, uint64_t now_ns);
