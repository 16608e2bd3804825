/* Write-back's public calls: taking on changes, admitting writers, running the pipelines, and reporting on them. */
#include "core/writeback/state.h"

#include <errno.h>
#include <stdlib.h>

/* Writers may run this far ahead of the throttle's schedule, so that one timer serves many frames. */
#define THROTTLE_SLACK_NS MILLISECOND_NS

/* The measured rate is that of past writes. What is still unsent may be more scattered, and so drain more slowly. */
static uint64_t drain_rate_of(const struct pipeline *pipeline, uint64_t now_ns)
{
    const struct writeback *writeback = pipeline->writeback;
    uint64_t rate = writeback_rate_of(writeback, &pipeline->pacer, WRITEBACK_GUESSED_RATE);
    uint64_t unsent_ns = writeback->is_lowering && !writeback->epochs ? backlog_ns(pipeline, now_ns) : 0;
    double unsent_bytes = (double)pipeline->unsent.count * FRAME_BYTES;
    return unsent_ns ? (uint64_t)MIN((double)rate, unsent_bytes * SECOND_NS / (double)unsent_ns + 1) : rate;
}

static void measure_drain_rate(struct writeback *writeback, uint64_t now_ns)
{
    uint64_t rate = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        rate += drain_rate_of(&writeback->pipelines[member], now_ns);
    writeback->drain_bytes_per_second = writeback->epochs ? epochs_drain_rate(writeback->epochs, rate) : rate;
}

static void enqueue(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    struct pipeline *pipeline = writeback_pipeline_of(writeback, frame);
    ASSERT_SLOW(cache_stage(writeback->cache, frame) == STAGE_NONE);
    cache_set_stage(writeback->cache, frame, STAGE_UNSENT);
    cache_set_stamp_ns(writeback->cache, frame, writeback_stamp(writeback, now_ns));
    *writeback->config.wants_poll |= !pipeline->unsent.count;
    backlog_add(pipeline, frame, NO_FRAME);
    writeback->dirty_frames++;
}

static void enqueue_range(struct writeback *writeback, uint32_t slot, uint64_t inherited_ns, uint64_t now_ns)
{
    const struct cache *cache = writeback->cache;
    const struct range_record *record = cache_range(cache, slot);
    uint64_t stamp_ns = writeback_stamp(writeback, now_ns);
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        if (!(record->members >> member & 1))
            continue;
        struct span bytes = cache_range_member_span(cache, record, member);
        writeback->pipelines[member].ranges[slot] = (struct range_part){
            .bytes = bytes, .sent_to = bytes.start, .oldest_ns = MIN(inherited_ns, stamp_ns), .stage = STAGE_UNSENT};
    }
    /* With epochs no poll is needed here: an epoch asks for one when it begins and when it closes. */
    *writeback->config.wants_poll |= !writeback->epochs;
}

static uint64_t record_cost_ns(const struct writeback *writeback, uint32_t slot)
{
    const struct range_record *record = cache_range(writeback->cache, slot);
    return zeroing_cost_ns(writeback, record->kind, record->end_page - record->first_page);
}

static bool is_dirty_in(const struct cache *cache, uint64_t page, uint32_t epoch)
{
    return cache_find_dirty(cache, page, epoch) != NO_FRAME;
}

/* Takes on what an earlier worker left of one epoch. */
static void inherit(struct writeback *writeback, uint32_t epoch, uint64_t now_ns)
{
    const struct cache *cache = writeback->cache;
    struct epoch contents = {.first_ns = writeback_stamp(writeback, now_ns)};
    for (uint32_t at = 0; at < cache_range_count(cache); at++) {
        if (cache_range(cache, cache_range_slot(cache, at))->epoch == epoch) {
            enqueue_range(writeback, cache_range_slot(cache, at), NEVER_NS, now_ns);
            contents.ranges++;
            contents.work.runs++;
            contents.work.zeroing_ns += record_cost_ns(writeback, cache_range_slot(cache, at));
        }
    }
    for (uint32_t frame = 0; frame < cache_frames_end(cache); frame++) {
        if (cache_is_dirty(cache, frame) && cache_frame_epoch(cache, frame) == epoch) {
            enqueue(writeback, frame, now_ns);
            contents.work.frames++;
            contents.work.runs += !is_dirty_in(cache, cache_tag(cache, frame).page - 1, epoch);
        }
    }
    contents.through_ns = writeback->last_stamp_ns;
    if (writeback->epochs)
        epochs_inherit(writeback->epochs, epoch, contents);
}

static void report_health(void *context, const struct store *store, int error)
{
    const struct writeback_config *config = &((struct writeback *)context)->config;
    config->health_changed(config->context, store, error);
}

static void note_timeout(void *context, int error)
{
    ((struct writeback *)context)->timeout_error = error;
}

int writeback_open(const struct writeback_config *config, struct writeback **result, uint64_t now_ns)
{
    ASSERT(!config->orders_writes || config->journal);
    ASSERT(!config->writes_lazily || config->layout->member_count == 1);
    struct cache *cache = config->cache;
    struct writeback *writeback = *result = malloc(sizeof *writeback);
    if (!writeback)
        return -ENOMEM;
    *writeback = (struct writeback){
        .config = *config,
        .cache = cache,
        .health_config = {config->store_timeout_ns, report_health, note_timeout, writeback},
        .pipelines = calloc(config->layout->member_count, sizeof *writeback->pipelines),
        .pipeline_count = config->layout->member_count,
    };
    if (!writeback->pipelines)
        return -ENOMEM;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        pipeline_init(&writeback->pipelines[member], writeback, config->stores[member], member);
    if (config->orders_writes) {
        writeback->epochs = calloc(1, sizeof *writeback->epochs);
        if (!writeback->epochs || epochs_open(writeback->epochs, writeback, now_ns))
            return -ENOMEM;
    }

    uint32_t open = cache_open_epoch(cache);
    for (uint32_t epoch = writeback->epochs ? writeback->epochs->oldest : open; epoch != open + 1; epoch++)
        inherit(writeback, epoch, now_ns);
    /* What an earlier worker left is of unknown age, so it is due. */
    if (!config->writes_lazily)
        writeback->aged_through_ns = writeback->last_stamp_ns;
    measure_drain_rate(writeback, now_ns);
    return 0;
}

void writeback_retune(struct writeback *writeback, uint64_t delay_ns, uint64_t max_rate, uint64_t store_timeout_ns)
{
    writeback->config.delay_ns = delay_ns;
    writeback->config.max_rate = max_rate;
    writeback->config.store_timeout_ns = writeback->health_config.timeout_ns = store_timeout_ns;
    if (writeback->epochs)
        lag_retune(&writeback->epochs->lag, delay_ns, max_rate, writeback->pipeline_count);
}

void writeback_close(struct writeback *writeback)
{
    if (!writeback)
        return;
    if (writeback->epochs)
        epochs_close(writeback->epochs);
    free(writeback->epochs);
    free(writeback->pipelines);
    free(writeback);
}

/* Whether any store, or the journal, is failing or has stopped answering. */
static bool is_failing(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        if (writeback_member_is_failing(writeback, member))
            return true;
    const struct epochs *epochs = writeback->epochs;
    return writeback->timeout_error ||
           (epochs && (health_error(&epochs->journal.health) || health_error(&epochs->journal.witness_health)));
}

bool writeback_is_at_limit(const struct writeback *writeback)
{
    return writeback->dirty_frames >= writeback->marks.limit_frames;
}

bool writeback_has_room(const struct writeback *writeback)
{
    return !writeback->epochs || !epochs_are_full(writeback->epochs);
}

/* When the limits on dirty memory and on a deferred disk's backlog let a writer pass, whatever the throttle's delay. */
static uint64_t within_limits_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    /* Where frames are never cleaned, a writer at the limit is refused instead of kept waiting. */
    if (writeback->config.holds_changes)
        return 0;
    if (writeback_is_at_limit(writeback) || !writeback_has_room(writeback))
        return NEVER_NS;
    return writeback->epochs ? epochs_admit_at_ns(writeback->epochs, now_ns) : 0;
}

static uint64_t throttled_until_ns(const struct writeback *writeback, uint64_t now_ns)
{
    if (writeback->config.holds_changes)
        return 0;
    bool may_be_throttled = writeback->epochs || writeback->dirty_frames > writeback->marks.throttle_frames ||
                            backlog_is_bounded(writeback, now_ns);
    return may_be_throttled ? writeback->writers_resume_ns : 0;
}

uint64_t writeback_admits_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    uint64_t limits_ns = within_limits_at_ns(writeback, now_ns), throttled_ns = throttled_until_ns(writeback, now_ns);
    return MAX(limits_ns, throttled_ns - MIN(throttled_ns, THROTTLE_SLACK_NS));
}

uint64_t writeback_wakes_writers_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    uint64_t limits_ns = within_limits_at_ns(writeback, now_ns), throttled_ns = throttled_until_ns(writeback, now_ns);
    return MAX(limits_ns, throttled_ns);
}

bool writeback_is_late(const struct writeback *writeback, uint64_t now_ns)
{
    return epochs_are_late(writeback->epochs, now_ns);
}

bool writeback_is_cleaning(const struct writeback *writeback)
{
    const struct cache *cache = writeback->cache;
    return !writeback->config.holds_changes && !writeback_member_is_failing(writeback, 0) &&
           (cache_scan_was_cut_short(cache) || cache_next_laundry(cache) != NO_FRAME ||
            writeback->dirty_frames > writeback->pipelines[0].unsent.count);
}

uint64_t writeback_range_limit_pages(const struct writeback *writeback, enum range_kind kind)
{
    return zeroing_slice_pages(writeback, kind);
}

bool writeback_admits_range(const struct writeback *writeback, enum range_kind kind, uint64_t now_ns)
{
    return zeroing_has_room(writeback, kind, is_failing(writeback)) &&
           (!writeback->epochs || epochs_admit_at_ns(writeback->epochs, now_ns) <= now_ns);
}

/* By how much a page that is new to the open epoch changes its count of runs: it may start one, or join two. */
static int count_new_runs(const struct cache *cache, uint64_t page)
{
    uint32_t epoch = cache_open_epoch(cache);
    return 1 - is_dirty_in(cache, page - 1, epoch) - is_dirty_in(cache, page + 1, epoch);
}

/*
 * An unsent frame keeps its stamp, as a flush may be waiting for it (invariant 3). If no flush can ever wait, a disk
 * that writes lazily moves the frame to the back of the unsent list instead, so that a page which keeps being written
 * is never sent.
 */
static bool restamps_unsent(const struct writeback *writeback)
{
    return writeback->config.writes_lazily && writeback->config.flushes_are_free &&
           !writeback_member_is_failing(writeback, 0);
}

bool writeback_takes_overwrites(const struct writeback *writeback)
{
    /* The first write after a flush makes the open epoch span that flush. */
    const struct epochs *epochs = writeback->epochs;
    return !epochs || !epochs->follows_flush ||
           epochs->slots[cache_open_epoch(writeback->cache) % EPOCH_SLOTS].spans_flush;
}

bool writeback_may_overwrite(const struct writeback *writeback, uint32_t frame)
{
    const struct cache *cache = writeback->cache;
    if (cache_stage(cache, frame) != STAGE_UNSENT)
        return false;
    if (!restamps_unsent(writeback) || writeback->config.holds_changes)
        return true;
    /* The frame is not about to be sent while it is in the younger half of the list, so its move can wait till then. */
    uint64_t stamp_ns = cache_stamp_ns(cache, frame);
    return writeback->last_stamp_ns - stamp_ns <= stamp_ns - pipeline_oldest_unsent_ns(&writeback->pipelines[0]);
}

void writeback_dirtied(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    struct cache *cache = writeback->cache;
    enum stage stage = cache_stage(cache, frame);
    uint64_t delay_ns = 0;
    if (stage == STAGE_NONE)
        delay_ns = throttle_delay_ns(&writeback->marks, writeback->dirty_frames, writeback->drain_bytes_per_second);

    if (stage != STAGE_UNSENT || restamps_unsent(writeback)) {
        writeback_forget(writeback, frame);
        enqueue(writeback, frame, now_ns);
        cache_redirtied(cache, frame);
        flusher_check_marks(writeback, now_ns);
    }

    if (writeback->epochs) {
        struct epoch_gain gain = {0};
        if (stage == STAGE_NONE)
            gain = (struct epoch_gain){.frames = 1, .runs = count_new_runs(cache, cache_tag(cache, frame).page)};
        uint64_t lag_ns = epochs_join(writeback->epochs, gain, now_ns);
        delay_ns = MAX(delay_ns, lag_ns);
    } else if (stage == STAGE_NONE && backlog_is_bounded(writeback, now_ns)) {
        uint64_t flushes_ns = backlog_delay_ns(writeback_pipeline_of(writeback, frame), now_ns);
        delay_ns = MAX(delay_ns, flushes_ns);
    }
    if (stage == STAGE_NONE)
        writeback->writers_resume_ns = MAX(writeback->writers_resume_ns, now_ns) + delay_ns;
}

void writeback_replaced(struct writeback *writeback, uint32_t original, uint32_t copy)
{
    if (cache_stage(writeback->cache, original) == STAGE_UNSENT) {
        cache_set_stage(writeback->cache, copy, STAGE_UNSENT);
        cache_set_stamp_ns(writeback->cache, copy, cache_stamp_ns(writeback->cache, original));
        backlog_add(writeback_pipeline_of(writeback, original), copy, original);
        writeback->dirty_frames++;
    }
    writeback_forget(writeback, original);
}

static void drop_range(struct writeback *writeback, uint32_t slot)
{
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        struct range_part *part = &writeback->pipelines[member].ranges[slot];
        if (part->stage == STAGE_UNSENT)
            cache_retire_range(writeback->cache, slot, member);
        part->stage = STAGE_NONE;
    }
}

void writeback_range_added(struct writeback *writeback, uint32_t slot, uint32_t replaced, uint64_t inherited_ns,
                           uint64_t now_ns)
{
    enqueue_range(writeback, slot, inherited_ns, now_ns);
    if (!writeback->epochs)
        return;
    struct epoch_gain gain = {.ranges = 1, .runs = 1, .zeroing_ns = record_cost_ns(writeback, slot)};
    if (replaced != NO_RANGE) {
        gain = (struct epoch_gain){.zeroing_ns = gain.zeroing_ns - record_cost_ns(writeback, replaced)};
        drop_range(writeback, replaced);
    }
    epochs_join(writeback->epochs, gain, now_ns);
}

void writeback_note_flush(struct writeback *writeback, uint64_t now_ns)
{
    epochs_note_flush(writeback->epochs, now_ns);
}

uint64_t writeback_take_ticket(struct writeback *writeback, uint64_t now_ns)
{
    return writeback_stamp(writeback, now_ns);
}

uint64_t writeback_oldest_ns(const struct writeback *writeback)
{
    return writeback->epochs ? epochs_oldest_ns(writeback->epochs) : pipelines_oldest_ns(writeback);
}

uint64_t writeback_durable_before_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = writeback_oldest_ns(writeback);
    return oldest_ns > writeback->barrier_ns ? oldest_ns : 0;
}

uint64_t writeback_drained_before_ns(const struct writeback *writeback)
{
    uint64_t before_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        if (writeback->pipelines[member].store->needs_drain)
            before_ns = MIN(before_ns, writeback->pipelines[member].drained_ns);
    return before_ns;
}

void writeback_saw_read(struct writeback *writeback, unsigned member, uint64_t now_ns)
{
    pacer_saw_read(&writeback->pipelines[member].pacer, now_ns);
}

void writeback_read_failed(struct writeback *writeback, unsigned member, int error, uint64_t now_ns)
{
    pipeline_fail_to_read(&writeback->pipelines[member], error, now_ns);
}

void writeback_read_timed_out(struct writeback *writeback, unsigned member)
{
    if (pipeline_oldest_ns(&writeback->pipelines[member]) != NEVER_NS)
        writeback->timeout_error = -ETIMEDOUT;
}

bool writeback_member_is_failing(const struct writeback *writeback, unsigned member)
{
    return health_error(&writeback->pipelines[member].health);
}

uint32_t writeback_holding_limit(uint64_t size_bytes, uint32_t memory_frames)
{
    /* Some memory stays clean, so that a read always finds a frame. That is needless if every page can have one. */
    if (memory_frames >= divide_up(size_bytes, FRAME_BYTES))
        return memory_frames;
    return memory_frames - MIN(memory_frames, MAX(2, memory_frames / 32));
}

uint32_t writeback_set_memory(struct writeback *writeback, uint32_t memory_frames)
{
    if (writeback->config.holds_changes) {
        uint32_t limit = writeback_holding_limit(cache_disk_bytes(writeback->cache), memory_frames);
        writeback->marks = (struct dirty_marks){limit, limit, limit, limit, 1};
        return limit;
    }
    /* A compressed store has already taken the memory that the cache loses, so there the limit falls at once. */
    uint32_t dirty_frames = writeback->config.compresses ? 0 : writeback->dirty_frames;
    writeback->marks = throttle_marks(&writeback->marks, memory_frames, dirty_frames, writeback->config.writes_lazily);
    if (writeback->starts_early) {
        writeback->marks.high_frames = MAX(1, writeback->marks.limit_frames / 4);
        writeback->marks.low_frames = writeback->marks.high_frames - MAX(1, writeback->marks.high_frames / 16);
    }
    return writeback->marks.limit_frames;
}

void writeback_set_early(struct writeback *writeback, bool starts_early)
{
    writeback->starts_early = starts_early;
}

/*
 * Makes frames due by age, and returns when the next will be. Once any frame is --delay old, all that are half as old
 * go with it, so that a trickle is written in batches.
 */
static uint64_t check_ages(struct writeback *writeback, uint64_t now_ns)
{
    uint64_t next_ns = NEVER_NS, delay_ns = writeback->config.delay_ns;
    for (unsigned member = 0;
         member < writeback->pipeline_count && !writeback->config.writes_lazily && !writeback->epochs; member++) {
        uint64_t stamp_ns = pipeline_oldest_unsent_ns(&writeback->pipelines[member]);
        if (stamp_ns == NEVER_NS || stamp_ns <= writeback->aged_through_ns)
            continue;
        if (stamp_ns + delay_ns <= now_ns)
            writeback->aged_through_ns = now_ns - delay_ns / 2;
        else
            next_ns = MIN(next_ns, stamp_ns + delay_ns);
    }
    return next_ns;
}

uint64_t writeback_run(struct writeback *writeback, struct writeback_demand demand, uint64_t now_ns)
{
    backlog_follow_flushes(writeback, now_ns);
    writeback->first_ticket_ns = demand.first_ticket_ns ? MAX(demand.first_ticket_ns, writeback->barrier_ns) : 0;
    writeback->last_ticket_ns = demand.last_ticket_ns ? MAX(demand.last_ticket_ns, writeback->barrier_ns) : 0;
    writeback->drain_ticket_ns = demand.drain_ticket_ns;
    measure_drain_rate(writeback, now_ns);
    check_ages(writeback, now_ns);
    flusher_check_marks(writeback, now_ns);
    uint64_t next_ns = NEVER_NS;
    if (writeback->epochs)
        next_ns = epochs_run(writeback->epochs, demand.lacks_room, now_ns);
    else if (!writeback->config.holds_changes && cache_next_laundry(writeback->cache) != NO_FRAME)
        flusher_take_laundry(writeback);

    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        struct pipeline *pipeline = &writeback->pipelines[member];
        uint64_t send_ns = flusher_run(pipeline, now_ns);
        uint64_t flush_ns = pipeline_flush(pipeline, now_ns);
        uint64_t watch_ns = pipeline_watch(pipeline, now_ns);
        next_ns = MIN(MIN(next_ns, send_ns), MIN(flush_ns, watch_ns));
    }
    uint64_t aged_ns = writeback->aged_through_ns, age_ns = check_ages(writeback, now_ns);

    return aged_ns == writeback->aged_through_ns ? MIN(next_ns, age_ns) : now_ns;
}

bool writeback_review_lag(struct writeback *writeback, uint64_t now_ns)
{
    return writeback->epochs && epochs_review_lag(writeback->epochs, is_failing(writeback), now_ns);
}

static bool is_only_full(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        if (writeback_member_is_failing(writeback, member) && !pipeline_is_full(&writeback->pipelines[member]))
            return false;
    return !writeback->epochs && error_means_full(writeback->timeout_error);
}

struct writeback_timeout writeback_take_timeout(struct writeback *writeback)
{
    struct writeback_timeout timeout = {writeback->timeout_error, writeback->timeout_error && is_only_full(writeback)};
    writeback->timeout_error = 0;
    return timeout;
}
