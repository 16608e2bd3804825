/* Filling and closing epochs, and taking the oldest through its phases. epochs.h has the rules. */
#include "core/writeback/state.h"

/*
 * This many frames with no flush among them are taken for a stream. A stream gets epochs of its own, which span no
 * flush, so it skips the journal and is written once. A lower number would cut busy epochs short, and each epoch costs
 * several round trips.
 */
enum { STREAM_FRAMES = 4 * MIB / FRAME_BYTES };

static uint32_t open_number(const struct epochs *epochs)
{
    return cache_open_epoch(epochs->writeback->cache);
}

static struct epoch *slot_of(struct epochs *epochs, uint32_t number)
{
    return &epochs->slots[number % EPOCH_SLOTS];
}

/* A new worker stamps everything afresh, so an epoch's true age is kept in the arena. */
static uint64_t began_ns(const struct epochs *epochs, uint32_t number)
{
    return cache_epoch_began_ns(epochs->writeback->cache, number);
}

static void note_beginning(struct epochs *epochs, uint32_t number, uint64_t stamp_ns)
{
    if (!began_ns(epochs, number))
        cache_set_epoch_began_ns(epochs->writeback->cache, number, stamp_ns);
}

static void note_epoch(struct epochs *epochs, uint32_t number)
{
    if (epoch_precedes(number, epochs->oldest))
        epochs->oldest = number;
}

int epochs_open(struct epochs *epochs, struct writeback *writeback, uint64_t now_ns)
{
    const struct cache *cache = writeback->cache;
    epochs->writeback = writeback;
    lag_init(&epochs->lag, writeback->config.delay_ns, writeback->config.max_rate, writeback->pipeline_count);
    epochs->oldest = open_number(epochs);
    for (uint32_t at = 0; at < cache_range_count(cache); at++)
        note_epoch(epochs, cache_range(cache, cache_range_slot(cache, at))->epoch);
    for (uint32_t frame = 0; frame < cache_frames_end(cache); frame++)
        if (cache_is_dirty(cache, frame))
            note_epoch(epochs, cache_frame_epoch(cache, frame));

    uint32_t committed_epoch;
    bool committed = cache_committed_epoch(cache, &committed_epoch);
    if (committed)
        note_epoch(epochs, committed_epoch);
    epochs->phase = committed ? PHASE_APPLYING : PHASE_RESETTING;
    epochs->reset_ns = writeback_stamp(writeback, now_ns);
    epochs->step_began_ns = now_ns;
    int error = journal_writer_open(&epochs->journal, writeback, writeback->config.journal, writeback->config.run_id);
    if (!committed)
        journal_writer_begin_retirement(&epochs->journal);
    return error;
}

void epochs_close(struct epochs *epochs)
{
    journal_writer_close(&epochs->journal);
}

/* Works out when the closed epochs should be through. It is called whenever one is added, or moves along. */
static void forecast(struct epochs *epochs)
{
    struct lag *lag = &epochs->lag;
    lag->step_ends_ns = lag->waiting_ns = 0;
    for (uint32_t number = epochs->oldest; number != open_number(epochs); number++) {
        const struct epoch *epoch = slot_of(epochs, number);
        uint64_t commit_ns = epoch->spans_flush ? lag_step_ns(lag, LAG_COMMIT, epoch->work) : 0;
        uint64_t apply_ns = lag_step_ns(lag, LAG_APPLY, epoch->work);
        if (number != epochs->oldest || epochs->phase == PHASE_WAITING || epochs->phase == PHASE_RESETTING) {
            lag->waiting_ns += commit_ns + apply_ns;
        } else if (epochs->phase == PHASE_COMMITTING) {
            lag->step_ends_ns = epochs->step_began_ns + commit_ns;
            lag->waiting_ns += apply_ns;
        } else {
            lag->step_ends_ns = epochs->step_began_ns + apply_ns;
        }
    }
}

void epochs_inherit(struct epochs *epochs, uint32_t number, struct epoch contents)
{
    bool is_open = number == open_number(epochs);
    if (is_open && !contents.work.frames && !contents.ranges) {
        /* The dead worker may have begun the epoch with a write that it never finished. */
        cache_set_epoch_began_ns(epochs->writeback->cache, number, 0);
        return;
    }
    /* Where the flushes fell in this epoch is not known, so it has to go through the journal. */
    contents.spans_flush = contents.is_inherited = true;
    if (is_open)
        contents.through_ns = 0;
    *slot_of(epochs, number) = contents;
    note_beginning(epochs, number, contents.first_ns);
    forecast(epochs);
}

static bool can_close(const struct epochs *epochs)
{
    return open_number(epochs) - epochs->oldest < EPOCH_SLOTS - 1;
}

static void close_open(struct epochs *epochs, uint64_t now_ns)
{
    struct epoch *epoch = slot_of(epochs, open_number(epochs));
    if (!epoch->first_ns || !can_close(epochs))
        return;
    epoch->through_ns = writeback_stamp(epochs->writeback, now_ns);
    epochs->follows_flush = false;
    cache_advance_epoch(epochs->writeback->cache);
    *epochs->writeback->config.wants_poll = true;
    forecast(epochs);
}

static uint64_t open_work_ns(const struct epochs *epochs)
{
    const struct epoch *epoch = &epochs->slots[open_number(epochs) % EPOCH_SLOTS];
    return lag_work_ns(&epochs->lag, epoch->work, epoch->spans_flush);
}

static struct lag_position position_of(const struct epochs *epochs, uint64_t now_ns)
{
    return (struct lag_position){open_work_ns(epochs), epochs_oldest_unsafe_ns(epochs), now_ns};
}

uint64_t epochs_admit_at_ns(const struct epochs *epochs, uint64_t now_ns)
{
    return lag_admits_at_ns(&epochs->lag, position_of(epochs, now_ns));
}

bool epochs_are_late(const struct epochs *epochs, uint64_t now_ns)
{
    return lag_is_late(&epochs->lag, epochs_oldest_unsafe_ns(epochs), now_ns);
}

bool epochs_review_lag(struct epochs *epochs, bool is_failing, uint64_t now_ns)
{
    epochs->step_met_failure |= is_failing;
    return lag_review(&epochs->lag, position_of(epochs, now_ns), is_failing);
}

/*
 * Whether the open epoch should close whatever its age. It may take a third of the dirty limit, which is a quarter of
 * the memory, so that one epoch can be written and another wait while a third fills.
 */
static bool is_ripe(const struct epochs *epochs, const struct epoch *epoch)
{
    uint32_t most_frames = MIN(epochs->journal.capacity_frames, MAX(1, epochs->writeback->marks.limit_frames / 3));
    return epoch->work.frames >= most_frames || epoch->ranges >= RANGE_SLOTS / 2 ||
           (epoch->spans_flush && epochs->unflushed_frames >= STREAM_FRAMES) ||
           lag_fills_epoch(&epochs->lag, open_work_ns(epochs));
}

uint64_t epochs_join(struct epochs *epochs, struct epoch_gain gain, uint64_t now_ns)
{
    struct epoch *epoch = slot_of(epochs, open_number(epochs));
    if (!epoch->first_ns) {
        epoch->first_ns = epochs->writeback->last_stamp_ns;
        note_beginning(epochs, open_number(epochs), epoch->first_ns);
        *epochs->writeback->config.wants_poll = true;
    }
    epoch->spans_flush |= epochs->follows_flush;
    uint64_t before_ns = open_work_ns(epochs);
    epoch->work.frames += gain.frames;
    /*
     * A trim can split a run without adding to the count. Writes that join the parts again must not take it below one.
     */
    epoch->work.runs = (uint32_t)MAX((int64_t)epoch->work.runs + gain.runs, 1);
    epoch->work.zeroing_ns += gain.zeroing_ns;
    epoch->ranges += gain.ranges;
    epochs->unflushed_frames = MIN(epochs->unflushed_frames + gain.frames, STREAM_FRAMES);

    struct lag_position position = position_of(epochs, now_ns);
    uint64_t delay_ns = lag_delay_ns(&epochs->lag, position, position.open_ns - MIN(position.open_ns, before_ns));
    if (is_ripe(epochs, epoch))
        close_open(epochs, now_ns);
    return delay_ns;
}

void epochs_note_flush(struct epochs *epochs, uint64_t now_ns)
{
    epochs->follows_flush = slot_of(epochs, open_number(epochs))->first_ns;
    if (epochs->unflushed_frames >= STREAM_FRAMES)
        close_open(epochs, now_ns);
    epochs->unflushed_frames = 0;
}

bool epochs_are_full(const struct epochs *epochs)
{
    return epochs->slots[open_number(epochs) % EPOCH_SLOTS].work.frames >= epochs->journal.capacity_frames;
}

uint64_t epochs_sendable_through_ns(const struct epochs *epochs)
{
    bool applies = epochs->phase == PHASE_APPLYING || epochs->phase == PHASE_IN_PLACE;
    return applies ? epochs->slots[epochs->oldest % EPOCH_SLOTS].through_ns : 0;
}

static uint64_t first_stamp_ns(const struct epochs *epochs, uint32_t number)
{
    uint64_t first_ns = epochs->slots[number % EPOCH_SLOTS].first_ns;
    return first_ns ? first_ns : NEVER_NS;
}

uint64_t epochs_oldest_ns(const struct epochs *epochs)
{
    return epochs->phase == PHASE_RESETTING ? epochs->reset_ns : first_stamp_ns(epochs, epochs->oldest);
}

static uint32_t oldest_uncommitted(const struct epochs *epochs)
{
    return epochs->oldest + (epochs->phase == PHASE_APPLYING || epochs->phase == PHASE_RETIRING);
}

uint64_t epochs_unjournaled_frames(const struct epochs *epochs)
{
    uint64_t frames = 0;
    for (uint32_t number = oldest_uncommitted(epochs); number != open_number(epochs) + 1; number++) {
        const struct epoch *epoch = &epochs->slots[number % EPOCH_SLOTS];
        frames += epoch->spans_flush ? epoch->work.frames : 0;
    }
    return frames;
}

uint64_t epochs_runs(const struct epochs *epochs)
{
    uint64_t runs = 0;
    for (uint32_t number = epochs->oldest; number != open_number(epochs) + 1; number++)
        runs += epochs->slots[number % EPOCH_SLOTS].work.runs;
    return runs;
}

uint64_t epochs_oldest_unsafe_ns(const struct epochs *epochs)
{
    uint32_t number = oldest_uncommitted(epochs);
    return first_stamp_ns(epochs, number) == NEVER_NS ? NEVER_NS : began_ns(epochs, number);
}

uint64_t epochs_drain_rate(const struct epochs *epochs, uint64_t store_rate)
{
    double frames = 1, journaled_frames = 0;
    for (const struct epoch *epoch = epochs->slots; epoch < epochs->slots + EPOCH_SLOTS; epoch++) {
        frames += epoch->work.frames;
        journaled_frames += epoch->spans_flush ? epoch->work.frames : 0;
    }
    double journal_rate = (double)writeback_rate_of(epochs->writeback, &epochs->journal.pacer, WRITEBACK_GUESSED_RATE);
    return (uint64_t)(1 / (1 / (double)store_rate + journaled_frames / frames / journal_rate)) + 1;
}

static void begin_step(struct epochs *epochs, uint64_t now_ns)
{
    epochs->step_began_ns = now_ns;
    epochs->step_met_failure = false;
}

static void end_step(struct epochs *epochs, enum lag_step step, uint64_t now_ns)
{
    if (!epochs->step_met_failure)
        lag_learn(&epochs->lag, step, slot_of(epochs, epochs->oldest)->work, now_ns - epochs->step_began_ns);
    begin_step(epochs, now_ns);
}

static void start_oldest(struct epochs *epochs, const struct epoch *epoch, uint64_t now_ns)
{
    ASSERT(epochs->oldest != open_number(epochs));
    begin_step(epochs, now_ns);
    cache_set_journal_needed(epochs->writeback->cache, epoch->spans_flush);
    epochs->phase = epoch->spans_flush ? PHASE_COMMITTING : PHASE_IN_PLACE;
    if (epoch->spans_flush)
        journal_writer_begin_commit(&epochs->journal,
                                    (struct journal_epoch){epochs->oldest, epoch->through_ns, epoch->is_inherited});
}

static void end_oldest(struct epochs *epochs, uint64_t now_ns)
{
    end_step(epochs, LAG_APPLY, now_ns);
    *slot_of(epochs, epochs->oldest++) = (struct epoch){0};
    epochs->phase = PHASE_WAITING;
}

/* Moves to the next phase, if this one is over. */
static void advance(struct epochs *epochs, uint64_t now_ns)
{
    const struct epoch *epoch = slot_of(epochs, epochs->oldest);
    if (epochs->journal.step != JOURNAL_IDLE)
        return;
    switch (epochs->phase) {
    case PHASE_RESETTING:
        cache_set_journal_needed(epochs->writeback->cache, false);
        epochs->phase = PHASE_WAITING;
        break;
    case PHASE_WAITING:
        if (epoch->through_ns)
            start_oldest(epochs, epoch, now_ns);
        break;
    case PHASE_COMMITTING:
        cache_set_committed_epoch(epochs->writeback->cache, epochs->oldest);
        end_step(epochs, LAG_COMMIT, now_ns);
        epochs->phase = PHASE_APPLYING;
        break;
    case PHASE_APPLYING:
        if (pipelines_oldest_ns(epochs->writeback) > epoch->through_ns) {
            epochs->phase = PHASE_RETIRING;
            journal_writer_begin_retirement(&epochs->journal);
        }
        break;
    case PHASE_RETIRING:
        cache_clear_committed_epoch(epochs->writeback->cache);
        cache_set_journal_needed(epochs->writeback->cache, false);
        end_oldest(epochs, now_ns);
        break;
    case PHASE_IN_PLACE:
        if (pipelines_oldest_ns(epochs->writeback) > epoch->through_ns)
            end_oldest(epochs, now_ns);
        break;
    }
}

/* Closes the open epoch if it is time. Returns when its age alone will close it, or NEVER_NS. */
static uint64_t close_if_due(struct epochs *epochs, bool lacks_room, uint64_t now_ns)
{
    const struct writeback *writeback = epochs->writeback;
    const struct epoch *epoch = slot_of(epochs, open_number(epochs));
    if (!epoch->first_ns)
        return NEVER_NS;
    uint64_t due_ns = began_ns(epochs, open_number(epochs)) + writeback->config.delay_ns;
    bool is_last = epochs->oldest == open_number(epochs);
    /* While earlier epochs are being written, the open one stays open. A pile of small epochs would be slower. */
    if (is_ripe(epochs, epoch) ||
        (is_last && (now_ns >= due_ns || lacks_room || epoch->first_ns <= writeback->last_ticket_ns))) {
        close_open(epochs, now_ns);
        return NEVER_NS;
    }
    return is_last ? due_ns : NEVER_NS;
}

uint64_t epochs_run(struct epochs *epochs, bool lacks_room, uint64_t now_ns)
{
    for (;;) {
        enum epoch_phase phase = epochs->phase;
        uint64_t close_ns = close_if_due(epochs, lacks_room, now_ns);
        uint64_t journal_ns = journal_writer_run(&epochs->journal, now_ns);
        advance(epochs, now_ns);
        if (epochs->phase == phase)
            return MIN(close_ns, journal_ns);
        forecast(epochs);
    }
}
