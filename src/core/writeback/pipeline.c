/* Moving frames and range records through one store's pipeline, and back to its start after a failure. */
#include "core/writeback/state.h"

#include <errno.h>

/* Written data is flushed at least this soon, however little there is. */
#define FLUSH_WITHIN_NS SECOND_NS

/* Halving the longest write this often leaves a single page. */
enum { MAX_NARROWING = 10 };

void pipeline_init(struct pipeline *pipeline, struct writeback *writeback, struct store *store, unsigned member)
{
    pipeline->writeback = writeback;
    pipeline->store = store;
    pipeline->member = member;
    health_init(&pipeline->health, &writeback->health_config);
    cache_init_list(writeback->cache, &pipeline->unsent);
    pipeline->written = pipeline->flushing = pipeline->suspect = pipeline->unsent;
    pipeline->written_oldest_ns = pipeline->flushing_oldest_ns = pipeline->suspect_oldest_ns = NEVER_NS;
}

/* The list for a stage, or NULL if it has none. */
static struct frame_list *pipeline_list(struct pipeline *pipeline, enum stage stage)
{
    switch (stage) {
    case STAGE_UNSENT:
        return &pipeline->unsent;
    case STAGE_WRITTEN:
        return &pipeline->written;
    case STAGE_FLUSHING:
        return &pipeline->flushing;
    case STAGE_SUSPECT:
        return &pipeline->suspect;
    default:
        return NULL;
    }
}

uint64_t writeback_forget(struct writeback *writeback, uint32_t frame)
{
    enum stage stage = cache_stage(writeback->cache, frame);
    if (stage == STAGE_NONE)
        return NEVER_NS;
    struct pipeline *pipeline = writeback_pipeline_of(writeback, frame);
    if (stage == STAGE_WRITING)
        pipeline->writing_frames--;
    else if (stage == STAGE_UNSENT)
        backlog_remove(pipeline, frame);
    else
        frame_list_remove(pipeline_list(pipeline, stage), frame);
    cache_set_stage(writeback->cache, frame, STAGE_NONE);
    ASSERT_SLOW(writeback->dirty_frames);
    writeback->dirty_frames--;
    return stage == STAGE_UNSENT ? cache_stamp_ns(writeback->cache, frame) : NEVER_NS;
}

uint64_t pipeline_oldest_unwritten_ns(const struct pipeline *pipeline)
{
    uint64_t oldest = MIN(pipeline_oldest_unsent_ns(pipeline), pipeline->suspect_oldest_ns);
    FOR_EACH_BUSY_TRANSFER (index, pipeline)
        oldest = MIN(oldest, pipeline->transfers[index].oldest_ns);
    const struct cache *cache = pipeline->writeback->cache;
    for (uint32_t at = 0; at < cache_range_count(cache); at++)
        if (pipeline->ranges[cache_range_slot(cache, at)].stage == STAGE_UNSENT)
            oldest = MIN(oldest, pipeline->ranges[cache_range_slot(cache, at)].oldest_ns);
    return oldest;
}

uint64_t pipeline_oldest_ns(const struct pipeline *pipeline)
{
    uint64_t unwritten = pipeline_oldest_unwritten_ns(pipeline);
    return MIN(unwritten, MIN(pipeline->written_oldest_ns, pipeline->flushing_oldest_ns));
}

uint64_t pipelines_oldest_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        uint64_t pipeline_ns = pipeline_oldest_ns(&writeback->pipelines[member]);
        oldest_ns = MIN(oldest_ns, pipeline_ns);
    }
    return oldest_ns;
}

static bool overlap(struct span one, struct span other)
{
    return one.start < other.end && other.start < one.end;
}

static struct span bytes_of(const struct store_io *io)
{
    return (struct span){io->offset, io->offset + io->length};
}

static bool overlaps_a_transfer(const struct pipeline *pipeline, struct span bytes)
{
    FOR_EACH_BUSY_TRANSFER (index, pipeline) {
        const struct store_io *io = &pipeline->transfers[index].queued_io.io;
        if (overlap(bytes, bytes_of(io)))
            return true;
    }
    return false;
}

bool pipeline_is_blocked(const struct pipeline *pipeline, struct span bytes, uint64_t sequence)
{
    if (overlaps_a_transfer(pipeline, bytes))
        return true;
    const struct cache *cache = pipeline->writeback->cache;
    for (uint32_t at = 0;
         at < cache_range_count(cache) && cache_range(cache, cache_range_slot(cache, at))->sequence < sequence; at++) {
        const struct range_part *part = &pipeline->ranges[cache_range_slot(cache, at)];
        if (part->stage == STAGE_UNSENT && overlap(bytes, part->bytes))
            return true;
    }
    return false;
}

/*
 * Puts a frame back at the front of the unsent list, under the oldest stamp there. Its own stamp is lost, and what it
 * held may by now be part of a later write. So the caller also moves the barrier, and every waiting flush then waits
 * for all that is dirty.
 */
static void redo_frame(struct pipeline *pipeline, uint32_t frame, uint64_t stamp_ns)
{
    struct cache *cache = pipeline->writeback->cache;
    stamp_ns = MIN(stamp_ns, pipeline_oldest_unsent_ns(pipeline));
    cache_set_stamp_ns(cache, frame, stamp_ns);
    cache_set_stage(cache, frame, STAGE_UNSENT);
    backlog_add(pipeline, frame, pipeline->unsent.first);
    pipeline->redo_through_ns = MAX(pipeline->redo_through_ns, stamp_ns);
}

static void redo_list(struct pipeline *pipeline, struct frame_list *list, uint64_t stamp_ns)
{
    while (list->count) {
        uint32_t frame = list->last;
        frame_list_remove(list, frame);
        redo_frame(pipeline, frame, stamp_ns);
    }
}

static void redo_ranges(struct pipeline *pipeline)
{
    for (struct range_part *part = pipeline->ranges; part < pipeline->ranges + RANGE_SLOTS; part++) {
        /* A record that was never sent has lost nothing. Its epoch's turn may be far off, so do not wait for it. */
        if (part->stage == STAGE_NONE || part->sent_to == part->bytes.start)
            continue;
        part->stage = STAGE_UNSENT;
        part->sent_to = part->bytes.start;
        pipeline->redo_through_ns = MAX(pipeline->redo_through_ns, part->oldest_ns);
    }
    pipeline->written_ranges = 0;
}

/* Invariant 2: everything that is not durable goes back to UNSENT, to be written again after a pause. */
static void fail_pipeline(struct pipeline *pipeline, int error, bool was_for_frames, uint64_t now_ns)
{
    struct writeback *writeback = pipeline->writeback;
    pipeline->data_found_no_room = was_for_frames && error_means_full(error);
    writeback->barrier_ns = writeback_stamp(writeback, now_ns);
    redo_list(pipeline, &pipeline->written, pipeline->written_oldest_ns);
    redo_list(pipeline, &pipeline->flushing, pipeline->flushing_oldest_ns);
    redo_ranges(pipeline);
    pipeline->written_oldest_ns = pipeline->flushing_oldest_ns = NEVER_NS;
    FOR_EACH_BUSY_TRANSFER (index, pipeline)
        pipeline->transfers[index].doomed = true;
    pipeline->sweep_count = pipeline->sweep_next = 0;

    pipeline->flushed_since_failure = false;
    health_fail(&pipeline->health, pipeline->store, error, now_ns);
}

void pipeline_fail_to_read(struct pipeline *pipeline, int error, uint64_t now_ns)
{
    uint64_t oldest_ns = pipeline_oldest_ns(pipeline);
    if (oldest_ns == NEVER_NS)
        return;
    pipeline->redo_through_ns = MAX(pipeline->redo_through_ns, oldest_ns);
    pipeline->flushed_since_failure = false;
    health_fail(&pipeline->health, pipeline->store, error, now_ns);
}

/* Notes the stamp of a failed transfer, whose contents become suspects. */
static void set_aside(struct pipeline *pipeline, const struct transfer *transfer)
{
    uint64_t stamp_ns = transfer->oldest_ns;
    if (transfer->range != NO_RANGE) {
        stamp_ns = pipeline->ranges[transfer->range].oldest_ns;
        pipeline->ranges[transfer->range].is_suspect = true;
    }
    if (!transfer->doomed)
        pipeline->narrowing = MIN(pipeline->narrowing + 1, MAX_NARROWING);
    pipeline->suspect_oldest_ns = MIN(pipeline->suspect_oldest_ns, stamp_ns);
    pipeline->redo_through_ns = MAX(pipeline->redo_through_ns, stamp_ns);
}

bool pipeline_retry_suspects(struct pipeline *pipeline, uint64_t now_ns)
{
    if (pipeline->suspect_oldest_ns == NEVER_NS)
        return false;
    pipeline->writeback->barrier_ns = writeback_stamp(pipeline->writeback, now_ns);
    redo_list(pipeline, &pipeline->suspect, pipeline->suspect_oldest_ns);
    for (struct range_part *part = pipeline->ranges; part < pipeline->ranges + RANGE_SLOTS; part++)
        part->is_suspect = false;
    pipeline->suspect_oldest_ns = NEVER_NS;
    pipeline->sweep_count = pipeline->sweep_next = 0;
    return true;
}

static void note_written(struct pipeline *pipeline, uint64_t stamp_ns, uint64_t now_ns)
{
    if (pipeline->written_oldest_ns == NEVER_NS)
        pipeline->flush_due_ns = now_ns + FLUSH_WITHIN_NS;
    pipeline->written_oldest_ns = MIN(pipeline->written_oldest_ns, stamp_ns);
}

static void finish_frame(struct pipeline *pipeline, const struct transfer *transfer, uint32_t frame)
{
    struct cache *cache = pipeline->writeback->cache;
    /* Invariant 4: the frame was pinned for the whole write. */
    ASSERT_SLOW(cache_is_pinned(cache, frame));
    /* A frame that was superseded meanwhile has left the pipeline. */
    if (cache_stage(cache, frame) == STAGE_WRITING) {
        pipeline->writing_frames--;
        if (transfer->queued_io.io.error) {
            cache_set_stage(cache, frame, STAGE_SUSPECT);
            frame_list_insert(&pipeline->suspect, frame, NO_FRAME);
        } else if (transfer->doomed) {
            redo_frame(pipeline, frame, transfer->oldest_ns);
        } else {
            cache_set_stage(cache, frame, STAGE_WRITTEN);
            frame_list_insert(&pipeline->written, frame, NO_FRAME);
        }
    }
    cache_end_io(cache, frame);
}

static void finish_frames(struct pipeline *pipeline, const struct transfer *transfer, uint64_t now_ns)
{
    for (int at = 0; at < transfer->queued_io.io.segment_count; at++)
        for (uint32_t frame = transfer->segment_frames[at].first; frame < transfer->segment_frames[at].end; frame++)
            finish_frame(pipeline, transfer, frame);
    if (transfer->doomed)
        pipeline->writeback->barrier_ns = writeback_stamp(pipeline->writeback, now_ns);
    else
        note_written(pipeline, transfer->oldest_ns, now_ns);
}

static void finish_range_fragment(struct pipeline *pipeline, const struct transfer *transfer, uint64_t now_ns)
{
    struct range_part *part = &pipeline->ranges[transfer->range];
    zeroing_measure(pipeline, transfer, now_ns);
    if (--part->in_flight || part->sent_to < part->bytes.end)
        return;
    part->stage = STAGE_WRITTEN;
    pipeline->written_ranges++;
    note_written(pipeline, part->oldest_ns, now_ns);
}

/* A store that cannot zero is sent zeroes as data, from this fragment on. A trim that is refused is just dropped. */
static void note_refusal(struct pipeline *pipeline, const struct transfer *transfer)
{
    uint32_t kind = cache_range(pipeline->writeback->cache, transfer->range)->kind;
    struct range_part *part = &pipeline->ranges[transfer->range];
    pipeline->refuses[kind] = true;
    if (kind != RANGE_TRIM)
        part->sent_to = MIN(part->sent_to, transfer->queued_io.io.offset);
}

static uint64_t paced_bytes(const struct transfer *transfer)
{
    return transfer->frame_count ? (uint64_t)transfer->frame_count * FRAME_BYTES : transfer->queued_io.io.length;
}

static void finish_transfer(struct queued_io *queued_io, uint64_t now_ns)
{
    struct transfer *transfer = CONTAINER_OF(queued_io, struct transfer, queued_io);
    struct pipeline *pipeline = transfer->pipeline;
    const struct store_io *io = &queued_io->io;
    if (io->op == STORE_WRITE) {
        pacer_completed(&pipeline->pacer, paced_bytes(transfer), !io->error, queued_io->sent_ns, now_ns);
        pipeline->writes++;
        pipeline->written_bytes += io->error ? 0 : io->length;
    }
    /* A trim is only a hint, and if its failure lost anything else, the next flush will say so. */
    if (io->error == -EOPNOTSUPP && io->op != STORE_WRITE) {
        note_refusal(pipeline, transfer);
    } else if (io->error && io->op != STORE_TRIM) {
        set_aside(pipeline, transfer);
        fail_pipeline(pipeline, io->error, transfer->range == NO_RANGE, now_ns);
    }

    pipeline->busy_transfers &= ~(UINT64_C(1) << (transfer - pipeline->transfers));
    if (transfer->range == NO_RANGE)
        finish_frames(pipeline, transfer, now_ns);
    else
        finish_range_fragment(pipeline, transfer, now_ns);
}

struct transfer *pipeline_begin_transfer(struct pipeline *pipeline)
{
    ASSERT(pipeline->busy_transfers != UINT64_MAX);
    struct transfer *transfer = &pipeline->transfers[__builtin_ctzll(~pipeline->busy_transfers)];
    transfer->queued_io = (struct queued_io){.io.segments = transfer->segments, .finish = finish_transfer};
    transfer->pipeline = pipeline;
    transfer->oldest_ns = NEVER_NS;
    transfer->doomed = false;
    transfer->range = NO_RANGE;
    transfer->frame_count = 0;
    return transfer;
}

void pipeline_send(struct transfer *transfer, uint64_t now_ns)
{
    struct pipeline *pipeline = transfer->pipeline;
    struct store_io *io = &transfer->queued_io.io;
    ASSERT(!pipeline->writeback->config.store_is_read_only);
    io->is_background = !pipeline->writeback->last_ticket_ns;
    /* Invariant 4: no two overlapping changes are in flight. */
    ASSERT_SLOW(!overlaps_a_transfer(pipeline, bytes_of(io)));
    pipeline->busy_transfers |= UINT64_C(1) << (transfer - pipeline->transfers);
    if (io->op == STORE_WRITE) {
        pacer_sent(&pipeline->pacer, paced_bytes(transfer), now_ns);
        if (io->offset != pipeline->last_write_end)
            pacer_saw_seek(&pipeline->pacer);
        pipeline->last_write_end = io->offset + io->length;
    }
    store_queue_send(pipeline->writeback->config.store_queue, &transfer->queued_io, pipeline->store, now_ns);
}

static void finish_flush(struct queued_io *queued_io, uint64_t now_ns)
{
    struct pipeline *pipeline = CONTAINER_OF(queued_io, struct pipeline, flush);
    struct cache *cache = pipeline->writeback->cache;
    pipeline->flush_in_flight = false;
    pipeline->flushes++;
    if (queued_io->io.error) {
        fail_pipeline(pipeline, queued_io->io.error, pipeline->flushing.count > 0, now_ns);
        return;
    }
    uint64_t took_ns = now_ns - queued_io->sent_ns;
    if (queued_io->io.drain)
        pipeline->drained_ns = pipeline->drain_sent_ns;
    else
        pipeline->usual_flush_ns = pipeline->usual_flush_ns ? (3 * pipeline->usual_flush_ns + took_ns) / 4 : took_ns;
    /* The flush covers nothing if it was only a drain, or if a failure meanwhile has taken back what was written. */
    if (pipeline->flushing_oldest_ns == NEVER_NS)
        return;
    pipeline->flushing_oldest_ns = NEVER_NS;
    pipeline->flushed_since_failure = true;
    pipeline->narrowing = 0;
    pipeline_retry_suspects(pipeline, now_ns);

    /*
     * Records are retired oldest first, and frames are cleaned last. If the worker dies meanwhile, the next one must
     * never find a record without the later writes over it.
     */
    for (uint32_t at = 0; at < cache_range_count(cache);) {
        uint32_t slot = cache_range_slot(cache, at);
        if (pipeline->ranges[slot].stage == STAGE_FLUSHING) {
            pipeline->ranges[slot].stage = STAGE_NONE;
            cache_retire_range(cache, slot, pipeline->member);
        } else {
            at++;
        }
    }
    while (pipeline->flushing.count) {
        uint32_t frame = pipeline->flushing.last;
        /* Invariant 2: only a frame that was written before this flush was sent, and not since, becomes clean. */
        ASSERT(cache_stage(cache, frame) == STAGE_FLUSHING);
        writeback_forget(pipeline->writeback, frame);
        cache_mark_clean(cache, frame);
    }
}

/*
 * A flush is worth its cost once much has been written, or some of it long ago; when the store has nothing else to do;
 * or when all has been written that the first waiting ticket covers.
 */
static bool is_flush_worthwhile(const struct pipeline *pipeline, uint64_t now_ns)
{
    const struct writeback *writeback = pipeline->writeback;
    if (now_ns >= pipeline->flush_due_ns || pipeline->written.count >= writeback->marks.flush_frames ||
        pipeline->written_ranges >= RANGE_SLOTS / 4)
        return true;
    if (!pipeline->busy_transfers && now_ns >= pacer_rate_allows_ns(&pipeline->pacer))
        return true;
    return pipeline->written_oldest_ns <= writeback->last_ticket_ns &&
           pipeline_oldest_unwritten_ns(pipeline) > writeback->first_ticket_ns;
}

static bool wants_drain(const struct pipeline *pipeline)
{
    return pipeline->store->needs_drain && pipeline->drained_ns < pipeline->writeback->drain_ticket_ns;
}

/*
 * A drain is also a flush, and its failure may lose what was written before it. So it goes in a flush's place, and
 * later flushes wait until it has ended.
 */
static void send_flush(struct pipeline *pipeline, uint64_t now_ns)
{
    struct cache *cache = pipeline->writeback->cache;
    ASSERT(!pipeline->flush_in_flight && !pipeline->flushing.count);

    pipeline->flushing = pipeline->written;
    cache_init_list(cache, &pipeline->written);
    for (uint32_t frame = pipeline->flushing.first; frame != NO_FRAME;
         frame = frame_list_next(&pipeline->flushing, frame))
        cache_set_stage(cache, frame, STAGE_FLUSHING);
    for (struct range_part *part = pipeline->ranges; pipeline->written_ranges; part++) {
        if (part->stage == STAGE_WRITTEN) {
            part->stage = STAGE_FLUSHING;
            pipeline->written_ranges--;
        }
    }
    pipeline->flushing_oldest_ns = pipeline->written_oldest_ns;
    pipeline->written_oldest_ns = NEVER_NS;

    pipeline->flush =
        (struct queued_io){.io = {.op = STORE_FLUSH, .drain = wants_drain(pipeline)}, .finish = finish_flush};
    if (pipeline->flush.io.drain)
        pipeline->drain_sent_ns = writeback_stamp(pipeline->writeback, now_ns);
    pipeline->flush_in_flight = true;
    store_queue_send(pipeline->writeback->config.store_queue, &pipeline->flush, pipeline->store, now_ns);
}

uint64_t pipeline_flush(struct pipeline *pipeline, uint64_t now_ns)
{
    if (pipeline->flush_in_flight)
        return NEVER_NS;
    bool has_written = pipeline->written_oldest_ns != NEVER_NS;
    uint64_t drain_ns = wants_drain(pipeline) ? health_retry_ns(&pipeline->health) : NEVER_NS;
    if (now_ns >= drain_ns || (has_written && is_flush_worthwhile(pipeline, now_ns))) {
        send_flush(pipeline, now_ns);
        return NEVER_NS;
    }
    if (!has_written)
        return drain_ns;
    uint64_t idle_ns = pipeline->busy_transfers ? NEVER_NS : pacer_rate_allows_ns(&pipeline->pacer);
    return MIN(drain_ns, MIN(pipeline->flush_due_ns, idle_ns));
}

bool pipeline_flush_is_overdue(const struct pipeline *pipeline, uint64_t now_ns)
{
    return pipeline->flush_in_flight && pipeline->written.count >= pipeline->writeback->marks.flush_frames &&
           now_ns - pipeline->flush.sent_ns > 2 * pipeline->usual_flush_ns;
}

/* Whether all that the last failure undid is durable. A drain that is still wanted may be what failed. */
static bool has_caught_up(const struct pipeline *pipeline)
{
    uint64_t oldest_ns = pipeline_oldest_ns(pipeline);
    if (oldest_ns == NEVER_NS)
        return !wants_drain(pipeline) && !(pipeline->flush_in_flight && pipeline->flush.io.drain);
    return pipeline->flushed_since_failure && oldest_ns > pipeline->redo_through_ns;
}

uint64_t pipeline_watch(struct pipeline *pipeline, uint64_t now_ns)
{
    struct queued_io *oldest = pipeline->flush_in_flight ? &pipeline->flush : NULL;
    FOR_EACH_BUSY_TRANSFER (index, pipeline)
        oldest = queued_io_longer_waiting(oldest, &pipeline->transfers[index].queued_io, now_ns);

    if (oldest && queued_io_watch(oldest, pipeline->writeback->config.store_timeout_ns, now_ns) <= now_ns)
        pipeline->flushed_since_failure = false;
    else if (health_error(&pipeline->health) && has_caught_up(pipeline))
        health_recover(&pipeline->health, pipeline->store);
    return oldest ? health_watch(&pipeline->health, oldest, now_ns) : NEVER_NS;
}
