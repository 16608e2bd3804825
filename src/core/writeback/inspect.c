/* Looking at write-back without changing it: statistics, and the checks that tests make. */
#include "core/writeback/state.h"

uint32_t writeback_dirty_frames(const struct writeback *writeback)
{
    return writeback->dirty_frames;
}

uint64_t writeback_drain_rate(const struct writeback *writeback)
{
    return writeback->drain_bytes_per_second;
}

static struct writeback_store_stats stats_of(const struct pacer *pacer, const struct health *health, uint64_t now_ns)
{
    return (struct writeback_store_stats){
        .in_flight_bytes = pacer_in_flight_bytes(pacer),
        .window_bytes = pacer_window_bytes(pacer, now_ns),
        .bytes_per_second = pacer_bytes_per_second(pacer),
        .latency_ns = pacer_latency_ns(pacer),
        .errors = health_failures(health),
        .error = health_error(health),
        .failing_ns = health_failing_ns(health, now_ns),
    };
}

struct writeback_store_stats writeback_member_stats(const struct writeback *writeback, unsigned member, uint64_t now_ns)
{
    const struct pipeline *pipeline = &writeback->pipelines[member];
    struct writeback_store_stats stats = stats_of(&pipeline->pacer, &pipeline->health, now_ns);
    stats.writes = pipeline->writes;
    stats.written_bytes = pipeline->written_bytes;
    stats.flushes = pipeline->flushes;

    /* While a commit cannot read its witnesses from this member, the member is at fault and not the journal. */
    const struct journal_writer *journal = writeback->epochs ? &writeback->epochs->journal : NULL;
    if (journal && journal->witness_store == pipeline->store && health_error(&journal->witness_health)) {
        stats.error = health_error(&journal->witness_health);
        stats.failing_ns = health_failing_ns(&journal->witness_health, now_ns);
    }
    return stats;
}

/*
 * Frames that have been sent but are not yet durable may still be in the store's own cache, so their bytes count too.
 */
static uint64_t writing_ns(const struct writeback *writeback, uint64_t now_ns)
{
    uint64_t longest_ns = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        const struct pipeline *pipeline = &writeback->pipelines[member];
        const struct pacer *pacer = &pipeline->pacer;
        uint64_t sent_frames =
            pipeline->writing_frames + pipeline->written.count + pipeline->flushing.count + pipeline->suspect.count;
        if ((sent_frames || pipeline->unsent.count) && !pacer_bytes_per_second(pacer))
            return NEVER_NS;
        uint64_t member_ns =
            backlog_ns(pipeline, now_ns) + pacer_forecast_ns(pacer, sent_frames * FRAME_BYTES, 0, now_ns);
        longest_ns = MAX(longest_ns, member_ns);
    }
    return longest_ns;
}

struct writeback_stats writeback_get_stats(const struct writeback *writeback, uint64_t now_ns)
{
    struct writeback_stats stats = {
        .marks = writeback->marks,
        .writing_ns = writing_ns(writeback, now_ns),
        .zeroing_ns = zeroing_backlog_ns(writeback),
        .oldest_in_stores_ns = pipelines_oldest_ns(writeback),
    };
    stats.oldest_unsafe_ns = stats.oldest_in_stores_ns;
    if (!writeback->epochs)
        return stats;

    const struct journal_writer *journal = &writeback->epochs->journal;
    stats.oldest_unsafe_ns = epochs_oldest_unsafe_ns(writeback->epochs);
    stats.unjournaled_frames = epochs_unjournaled_frames(writeback->epochs);
    stats.journal = stats_of(&journal->pacer, &journal->health, now_ns);
    stats.journal.writes = journal->writes;
    stats.journal.written_bytes = journal->written_bytes;
    stats.journal.flushes = journal->flushes;
    return stats;
}

static const char *check_list(const struct writeback *writeback, const struct frame_list *list, enum stage stage)
{
    if (!frame_list_is_sound(list))
        return "the write-back lists are sound";
    uint64_t stamp_ns = 0;
    for (uint32_t frame = list->first; frame != NO_FRAME; frame = frame_list_next(list, frame)) {
        if (cache_stage(writeback->cache, frame) != stage)
            return "a frame is on the list of its stage";
        if (stage == STAGE_UNSENT && cache_stamp_ns(writeback->cache, frame) < stamp_ns)
            return "unsent frames are in the order of their stamps";
        stamp_ns = cache_stamp_ns(writeback->cache, frame);
    }
    return NULL;
}

static uint32_t count_unsent_runs(const struct pipeline *pipeline)
{
    uint32_t runs = 0;
    const struct frame_list *unsent = &pipeline->unsent;
    for (uint32_t frame = unsent->first; frame != NO_FRAME; frame = frame_list_next(unsent, frame)) {
        uint64_t member_page = writeback_place_of(pipeline->writeback, frame).offset / FRAME_BYTES;
        runs += pipeline_unsent_frame(pipeline, member_page + 1) == NO_FRAME;
    }
    return runs;
}

static const char *check_pipeline(const struct writeback *writeback, const struct pipeline *pipeline)
{
    const char *broken = check_list(writeback, &pipeline->unsent, STAGE_UNSENT);
    broken = broken ? broken : check_list(writeback, &pipeline->written, STAGE_WRITTEN);
    broken = broken ? broken : check_list(writeback, &pipeline->flushing, STAGE_FLUSHING);
    broken = broken ? broken : check_list(writeback, &pipeline->suspect, STAGE_SUSPECT);
    if (broken)
        return broken;
    if (!writeback->epochs && pipeline->unsent_runs != count_unsent_runs(pipeline))
        return "the count of unsent runs is right";
    if ((pipeline->written.count && pipeline->written_oldest_ns == NEVER_NS) ||
        (pipeline->flushing.count && pipeline->flushing_oldest_ns == NEVER_NS))
        return "a stage that holds frames holds a stamp";
    for (uint32_t slot = 0; slot < RANGE_SLOTS; slot++)
        if ((pipeline->ranges[slot].stage != STAGE_NONE) !=
            (cache_range(writeback->cache, slot)->members >> pipeline->member & 1))
            return "a pipeline has a part in each range record that names it";
    return NULL;
}

const char *writeback_check(const struct writeback *writeback)
{
    uint32_t staged = 0, dirty = 0;
    for (const struct pipeline *pipeline = writeback->pipelines;
         pipeline < writeback->pipelines + writeback->pipeline_count; pipeline++) {
        const char *broken = check_pipeline(writeback, pipeline);
        if (broken)
            return broken;
        staged += pipeline->unsent.count + pipeline->writing_frames + pipeline->written.count +
                  pipeline->flushing.count + pipeline->suspect.count;
    }
    const struct cache *cache = writeback->cache;
    for (uint32_t frame = 0; frame < cache_frames_end(cache); frame++) {
        bool is_dirty = cache_is_dirty(cache, frame);
        if (is_dirty != (cache_stage(cache, frame) != STAGE_NONE))
            return "dirty frames, and no others, are in the pipeline";
        dirty += is_dirty;
    }
    return staged == dirty && dirty == writeback->dirty_frames ? NULL : "the count of dirty frames is right";
}
