/*
 * The *backlog* is the time that a store should need for its unsent frames, by the pacer's model of its cost. A flush
 * waits for all of it, so it is kept short while clients flush often.
 */
#include "core/writeback/state.h"

/*
 * Flushes that are at most this far apart form a *series*. A file system's own commit, every five seconds, does not
 * continue one. Nor is a series frequent until it has lasted a while, since one commit may send a few flushes in a row.
 */
#define LONGEST_FLUSH_GAP_NS (2 * SECOND_NS)
#define SHORTEST_SERIES_NS (500 * MILLISECOND_NS)

/*
 * The marks on the backlog while flushes are frequent. Writers settle half way between the last two. Lower marks would
 * shorten a flush, but leave a seeking disk too little to sort, and a volume that charges by the request to merge.
 */
#define LOW_NS (25 * MILLISECOND_NS)
#define HIGH_NS (50 * MILLISECOND_NS)
#define THROTTLE_NS (100 * MILLISECOND_NS)
#define LIMIT_NS (300 * MILLISECOND_NS)

/* A backlog that is already long when the flushes begin does not stop writers. It slows them by this factor. */
#define MOST_SLOWDOWN 8.0

/* ---- What is unsent ---- */

uint32_t pipeline_unsent_frame(const struct pipeline *pipeline, uint64_t member_page)
{
    const struct writeback *writeback = pipeline->writeback;
    const struct layout *layout = writeback->config.layout;
    if (member_page * FRAME_BYTES >= layout->member_bytes[pipeline->member])
        return NO_FRAME;
    uint64_t page = layout_disk_offset(layout, pipeline->member, member_page * FRAME_BYTES) / FRAME_BYTES;
    uint32_t epoch = writeback->epochs ? writeback->epochs->oldest : cache_open_epoch(writeback->cache);
    uint32_t frame = cache_find_dirty(writeback->cache, page, epoch);
    return frame != NO_FRAME && cache_stage(writeback->cache, frame) == STAGE_UNSENT ? frame : NO_FRAME;
}

/* How many runs the frame adds to those of the other unsent frames: it may start one, lengthen one, or join two. */
static int runs_added_by(const struct pipeline *pipeline, uint32_t frame)
{
    if (pipeline->writeback->epochs)
        return 0;
    uint64_t member_page = writeback_place_of(pipeline->writeback, frame).offset / FRAME_BYTES;
    return 1 - (member_page && pipeline_unsent_frame(pipeline, member_page - 1) != NO_FRAME) -
           (pipeline_unsent_frame(pipeline, member_page + 1) != NO_FRAME);
}

void backlog_add(struct pipeline *pipeline, uint32_t frame, uint32_t before)
{
    frame_list_insert(&pipeline->unsent, frame, before);
    pipeline->unsent_runs += (uint32_t)runs_added_by(pipeline, frame);
}

void backlog_remove(struct pipeline *pipeline, uint32_t frame)
{
    frame_list_remove(&pipeline->unsent, frame);
    pipeline->unsent_runs -= (uint32_t)runs_added_by(pipeline, frame);
}

uint64_t backlog_ns(const struct pipeline *pipeline, uint64_t now_ns)
{
    const struct writeback *writeback = pipeline->writeback;
    uint64_t runs =
        writeback->epochs ? epochs_runs(writeback->epochs) / writeback->pipeline_count : pipeline->unsent_runs;
    /* A run that follows on from the last write needs no seek. Nor would it ever correct a seek's cost. */
    if (!writeback->epochs && runs &&
        pipeline_unsent_frame(pipeline, pipeline->last_write_end / FRAME_BYTES) != NO_FRAME)
        runs--;
    uint64_t frames = pipeline->unsent.count;
    return pacer_forecast_ns(&pipeline->pacer, frames * FRAME_BYTES, MIN(runs, frames), now_ns);
}

/* ---- Keeping it short ---- */

void writeback_saw_client_flush(struct writeback *writeback, uint64_t now_ns)
{
    struct flush_series *series = &writeback->flush_series;
    if (now_ns >= series->ends_ns)
        series->began_ns = now_ns;
    series->ends_ns = now_ns + LONGEST_FLUSH_GAP_NS;
    series->is_frequent = now_ns - series->began_ns >= SHORTEST_SERIES_NS;
}

/*
 * The delays for a backlog come from a forecast, which one stall of a store can make far too long. Only more writes can
 * correct it, so what is left of those delays is dropped as soon as the stores idle and the backlog is low.
 */
static void release_writers_if_idle(struct writeback *writeback, uint64_t now_ns)
{
    if (!backlog_is_bounded(writeback, now_ns) || writeback->dirty_frames > writeback->marks.throttle_frames)
        return;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        if (writeback->pipelines[member].writing_frames)
            return;
    if (backlog_level(writeback, now_ns) == BACKLOG_LOW)
        writeback->writers_resume_ns = MIN(writeback->writers_resume_ns, now_ns);
}

void backlog_follow_flushes(struct writeback *writeback, uint64_t now_ns)
{
    release_writers_if_idle(writeback, now_ns);
    /* The gap counts from the end of a flush, as its client could not send another sooner. */
    struct flush_series *series = &writeback->flush_series;
    if (writeback->first_ticket_ns && now_ns < series->ends_ns)
        series->ends_ns = now_ns + LONGEST_FLUSH_GAP_NS;
}

enum backlog_level backlog_level(const struct writeback *writeback, uint64_t now_ns)
{
    if (!backlog_is_bounded(writeback, now_ns))
        return BACKLOG_LOW;
    uint64_t longest_ns = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        uint64_t member_ns = backlog_ns(&writeback->pipelines[member], now_ns);
        longest_ns = MAX(longest_ns, member_ns);
    }
    if (longest_ns >= HIGH_NS)
        return BACKLOG_HIGH;
    return longest_ns <= LOW_NS ? BACKLOG_LOW : BACKLOG_BETWEEN;
}

uint64_t backlog_delay_ns(const struct pipeline *pipeline, uint64_t now_ns)
{
    const struct writeback *writeback = pipeline->writeback;
    uint64_t level_ns = backlog_is_bounded(writeback, now_ns) ? backlog_ns(pipeline, now_ns) : 0;
    if (level_ns <= THROTTLE_NS)
        return 0;
    /*
     * The members of a stripe work side by side, so each frame costs the disk only a part of what it costs its store.
     */
    double frame_ns = (double)level_ns / pipeline->unsent.count;
    uint64_t delay_ns = throttle_curve_ns(level_ns, THROTTLE_NS, LIMIT_NS, frame_ns / writeback->pipeline_count);
    return MIN(delay_ns, (uint64_t)(MOST_SLOWDOWN * frame_ns));
}
