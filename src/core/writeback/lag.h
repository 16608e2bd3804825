/*
 * Keeping a deferred disk within twice --delay of its clients.
 *
 * The *backlog* is the time that the stores should need for every epoch that is not yet retired. It is forecast from
 * what the epochs hold and from how long earlier ones took. Bytes alone would not do: a seeking disk needs a hundred
 * times longer for scattered pages than for the same bytes in a row.
 *
 *   backlog   0 ........... delay / 2 ............ delay
 *   writers        run free        slow down        wait
 *
 * An epoch closes once it holds a third of the delay's work, so a write is safe within about 4/3 of the delay. The rest
 * is a margin for a forecast that is wrong. If the oldest write that a power cut would lose still grows older than
 * twice the delay, the disk is *late*, and every writer waits until it no longer is.
 *
 * While a store fails the promise cannot be kept, and only memory limits the writers. Afterwards they go at half the
 * stores' speed until the disk has caught up.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What an epoch holds. A run is a range record, or pages in a row, which a store can take with no seek between them. */
struct epoch_work {
    uint32_t frames, runs;
    uint64_t zeroing_ns; /* what the stores should need for the records' bytes */
};

/* The steps of an epoch that are timed apart, since they go to different stores. */
enum lag_step { LAG_COMMIT, LAG_APPLY, LAG_STEPS };

enum cost_term { COST_OF_EPOCH, COST_OF_RUN, COST_OF_FRAME, COST_TERMS };

struct lag {
    uint64_t most_backlog_ns;
    double costs_ns[LAG_STEPS][COST_TERMS];
    double least_frame_ns[LAG_STEPS]; /* the least that a frame can cost under --max-rate */
    enum { LAG_KEPT, LAG_FAILING, LAG_CATCHING_UP } state;

    /* The forecast for the closed epochs: when the step under way should end, and what is to come after it. */
    uint64_t step_ends_ns, waiting_ns;
};

/* max_rate is 0 for no cap. */
void lag_init(struct lag *lag, uint64_t delay_ns, uint64_t max_rate, unsigned store_count);

/* Takes new settings, and keeps what it has learned of the costs. */
void lag_retune(struct lag *lag, uint64_t delay_ns, uint64_t max_rate, unsigned store_count);

/* The time that a step should take, and the part of that which is spent on the work and not on round trips. */
uint64_t lag_step_ns(const struct lag *lag, enum lag_step step, struct epoch_work work);
uint64_t lag_work_ns(const struct lag *lag, struct epoch_work work, bool is_journaled);

/* Corrects the costs by the time that a step took. No store may have failed meanwhile. */
void lag_learn(struct lag *lag, enum lag_step step, struct epoch_work work, uint64_t took_ns);

/* Where the disk stands: the open epoch's lag_work_ns, and the time of the oldest write that a power cut would lose. */
struct lag_position {
    uint64_t open_ns, oldest_unsafe_ns, now_ns;
};

/* Whether the open epoch holds so much work that it should close. */
bool lag_fills_epoch(const struct lag *lag, uint64_t open_ns);

bool lag_is_late(const struct lag *lag, uint64_t oldest_unsafe_ns, uint64_t now_ns);

/* When more work may be taken on: a time, or NEVER_NS until an epoch has moved along. */
uint64_t lag_admits_at_ns(const struct lag *lag, struct lag_position position);

/* How long work that has just been taken on, and will cost work_ns, holds up the next writer. */
uint64_t lag_delay_ns(const struct lag *lag, struct lag_position position, uint64_t work_ns);

/* Follows the stores' health. Returns true if they have only now begun to fail, which lets waiting writers go on. */
bool lag_review(struct lag *lag, struct lag_position position, bool is_failing);
