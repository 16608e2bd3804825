/* The flusher chooses what a pipeline sends next: which frames, merged with which neighbours, or which range record. */
#include "core/writeback/state.h"

#include <stdlib.h>

/* Under --max-rate a write is at most this long, so that the cap holds over short times too. */
#define RATE_GRAIN_NS (20 * MILLISECOND_NS)

/* A sweep follows a run of neighbours this far beyond its own pages. Seeks then take under a tenth of the time. */
enum { MAX_RUN_PAGES = 4096 };

/* Long writes end at a multiple of this, so that a stream does not split a store's own larger blocks. */
enum { ALIGNMENT_PAGES = 16 };

/* The most zeroes and trims that one store is sent at once. */
enum { MAX_FRAGMENTS_IN_FLIGHT = 8 };

/* ---- Clusters: frames that are neighbours on the member, even across the pieces of a stripe, go in one write ---- */

/* The bytes of the frame to write, as one run of whole blocks of the store. It is empty if some must first be read. */
static struct span writable_part(const struct pipeline *pipeline, uint32_t frame)
{
    struct tag tag = cache_tag(pipeline->writeback->cache, frame);
    if (tag.valid == ALL_SECTORS)
        return (struct span){0, FRAME_BYTES};
    uint64_t first_sector = (uint64_t)__builtin_ctz(tag.dirty), end_sector = (uint64_t)(32 - __builtin_clz(tag.dirty));
    struct span part = {round_down(first_sector * SECTOR_BYTES, pipeline->store->block_bytes),
                        round_up(end_sector * SECTOR_BYTES, pipeline->store->block_bytes)};
    bool is_valid = !(sectors_touched((uint32_t)part.start, (uint32_t)(part.end - part.start)) & ~tag.valid);
    return is_valid ? part : (struct span){0, 0};
}

/* What can be sent now of the frame at this page; empty if nothing can. */
static struct span sendable_part(const struct pipeline *pipeline, uint64_t member_page, uint32_t *frame)
{
    *frame = pipeline_unsent_frame(pipeline, member_page);
    struct span bytes = {member_page * FRAME_BYTES, (member_page + 1) * FRAME_BYTES};
    if (*frame == NO_FRAME || pipeline_is_blocked(pipeline, bytes, cache_sequence(pipeline->writeback->cache, *frame)))
        return (struct span){0, 0};
    return writable_part(pipeline, *frame);
}

static void add_frame(struct transfer *transfer, uint32_t frame, struct span part)
{
    struct pipeline *pipeline = transfer->pipeline;
    struct cache *cache = pipeline->writeback->cache;
    ASSERT_SLOW(cache_stage(cache, frame) == STAGE_UNSENT);
    backlog_remove(pipeline, frame);
    cache_set_stage(cache, frame, STAGE_WRITING);
    pipeline->writing_frames++;
    /* Invariant 4: the pin keeps the frame from changing until the write has ended. */
    cache_begin_io(cache, frame);
    transfer->frame_count++;
    transfer->oldest_ns = MIN(transfer->oldest_ns, cache_stamp_ns(cache, frame));

    struct store_io *io = &transfer->queued_io.io;
    char *bytes = (char *)cache_bytes(cache, frame) + part.start;
    uint64_t member_bytes = pipeline->writeback->config.layout->member_bytes[pipeline->member];
    size_t length = MIN(part.end - part.start, member_bytes - io->offset - io->length);
    struct iovec *last = io->segment_count ? &transfer->segments[io->segment_count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == bytes) {
        last->iov_len += length;
    } else {
        transfer->segment_frames[io->segment_count].first = frame;
        transfer->segments[io->segment_count++] = (struct iovec){bytes, length};
    }
    transfer->segment_frames[io->segment_count - 1].end = frame + 1;
    io->length += length;
}

/* Sends the member's page with its unsent neighbours, up to write_bytes. Returns whether it did. */
static bool send_cluster(struct pipeline *pipeline, uint64_t member_page, uint64_t write_bytes, uint64_t now_ns)
{
    const struct writeback_config *config = &pipeline->writeback->config;
    uint64_t most_pages = write_bytes / FRAME_BYTES;
    uint32_t frame;
    struct span part = sendable_part(pipeline, member_page, &frame);
    if (!part.end) {
        if (frame != NO_FRAME && !writable_part(pipeline, frame).end)
            config->complete_frame(config->context, frame, now_ns);
        return false;
    }

    for (uint64_t steps = 1; steps < most_pages && member_page && !part.start; steps++) {
        uint32_t earlier;
        struct span earlier_part = sendable_part(pipeline, member_page - 1, &earlier);
        if (earlier_part.end != FRAME_BYTES)
            break;
        member_page--;
        frame = earlier;
        part = earlier_part;
    }

    if (most_pages % ALIGNMENT_PAGES == 0)
        most_pages -= member_page % ALIGNMENT_PAGES;

    struct transfer *transfer = pipeline_begin_transfer(pipeline);
    transfer->queued_io.io.op = STORE_WRITE;
    transfer->queued_io.io.offset = member_page * FRAME_BYTES + part.start;
    for (;;) {
        add_frame(transfer, frame, part);
        if (transfer->frame_count == most_pages || transfer->queued_io.io.segment_count == STORE_MAX_SEGMENTS ||
            part.end != FRAME_BYTES)
            break;
        part = sendable_part(pipeline, ++member_page, &frame);
        if (!part.end || part.start)
            break;
    }
    pipeline->run_pages.end = transfer->queued_io.io.offset / FRAME_BYTES + transfer->frame_count;
    pipeline_send(transfer, now_ns);
    return true;
}

/* ---- Range records ---- */

/* Whether a record that is stamped up to through_ns is being written or flushed. */
static bool has_range_under_way(const struct pipeline *pipeline, uint64_t through_ns)
{
    const struct cache *cache = pipeline->writeback->cache;
    for (uint32_t at = 0; at < cache_range_count(cache); at++) {
        const struct range_part *part = &pipeline->ranges[cache_range_slot(cache, at)];
        if (part->oldest_ns <= through_ns &&
            (part->in_flight || part->stage == STAGE_WRITTEN || part->stage == STAGE_FLUSHING))
            return true;
    }
    return false;
}

static void describe_as_data(struct transfer *transfer)
{
    struct store_io *io = &transfer->queued_io.io;
    io->op = STORE_WRITE;
    for (uint64_t at = 0; at < io->length; at += FRAME_BYTES)
        transfer->segments[io->segment_count++] =
            (struct iovec){(void *)cache_zero_frame, MIN(FRAME_BYTES, io->length - at)};
}

static bool send_fragment(struct pipeline *pipeline, uint32_t slot, uint64_t write_bytes, uint64_t now_ns)
{
    const struct range_record *record = cache_range(pipeline->writeback->cache, slot);
    struct range_part *part = &pipeline->ranges[slot];
    uint64_t most_bytes = zeroing_fragment_bytes(pipeline, record->kind, write_bytes);
    struct span fragment = {part->sent_to, MIN(part->bytes.end, part->sent_to + most_bytes)};
    if (pipeline_is_blocked(pipeline, fragment, record->sequence))
        return false;

    struct transfer *transfer = pipeline_begin_transfer(pipeline);
    struct store_io *io = &transfer->queued_io.io;
    transfer->range = slot;
    io->op = record->kind == RANGE_TRIM ? STORE_TRIM : STORE_ZERO;
    io->keep_allocated = record->kind == RANGE_ZERO_ALLOCATED;
    io->offset = fragment.start;
    io->length = fragment.end - fragment.start;
    if (zeroing_writes_data(pipeline, record->kind))
        describe_as_data(transfer);
    part->sent_to = fragment.end;
    part->in_flight++;
    pipeline_send(transfer, now_ns);
    return true;
}

/* Sends a fragment of the oldest record that is stamped up to through_ns. Returns whether it did. */
static bool send_range_fragment(struct pipeline *pipeline, uint64_t through_ns, uint64_t write_bytes, uint64_t now_ns)
{
    uint32_t in_flight =
        (uint32_t)__builtin_popcountll(pipeline->busy_transfers) - pacer_in_flight_writes(&pipeline->pacer);
    const struct cache *cache = pipeline->writeback->cache;
    for (uint32_t at = 0; at < cache_range_count(cache) && in_flight < MAX_FRAGMENTS_IN_FLIGHT; at++) {
        const struct range_part *part = &pipeline->ranges[cache_range_slot(cache, at)];
        if (part->stage == STAGE_UNSENT && !part->is_suspect && part->sent_to < part->bytes.end &&
            part->oldest_ns <= through_ns)
            return send_fragment(pipeline, cache_range_slot(cache, at), write_bytes, now_ns);
    }
    return false;
}

/* ---- Sweeps, and the choice between frames and records ---- */

static int compare_pages(const void *one, const void *other)
{
    uint64_t left = *(const uint64_t *)one, right = *(const uint64_t *)other;
    return (left > right) - (left < right);
}

void flusher_check_marks(struct writeback *writeback, uint64_t now_ns)
{
    uint32_t unsent = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        unsent += writeback->pipelines[member].unsent.count;
    enum backlog_level level = backlog_level(writeback, now_ns);
    if (unsent <= writeback->marks.low_frames && level == BACKLOG_LOW)
        writeback->is_lowering = false;
    else if ((unsent >= writeback->marks.high_frames || level == BACKLOG_HIGH) && !writeback->is_lowering)
        writeback->is_lowering = *writeback->config.wants_poll = true;
}

/* Frames stamped up to here are waited for, must be written again, or are of the epoch whose turn it is. */
static uint64_t urgent_through_ns(const struct pipeline *pipeline)
{
    const struct writeback *writeback = pipeline->writeback;
    if (writeback->epochs)
        return epochs_sendable_through_ns(writeback->epochs);
    return MAX(writeback->last_ticket_ns, health_error(&pipeline->health) ? pipeline->redo_through_ns : 0);
}

/* Frames stamped up to here are urgent, are old enough, or go because there is too much unsent data. */
static uint64_t due_through_ns(const struct pipeline *pipeline)
{
    const struct writeback *writeback = pipeline->writeback;
    if (writeback->config.holds_changes)
        return 0;
    if (writeback->epochs)
        return urgent_through_ns(pipeline);
    return writeback->is_lowering ? NEVER_NS : MAX(urgent_through_ns(pipeline), writeback->aged_through_ns);
}

static bool has_frames_through(const struct pipeline *pipeline, uint64_t stamp_ns)
{
    return pipeline->unsent.count && pipeline_oldest_unsent_ns(pipeline) <= stamp_ns;
}

static bool is_sweep_over(const struct pipeline *pipeline)
{
    return pipeline->sweep_next == pipeline->sweep_count;
}

static void begin_sweep(struct pipeline *pipeline, bool is_laundry)
{
    pipeline->sweep_count = pipeline->sweep_next = 0;
    pipeline->sweep_is_laundry = is_laundry;
    pipeline->sweep_was_useful = false;
}

static void sort_sweep(struct pipeline *pipeline)
{
    qsort(pipeline->sweep, pipeline->sweep_count, sizeof *pipeline->sweep, compare_pages);
}

static void sweep_oldest(struct pipeline *pipeline)
{
    uint64_t through_ns = urgent_through_ns(pipeline);
    if (!has_frames_through(pipeline, through_ns))
        through_ns = due_through_ns(pipeline);
    /* When writing is lazy the newest frames are the hottest, so a sweep takes only enough to reach the low mark. */
    const struct writeback *writeback = pipeline->writeback;
    uint32_t spared = writeback->config.writes_lazily ? MIN(writeback->marks.low_frames, pipeline->unsent.count) : 0;
    uint32_t most = (uint32_t)clamp(pipeline->unsent.count - spared, 1, SWEEP_PAGES);
    begin_sweep(pipeline, false);
    for (uint32_t frame = pipeline->unsent.first; frame != NO_FRAME;
         frame = frame_list_next(&pipeline->unsent, frame)) {
        if (pipeline->sweep_count == most || cache_stamp_ns(writeback->cache, frame) > through_ns)
            break;
        pipeline->sweep[pipeline->sweep_count++] = writeback_place_of(pipeline->writeback, frame).offset / FRAME_BYTES;
    }
    sort_sweep(pipeline);
}

void flusher_take_laundry(struct writeback *writeback)
{
    struct cache *cache = writeback->cache;
    uint64_t open = 0; /* a bit for each member that has begun a sweep of laundry */
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        struct pipeline *pipeline = &writeback->pipelines[member];
        /* The oldest frames go first whenever they are due, so that they cannot starve. */
        if (is_sweep_over(pipeline) && !has_frames_through(pipeline, due_through_ns(pipeline))) {
            begin_sweep(pipeline, true);
            open |= UINT64_C(1) << member;
        }
    }
    for (uint32_t frame; open && (frame = cache_next_laundry(cache)) != NO_FRAME; cache_take_laundry(cache, frame)) {
        if (cache_stage(cache, frame) != STAGE_UNSENT)
            continue;
        struct place place = writeback_place_of(writeback, frame);
        struct pipeline *pipeline = &writeback->pipelines[place.member];
        if (!(open >> place.member & 1) || pipeline->sweep_count == SWEEP_PAGES)
            break;
        pipeline->sweep[pipeline->sweep_count++] = place.offset / FRAME_BYTES;
    }
    for (; open; open &= open - 1)
        sort_sweep(&writeback->pipelines[__builtin_ctzll(open)]);
}

/*
 * Writes the pages straight after the last write, whatever their age, since they cost no seek. It does so only while
 * the unsent data is being lowered and no flush is waiting.
 */
static bool follow_run(struct pipeline *pipeline, uint64_t write_bytes, uint64_t now_ns)
{
    const struct writeback *writeback = pipeline->writeback;
    return writeback->is_lowering && !writeback->epochs && !writeback->config.writes_lazily &&
           !urgent_through_ns(pipeline) && pipeline->run_pages.end - pipeline->run_pages.start < MAX_RUN_PAGES &&
           send_cluster(pipeline, pipeline->run_pages.end, write_bytes, now_ns);
}

/*
 * Returns whether it sent anything. `may_resweep` allows one new sweep after a sweep that sent nothing. Without that
 * bound, a sweep in which every page is blocked would be taken over and over.
 */
static bool send_from_sweep(struct pipeline *pipeline, uint64_t write_bytes, bool *may_resweep, uint64_t now_ns)
{
    if (follow_run(pipeline, write_bytes, now_ns))
        return true;
    for (;;) {
        if (is_sweep_over(pipeline)) {
            if (!*may_resweep && !pipeline->sweep_was_useful)
                return false;
            *may_resweep = false;
            sweep_oldest(pipeline);
            continue;
        }
        uint64_t member_page = pipeline->sweep[pipeline->sweep_next];
        uint32_t frame = pipeline_unsent_frame(pipeline, member_page);
        if (frame != NO_FRAME && (pipeline->sweep_is_laundry ||
                                  cache_stamp_ns(pipeline->writeback->cache, frame) <= due_through_ns(pipeline))) {
            if (send_cluster(pipeline, member_page, write_bytes, now_ns)) {
                pipeline->run_pages.start = MIN(member_page, pipeline->run_pages.end);
                return pipeline->sweep_was_useful = true;
            }
            if (pipeline->sweep_is_laundry)
                cache_redirtied(pipeline->writeback->cache, frame);
        }
        pipeline->sweep_next++;
    }
}

static bool has_work(const struct pipeline *pipeline)
{
    return !is_sweep_over(pipeline) || has_frames_through(pipeline, due_through_ns(pipeline)) ||
           cache_range_count(pipeline->writeback->cache);
}

/* --max-rate applies only while no flush is waiting for anything that is still to be written. */
static bool is_capped(const struct pipeline *pipeline)
{
    const struct writeback *writeback = pipeline->writeback;
    return writeback->config.max_rate && pipeline_oldest_unwritten_ns(pipeline) > writeback->last_ticket_ns;
}

/* Frames and range records take turns, so that a flood of either cannot starve the other. */
static bool send_next(struct pipeline *pipeline, uint64_t write_bytes, bool *may_resweep, uint64_t now_ns)
{
    const struct epochs *epochs = pipeline->writeback->epochs;
    uint64_t through_ns = epochs ? epochs_sendable_through_ns(epochs) : NEVER_NS;
    pipeline->range_goes_first = !pipeline->range_goes_first;
    if (pipeline->range_goes_first && send_range_fragment(pipeline, through_ns, write_bytes, now_ns))
        return true;
    return send_from_sweep(pipeline, write_bytes, may_resweep, now_ns) ||
           send_range_fragment(pipeline, through_ns, write_bytes, now_ns);
}

/* Unless only_ranges_through_ns is 0, it sends no frames, and only the range records that are stamped up to there. */
static uint64_t send_due(struct pipeline *pipeline, uint64_t only_ranges_through_ns, uint64_t now_ns)
{
    struct writeback *writeback = pipeline->writeback;
    for (bool may_resweep = true; has_work(pipeline) && !pipeline_flush_is_overdue(pipeline, now_ns);) {
        bool capped = is_capped(pipeline);
        if (capped && now_ns < pacer_rate_allows_ns(&pipeline->pacer))
            return pacer_rate_allows_ns(&pipeline->pacer);
        uint64_t write_bytes = pacer_admit_bytes(&pipeline->pacer, now_ns);
        if (pipeline->busy_transfers == UINT64_MAX)
            pacer_saw_backlog(&pipeline->pacer);
        if (!write_bytes)
            return pacer_admits_at_ns(&pipeline->pacer, now_ns);
        if (pipeline->busy_transfers == UINT64_MAX)
            break;
        if (capped)
            write_bytes = clamp(writeback->config.max_rate / (SECOND_NS / RATE_GRAIN_NS), FRAME_BYTES, write_bytes);
        write_bytes = MAX(round_down(write_bytes >> pipeline->narrowing, FRAME_BYTES), FRAME_BYTES);

        uint64_t before_bytes = pacer_in_flight_bytes(&pipeline->pacer);
        bool was_sent = only_ranges_through_ns
                            ? send_range_fragment(pipeline, only_ranges_through_ns, write_bytes, now_ns)
                            : send_next(pipeline, write_bytes, &may_resweep, now_ns);
        if (!was_sent)
            break;
        if (capped)
            pacer_charge(&pipeline->pacer, pacer_in_flight_bytes(&pipeline->pacer) - before_bytes,
                         writeback->config.max_rate, now_ns);
        flusher_check_marks(writeback, now_ns);
    }
    return NEVER_NS;
}

/*
 * Lets zeroes and trims make room in a store that is full. Each failed write undoes all that is not yet flushed, so if
 * they went out beside the writes, none would ever become durable. They go out alone instead, during the pause between
 * attempts, and the next attempt waits for their flush.
 *
 * Returns whether writes must wait, and then sets when to look again.
 */
static bool make_room(struct pipeline *pipeline, uint64_t *next_ns, uint64_t now_ns)
{
    const struct epochs *epochs = pipeline->writeback->epochs;
    bool is_pausing = now_ns < health_retry_ns(&pipeline->health);
    uint64_t through_ns = is_pausing ? NEVER_NS : health_retry_ns(&pipeline->health);
    if (epochs)
        through_ns = MIN(through_ns, epochs_sendable_through_ns(epochs));
    if (!pipeline_is_full(pipeline) || !through_ns)
        return false;
    *next_ns = send_due(pipeline, through_ns, now_ns);
    if (is_pausing)
        *next_ns = MIN(*next_ns, health_retry_ns(&pipeline->health));
    return is_pausing || has_range_under_way(pipeline, through_ns);
}

/* The frames of a write stay dirty until all of it has ended, so in a small cache long writes would hold writers up. */
static uint64_t longest_write_bytes(const struct pipeline *pipeline)
{
    const struct writeback *writeback = pipeline->writeback;
    uint64_t dirty_limit_bytes = (uint64_t)writeback->marks.limit_frames * FRAME_BYTES / writeback->pipeline_count;
    return MIN(MAX(round_down(dirty_limit_bytes / 8, MIB), MIB), pipeline->store->max_io_bytes);
}

uint64_t flusher_run(struct pipeline *pipeline, uint64_t now_ns)
{
    pacer_limit_writes(&pipeline->pacer, longest_write_bytes(pipeline));
    uint64_t next_ns;
    if (make_room(pipeline, &next_ns, now_ns))
        return next_ns;
    if (now_ns < health_retry_ns(&pipeline->health))
        return health_retry_ns(&pipeline->health);
    bool was_sweeping = !is_sweep_over(pipeline);
    next_ns = send_due(pipeline, 0, now_ns);
    /*
     * Laundry is taken only between sweeps. If this sweep ended with nothing in flight, no completion will bring the
     * poll that takes it, so ask for one.
     */
    if (was_sweeping && is_sweep_over(pipeline) && !pipeline->busy_transfers && !pipeline->writeback->epochs &&
        cache_next_laundry(pipeline->writeback->cache) != NO_FRAME)
        next_ns = now_ns;
    bool is_idle = next_ns == NEVER_NS && !pipeline->busy_transfers && pipeline->written_oldest_ns == NEVER_NS &&
                   pipeline->flushing_oldest_ns == NEVER_NS;
    /* Retrying the suspects moves the barrier. They are sent in the next run, once the tickets have followed it. */
    return is_idle && pipeline_retry_suspects(pipeline, now_ns) ? now_ns : next_ns;
}
