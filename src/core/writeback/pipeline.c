#include "core/writeback/writeback.h"

#include <errno.h>

/* Written data is flushed at least this soon, however little there is. */
#define FLUSH_WITHIN_NS SECOND_NS

enum { MAX_NARROWING = 8 };

void device_init(struct device *device, struct writeback *writeback, struct store *store, unsigned member)
{
    device->writeback = writeback;
    device->store = store;
    device->member = member;
    frame_list_init(&device->unsent, writeback->cache->pool.uses, WRITEBACK_CHAIN);
    device->written = device->flushing = device->suspect = device->unsent;
    device->written_oldest_ns = device->flushing_oldest_ns = device->suspect_oldest_ns = NEVER_NS;
}

/* The list for a stage, or NULL if it has none. */
static struct frame_list *device_list(struct device *device, enum stage stage)
{
    switch (stage) {
    case STAGE_UNSENT:
        return &device->unsent;
    case STAGE_WRITTEN:
        return &device->written;
    case STAGE_FLUSHING:
        return &device->flushing;
    case STAGE_SUSPECT:
        return &device->suspect;
    default:
        return NULL;
    }
}

uint64_t writeback_forget(struct writeback *writeback, uint32_t frame)
{
    struct frame_use *use = cache_use(writeback->cache, frame);
    enum stage stage = use->stage;
    if (stage == STAGE_NONE)
        return NEVER_NS;
    struct device *device = writeback_device_of(writeback, frame);
    if (stage == STAGE_WRITING)
        device->writing_frames--;
    else
        frame_list_remove(device_list(device, stage), frame);
    use->stage = STAGE_NONE;
    writeback->dirty_frames--;
    return stage == STAGE_UNSENT ? use->dirtied_ns : NEVER_NS;
}

static uint64_t oldest_unsent_frame_ns(const struct device *device)
{
    return device->unsent.count ? device->unsent.uses[device->unsent.first].dirtied_ns : NEVER_NS;
}

uint64_t device_oldest_unwritten_ns(const struct device *device)
{
    uint64_t oldest = MIN(oldest_unsent_frame_ns(device), device->suspect_oldest_ns);
    FOR_EACH_BUSY_TRANSFER (index, device)
        oldest = MIN(oldest, device->transfers[index].oldest_ns);
    const struct ranges *ranges = &device->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count; at++)
        if (device->ranges[ranges->slots[at]].stage == STAGE_UNSENT)
            oldest = MIN(oldest, device->ranges[ranges->slots[at]].oldest_ns);
    return oldest;
}

uint64_t device_oldest_ns(const struct device *device)
{
    uint64_t unwritten = device_oldest_unwritten_ns(device);
    return MIN(unwritten, MIN(device->written_oldest_ns, device->flushing_oldest_ns));
}

static bool overlap(struct span one, struct span other)
{
    return one.start < other.end && other.start < one.end;
}

bool device_is_blocked(const struct device *device, struct span bytes, uint64_t sequence)
{
    FOR_EACH_BUSY_TRANSFER (index, device) {
        const struct store_io *io = &device->transfers[index].queued_io.io;
        if (overlap(bytes, (struct span){io->offset, io->offset + io->length}))
            return true;
    }
    const struct ranges *ranges = &device->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count && ranges_record(ranges, ranges->slots[at])->sequence < sequence; at++) {
        const struct range_part *part = &device->ranges[ranges->slots[at]];
        if (part->stage == STAGE_UNSENT && overlap(bytes, part->bytes))
            return true;
    }
    return false;
}

/*
 * Work that is done again has lost its own stamps, and may by now be part of later writes. So it goes first, under the
 * oldest stamp, and every waiting flush now waits for all that is dirty.
 */
static void redo_frame(struct device *device, uint32_t frame, uint64_t stamp_ns)
{
    struct frame_use *use = &device->unsent.uses[frame];
    use->dirtied_ns = MIN(stamp_ns, oldest_unsent_frame_ns(device));
    use->stage = STAGE_UNSENT;
    frame_list_insert(&device->unsent, frame, device->unsent.first);
    device->redo_through_ns = MAX(device->redo_through_ns, use->dirtied_ns);
}

static void redo_list(struct device *device, struct frame_list *list, uint64_t stamp_ns)
{
    while (list->count) {
        uint32_t frame = list->last;
        frame_list_remove(list, frame);
        redo_frame(device, frame, stamp_ns);
    }
}

static void redo_ranges(struct device *device)
{
    for (struct range_part *part = device->ranges; part < device->ranges + RANGE_SLOTS; part++) {
        /* One that was never sent has lost nothing, and its epoch's turn may be far off. */
        if (part->stage == STAGE_NONE || part->sent_to == part->bytes.start)
            continue;
        part->stage = STAGE_UNSENT;
        part->sent_to = part->bytes.start;
        device->redo_through_ns = MAX(device->redo_through_ns, part->oldest_ns);
    }
    device->written_ranges = 0;
}

/* Everything that is not durable goes back to UNSENT, to be written again after a pause. */
static void fail_device(struct device *device, int error, bool was_for_frames, uint64_t now_ns)
{
    struct writeback *writeback = device->writeback;
    device->data_found_no_room = was_for_frames && error_means_full(error);
    writeback->barrier_ns = writeback_stamp(writeback, now_ns);
    redo_list(device, &device->written, device->written_oldest_ns);
    redo_list(device, &device->flushing, device->flushing_oldest_ns);
    redo_ranges(device);
    device->written_oldest_ns = device->flushing_oldest_ns = NEVER_NS;
    FOR_EACH_BUSY_TRANSFER (index, device)
        device->transfers[index].doomed = true;
    device->sweep_count = device->sweep_next = 0;

    device->flushed_since_failure = false;
    health_fail(&device->health, writeback, device->store, error, now_ns);
}

void device_fail_to_read(struct device *device, int error, uint64_t now_ns)
{
    uint64_t oldest_ns = device_oldest_ns(device);
    if (oldest_ns == NEVER_NS)
        return;
    device->redo_through_ns = MAX(device->redo_through_ns, oldest_ns);
    device->flushed_since_failure = false;
    health_fail(&device->health, device->writeback, device->store, error, now_ns);
}

static void set_aside(struct device *device, const struct transfer *transfer)
{
    uint64_t stamp_ns = transfer->oldest_ns;
    if (transfer->range != NO_RANGE) {
        stamp_ns = device->ranges[transfer->range].oldest_ns;
        device->ranges[transfer->range].is_suspect = true;
    }
    if (!transfer->doomed)
        device->narrowing = MIN(device->narrowing + 1, MAX_NARROWING);
    device->suspect_oldest_ns = MIN(device->suspect_oldest_ns, stamp_ns);
    device->redo_through_ns = MAX(device->redo_through_ns, stamp_ns);
}

bool device_retry_suspects(struct device *device, uint64_t now_ns)
{
    if (device->suspect_oldest_ns == NEVER_NS)
        return false;
    device->writeback->barrier_ns = writeback_stamp(device->writeback, now_ns);
    redo_list(device, &device->suspect, device->suspect_oldest_ns);
    for (struct range_part *part = device->ranges; part < device->ranges + RANGE_SLOTS; part++)
        part->is_suspect = false;
    device->suspect_oldest_ns = NEVER_NS;
    device->sweep_count = device->sweep_next = 0;
    return true;
}

static void note_written(struct device *device, uint64_t stamp_ns, uint64_t now_ns)
{
    if (device->written_oldest_ns == NEVER_NS)
        device->flush_due_ns = now_ns + FLUSH_WITHIN_NS;
    device->written_oldest_ns = MIN(device->written_oldest_ns, stamp_ns);
}

static void finish_frames(struct device *device, const struct transfer *transfer, uint64_t now_ns)
{
    struct cache *cache = device->writeback->cache;
    for (uint32_t at = 0; at < transfer->frame_count; at++) {
        uint32_t frame = transfer->frames[at];
        struct frame_use *use = cache_use(cache, frame);
        /* A frame that was superseded meanwhile has left the pipeline. */
        if (use->stage == STAGE_WRITING) {
            device->writing_frames--;
            if (transfer->queued_io.io.error) {
                use->stage = STAGE_SUSPECT;
                frame_list_insert(&device->suspect, frame, NO_FRAME);
            } else if (transfer->doomed) {
                redo_frame(device, frame, transfer->oldest_ns);
            } else {
                use->stage = STAGE_WRITTEN;
                frame_list_insert(&device->written, frame, NO_FRAME);
            }
        }
        cache_end_io(cache, frame);
    }
    if (transfer->doomed)
        device->writeback->barrier_ns = writeback_stamp(device->writeback, now_ns);
    else
        note_written(device, transfer->oldest_ns, now_ns);
}

static void finish_range_piece(struct device *device, const struct transfer *transfer, uint64_t now_ns)
{
    struct range_part *part = &device->ranges[transfer->range];
    zeroing_measure(device, transfer, now_ns);
    if (--part->in_flight || part->sent_to < part->bytes.end)
        return;
    part->stage = STAGE_WRITTEN;
    device->written_ranges++;
    note_written(device, part->oldest_ns, now_ns);
}

/* A store that cannot zero is sent zeroes as data, from this piece on. One that cannot trim need not. */
static void note_refusal(struct device *device, const struct transfer *transfer)
{
    uint32_t kind = ranges_record(&device->writeback->cache->ranges, transfer->range)->kind;
    struct range_part *part = &device->ranges[transfer->range];
    device->refuses[kind] = true;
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
    struct device *device = transfer->device;
    const struct store_io *io = &queued_io->io;
    if (io->op == STORE_WRITE) {
        pacer_completed(&device->pacer, paced_bytes(transfer), !io->error, queued_io->sent_ns, now_ns);
        device->writes++;
        device->written_bytes += io->error ? 0 : io->length;
    }
    /* A trim is only a hint, and if its failure lost anything else, the next flush will say so. */
    if (io->error == -EOPNOTSUPP && io->op != STORE_WRITE) {
        note_refusal(device, transfer);
    } else if (io->error && io->op != STORE_TRIM) {
        set_aside(device, transfer);
        fail_device(device, io->error, transfer->range == NO_RANGE, now_ns);
    }

    device->busy_transfers &= ~(UINT64_C(1) << (transfer - device->transfers));
    if (transfer->range == NO_RANGE)
        finish_frames(device, transfer, now_ns);
    else
        finish_range_piece(device, transfer, now_ns);
}

struct transfer *device_begin_transfer(struct device *device)
{
    struct transfer *transfer = &device->transfers[__builtin_ctzll(~device->busy_transfers)];
    transfer->queued_io = (struct queued_io){.io.segments = transfer->segments, .finish = finish_transfer};
    transfer->device = device;
    transfer->oldest_ns = NEVER_NS;
    transfer->doomed = false;
    transfer->range = NO_RANGE;
    transfer->frame_count = 0;
    return transfer;
}

void device_send(struct transfer *transfer, uint64_t now_ns)
{
    struct device *device = transfer->device;
    device->busy_transfers |= UINT64_C(1) << (transfer - device->transfers);
    if (transfer->queued_io.io.op == STORE_WRITE)
        pacer_sent(&device->pacer, paced_bytes(transfer), now_ns);
    store_queue_send(device->writeback->store_queue, &transfer->queued_io, device->store, now_ns);
}

static void finish_flush(struct queued_io *queued_io, uint64_t now_ns)
{
    struct device *device = CONTAINER_OF(queued_io, struct device, flush);
    struct cache *cache = device->writeback->cache;
    device->flush_in_flight = false;
    device->flushes++;
    if (queued_io->io.error) {
        fail_device(device, queued_io->io.error, device->flushing.count > 0, now_ns);
        return;
    }
    uint64_t took_ns = now_ns - queued_io->sent_ns;
    device->usual_flush_ns = device->usual_flush_ns ? (3 * device->usual_flush_ns + took_ns) / 4 : took_ns;
    /* A failure meanwhile has taken back all that this flush covered. */
    if (device->flushing_oldest_ns == NEVER_NS)
        return;
    device->flushing_oldest_ns = NEVER_NS;
    device->flushed_since_failure = true;
    device->narrowing = 0;
    device_retry_suspects(device, now_ns);

    /* Oldest record first, frames last: a rebuild must never find a record without the later writes over it. */
    for (uint32_t at = 0; at < cache->ranges.count;) {
        uint32_t slot = cache->ranges.slots[at];
        if (device->ranges[slot].stage == STAGE_FLUSHING) {
            device->ranges[slot].stage = STAGE_NONE;
            ranges_retire(&cache->ranges, slot, device->member);
        } else {
            at++;
        }
    }
    while (device->flushing.count) {
        uint32_t frame = device->flushing.last;
        writeback_forget(device->writeback, frame);
        cache_mark_clean(cache, frame);
    }
}

static bool is_flush_worthwhile(const struct device *device, uint64_t now_ns)
{
    const struct writeback *writeback = device->writeback;
    if (now_ns >= device->flush_due_ns || device->written.count >= writeback->marks.flush_frames ||
        device->written_ranges >= RANGE_SLOTS / 4)
        return true;
    if (!device->busy_transfers && now_ns >= device->pacer.rate_allows_ns)
        return true;
    return device->written_oldest_ns <= writeback->last_ticket_ns &&
           device_oldest_unwritten_ns(device) > writeback->first_ticket_ns;
}

uint64_t device_flush(struct device *device, uint64_t now_ns)
{
    if (device->flush_in_flight || device->written_oldest_ns == NEVER_NS)
        return NEVER_NS;
    if (!is_flush_worthwhile(device, now_ns))
        return device->busy_transfers ? device->flush_due_ns : MIN(device->flush_due_ns, device->pacer.rate_allows_ns);

    device->flushing = device->written;
    frame_list_init(&device->written, device->written.uses, WRITEBACK_CHAIN);
    for (uint32_t frame = device->flushing.first; frame != NO_FRAME; frame = frame_list_next(&device->flushing, frame))
        device->flushing.uses[frame].stage = STAGE_FLUSHING;
    for (struct range_part *part = device->ranges; device->written_ranges; part++) {
        if (part->stage == STAGE_WRITTEN) {
            part->stage = STAGE_FLUSHING;
            device->written_ranges--;
        }
    }
    device->flushing_oldest_ns = device->written_oldest_ns;
    device->written_oldest_ns = NEVER_NS;

    device->flush = (struct queued_io){.io.op = STORE_FLUSH, .finish = finish_flush};
    device->flush_in_flight = true;
    store_queue_send(device->writeback->store_queue, &device->flush, device->store, now_ns);
    return NEVER_NS;
}

bool device_flush_is_overdue(const struct device *device, uint64_t now_ns)
{
    return device->flush_in_flight && device->written.count >= device->writeback->marks.flush_frames &&
           now_ns - device->flush.sent_ns > 2 * device->usual_flush_ns;
}

uint64_t device_watch(struct device *device, uint64_t now_ns)
{
    struct writeback *writeback = device->writeback;
    uint64_t sent_ns = device->flush_in_flight ? device->flush.sent_ns : NEVER_NS;
    FOR_EACH_BUSY_TRANSFER (index, device)
        sent_ns = MIN(sent_ns, device->transfers[index].queued_io.sent_ns);

    if (sent_ns != NEVER_NS && now_ns - sent_ns >= writeback->config.store_timeout_ns) {
        device->flushed_since_failure = false;
    } else if (device->health.error) {
        uint64_t oldest_ns = device_oldest_ns(device);
        if (oldest_ns == NEVER_NS || (device->flushed_since_failure && oldest_ns > device->redo_through_ns))
            health_recover(&device->health, writeback, device->store);
    }
    return sent_ns == NEVER_NS ? NEVER_NS : health_watch(&device->health, writeback, device->store, sent_ns, now_ns);
}
