/*
 * Writing the journal. It holds one epoch at a time:
 *
 *   read the witnesses; write the segments, flush; write the commit, flush; ... ; write the retirement, flush
 *
 * Each step is repeated until it succeeds. Pages are copied to buffers of the journal's own, so no frame is pinned.
 */
#pragma once

#include "core/journal/journal.h"
#include "store/pacing/pacing.h"

enum { JOURNAL_WRITES = 16 };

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
    struct journal *journal;
    struct iovec buffer;
    bool is_busy;
};

/* The epoch that is being committed: whatever is unsent and stamped up to through_ns. */
struct journal_epoch {
    uint32_t number;
    uint64_t through_ns;
    bool is_inherited; /* a dead worker may have written part of it in place */
};

struct journal {
    struct writeback *writeback;
    struct store *store;
    char *buffers;
    uint32_t segment_pages, capacity_frames;

    enum journal_step step;
    bool step_is_sent, retires;
    int step_error;
    uint32_t in_flight;
    struct journal_epoch epoch;
    struct journal_commit commit; /* end_bytes is where the next segment goes */
    struct journal_segment witnesses;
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
int journal_open(struct journal *journal, struct writeback *writeback, struct store *store, uint64_t run_id);
void journal_close(struct journal *journal);

/* The journal is idle before each, and idle again once that is durable. */
void journal_begin_commit(struct journal *journal, struct journal_epoch epoch);
void journal_begin_retirement(struct journal *journal);

/* Returns when to run again. */
uint64_t journal_run(struct journal *journal, uint64_t now_ns);

/* journal_segments.c: what goes in. */

/* Chooses the witnesses' pages: at least one. */
void journal_choose_witnesses(struct journal *journal);
/* Completes one from `page`, which has what the store holds and is overwritten. */
void journal_fill_witness(const struct journal *journal, struct journal_witness *witness, char *page);
/* Goes back to the epoch's first segment. */
void journal_rewind(struct journal *journal);
/* Encodes the next segment and moves on. Returns its length, or 0 after the last. */
uint64_t journal_next_segment(struct journal *journal, char *bytes);
