/* Forecasting how long a deferred disk's epochs will take, and holding writers back by that forecast. */
#include "core/writeback/lag.h"

#include "core/arena/arena.h"
#include "core/writeback/throttle.h"

/*
 * However short --delay is, this much backlog is allowed. With less, epochs would spend all their time on round trips.
 */
#define LEAST_BACKLOG_NS (250 * MILLISECOND_NS)

/* The first epochs are forecast for a slow disk that seeks. A quicker store has corrected that within a few of them. */
#define GUESSED_EPOCH_NS (10 * MILLISECOND_NS)
#define GUESSED_RUN_NS (10 * MILLISECOND_NS)
#define GUESSED_BYTES_PER_SECOND (16 * MIB)

/* One quick epoch may be luck, so it lowers a cost by at most this factor. A slow one is believed at once. */
enum { MAX_SPEED_UP = 4 };

void lag_retune(struct lag *lag, uint64_t delay_ns, uint64_t max_rate, unsigned store_count)
{
    double capped_ns = max_rate ? (double)transfer_ns(FRAME_BYTES, max_rate) : 0;
    lag->most_backlog_ns = MAX(delay_ns, LEAST_BACKLOG_NS);
    lag->least_frame_ns[LAG_COMMIT] = capped_ns;
    lag->least_frame_ns[LAG_APPLY] = capped_ns / store_count;
}

void lag_init(struct lag *lag, uint64_t delay_ns, uint64_t max_rate, unsigned store_count)
{
    double frame_ns = (double)transfer_ns(FRAME_BYTES, GUESSED_BYTES_PER_SECOND);
    *lag = (struct lag){
        /* The journal is written in one run, whatever the epoch holds. */
        .costs_ns = {[LAG_COMMIT] = {GUESSED_EPOCH_NS, 0, frame_ns},
                     [LAG_APPLY] = {GUESSED_EPOCH_NS, GUESSED_RUN_NS, frame_ns}},
    };
    lag_retune(lag, delay_ns, max_rate, store_count);
}

static uint64_t step_work_ns(const struct lag *lag, enum lag_step step, struct epoch_work work)
{
    const double *costs_ns = lag->costs_ns[step];
    double work_ns = work.runs * costs_ns[COST_OF_RUN] + work.frames * costs_ns[COST_OF_FRAME];
    return (uint64_t)MAX(work_ns, work.frames * lag->least_frame_ns[step]) + (step == LAG_APPLY ? work.zeroing_ns : 0);
}

uint64_t lag_step_ns(const struct lag *lag, enum lag_step step, struct epoch_work work)
{
    return (uint64_t)lag->costs_ns[step][COST_OF_EPOCH] + step_work_ns(lag, step, work);
}

uint64_t lag_work_ns(const struct lag *lag, struct epoch_work work, bool is_journaled)
{
    return step_work_ns(lag, LAG_APPLY, work) + (is_journaled ? step_work_ns(lag, LAG_COMMIT, work) : 0);
}

/*
 * The term that made up most of the forecast takes the whole correction, and the others less, by their shares. So a
 * long copy teaches the cost of a page, and leaves that of a seek as it was.
 */
void lag_learn(struct lag *lag, enum lag_step step, struct epoch_work work, uint64_t took_ns)
{
    double *costs_ns = lag->costs_ns[step];
    const double amounts[COST_TERMS] = {[COST_OF_EPOCH] = 1, [COST_OF_RUN] = work.runs, [COST_OF_FRAME] = work.frames};
    double forecast_ns = 0, largest_ns = 0;
    for (int term = 0; term < COST_TERMS; term++) {
        forecast_ns += amounts[term] * costs_ns[term];
        largest_ns = MAX(largest_ns, amounts[term] * costs_ns[term]);
    }
    /*
     * The forecast for zeroing is rough. So it may excuse a step that took longer than forecast, but it must not make
     * the step look quicker than that.
     */
    double spent_ns = (double)MAX(took_ns, 1);
    if (step == LAG_APPLY && spent_ns > forecast_ns)
        spent_ns = MAX(forecast_ns, spent_ns - (double)work.zeroing_ns);
    double error = MAX(spent_ns / forecast_ns, 1.0 / MAX_SPEED_UP) - 1;
    for (int term = 0; term < COST_TERMS; term++)
        costs_ns[term] *= 1 + error * amounts[term] * costs_ns[term] / largest_ns;
}

bool lag_fills_epoch(const struct lag *lag, uint64_t open_ns)
{
    return open_ns >= lag->most_backlog_ns / 3;
}

static bool is_too_old(const struct lag *lag, uint64_t oldest_unsafe_ns, uint64_t now_ns)
{
    return (now_ns - MIN(now_ns, oldest_unsafe_ns)) / 2 > lag->most_backlog_ns;
}

bool lag_is_late(const struct lag *lag, uint64_t oldest_unsafe_ns, uint64_t now_ns)
{
    return lag->state == LAG_KEPT && is_too_old(lag, oldest_unsafe_ns, now_ns);
}

static uint64_t backlog_ns(const struct lag *lag, struct lag_position position)
{
    return lag->step_ends_ns - MIN(lag->step_ends_ns, position.now_ns) + lag->waiting_ns + position.open_ns;
}

uint64_t lag_admits_at_ns(const struct lag *lag, struct lag_position position)
{
    if (lag->state != LAG_KEPT)
        return 0;
    uint64_t not_begun_ns = lag->waiting_ns + position.open_ns;
    if (not_begun_ns >= lag->most_backlog_ns || is_too_old(lag, position.oldest_unsafe_ns, position.now_ns))
        return NEVER_NS;
    return lag->step_ends_ns - MIN(lag->step_ends_ns, lag->most_backlog_ns - not_begun_ns);
}

uint64_t lag_delay_ns(const struct lag *lag, struct lag_position position, uint64_t work_ns)
{
    if (lag->state != LAG_KEPT)
        return lag->state == LAG_FAILING ? 0 : MIN(2 * work_ns, THROTTLE_MAX_DELAY_NS);
    return throttle_curve_ns(backlog_ns(lag, position), lag->most_backlog_ns / 2, lag->most_backlog_ns,
                             (double)work_ns);
}

bool lag_review(struct lag *lag, struct lag_position position, bool is_failing)
{
    bool was_failing = lag->state == LAG_FAILING;
    bool is_behind = backlog_ns(lag, position) >= lag->most_backlog_ns ||
                     is_too_old(lag, position.oldest_unsafe_ns, position.now_ns);
    if (is_failing)
        lag->state = LAG_FAILING;
    else if (lag->state != LAG_KEPT)
        lag->state = is_behind ? LAG_CATCHING_UP : LAG_KEPT;
    return is_failing && !was_failing;
}
