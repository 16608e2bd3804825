/*
 * Epochs order the writes of a deferred disk. Writes join the open epoch, and closed epochs reach the stores one at a
 * time, oldest first. The oldest goes through these phases:
 *
 *   WAITING --(it spans a flush)--> COMMITTING --> APPLYING --> RETIRING --> WAITING
 *      '------(it spans none)--------------------> IN_PLACE ---------------> WAITING
 *
 * 1. An epoch *spans* a flush if it has writes on both sides of one. Only then does the order within it matter.
 * 2. An epoch starts only when the one before is durable in place and durably retired.
 * 3. A closed epoch's frames never change; a writer gets a copy, and the original is retained.
 * 4. The arena records which epoch is committed, from the commit's flush to the retirement's. A new worker goes on
 *    applying that one, since its frames may be partly gone; otherwise it first retires whatever the journal holds,
 *    which is the phase RESETTING.
 */
#pragma once

#include "core/writeback/journal_writer.h"
#include "core/writeback/lag.h"

enum epoch_phase { PHASE_WAITING, PHASE_COMMITTING, PHASE_APPLYING, PHASE_RETIRING, PHASE_IN_PLACE, PHASE_RESETTING };

struct epoch {
    uint64_t first_ns, through_ns; /* stamps; the first is 0 while it is empty, and the second while it is open */
    struct epoch_work work;        /* all that has joined it, whether or not that is still there */
    uint32_t ranges;
    bool spans_flush;
    bool is_inherited; /* it was left by an earlier worker */
};

struct epochs {
    struct writeback *writeback;
    struct journal_writer journal;
    struct epoch slots[EPOCH_SLOTS]; /* by number, modulo their count */
    uint32_t oldest;                 /* the number of the oldest closed epoch, or of the open one if none is closed */
    enum epoch_phase phase;
    uint64_t reset_ns; /* a stamp for a new worker's first retirement */

    struct lag lag;
    uint64_t step_began_ns; /* when the oldest epoch began to be committed, or to be applied */
    bool step_met_failure;  /* a store failed meanwhile, so the time of this step teaches nothing */

    uint32_t unflushed_frames; /* frames that have joined an epoch since a client's last flush */
    bool follows_flush;        /* the open epoch has writes, and a flush has come since the last of them */
};

/* Works out from the arena which epochs there are. The caller then has each one's contents join it, oldest first. */
int epochs_open(struct epochs *epochs, struct writeback *writeback, uint64_t now_ns);
void epochs_close(struct epochs *epochs);

/* Takes on an earlier worker's epoch, whose frames and records now have the stamps up to contents.through_ns. */
void epochs_inherit(struct epochs *epochs, uint32_t number, struct epoch contents);

/* What a write or a zero adds to the open epoch, which may be nothing. */
struct epoch_gain {
    uint32_t frames, ranges;
    int runs;
    uint64_t zeroing_ns;
};

/* Adds a write or a zero to the open epoch. Returns how long that holds up the next writer. */
uint64_t epochs_join(struct epochs *epochs, struct epoch_gain gain, uint64_t now_ns);

/* These apply lag.h to the epochs as they stand. */
uint64_t epochs_admit_at_ns(const struct epochs *epochs, uint64_t now_ns);
bool epochs_are_late(const struct epochs *epochs, uint64_t now_ns);
bool epochs_review_lag(struct epochs *epochs, bool is_failing, uint64_t now_ns);

/* Says that a client has flushed. The next write makes the open epoch span that flush. */
void epochs_note_flush(struct epochs *epochs, uint64_t now_ns);

/* Whether the open epoch can take no more frames, and cannot be closed yet. */
bool epochs_are_full(const struct epochs *epochs);

/* The flusher may send what is stamped up to the result. That is all of the oldest epoch, or (0) nothing. */
uint64_t epochs_sendable_through_ns(const struct epochs *epochs);

/* The first stamp that is not yet retired, or NEVER_NS. */
uint64_t epochs_oldest_ns(const struct epochs *epochs);

/* When the first write that a power cut would lose was made, by whichever worker; or NEVER_NS. */
uint64_t epochs_oldest_unsafe_ns(const struct epochs *epochs);

/* At most how many frames have still to be committed to the journal before they go to their place. */
uint64_t epochs_unjournaled_frames(const struct epochs *epochs);

/* The runs in all epochs that are not yet retired, including those that have been written. */
uint64_t epochs_runs(const struct epochs *epochs);

/* How fast data drains when the stores take it at store_rate: more slowly, if it goes through the journal. */
uint64_t epochs_drain_rate(const struct epochs *epochs, uint64_t store_rate);

/* Closes the open epoch if it is time, and moves the oldest along. Returns when to run again. */
uint64_t epochs_run(struct epochs *epochs, bool lacks_room, uint64_t now_ns);
