#include "core/writeback/zeroing.h"

#include "core/writeback/writeback.h"

/* A write over a record waits for up to two slices. Shorter ones would cost more store flushes, and more epochs. */
#define SLICE_NS (150 * MILLISECOND_NS)
/* A meter forgets half of what it has seen when it covers this much time. */
#define METER_LIFE_NS SECOND_NS
/* The time of a shorter piece is mostly the store's latency, and says little about a long one. */
#define MEASURED_PIECE_BYTES MIB

enum {
    MAX_PIECES_IN_FLIGHT = 8,
    /* A piece that is this many times slower than expected shows that the meter is out of date. */
    SURPRISE_FACTOR = 4,
};

/* What a store has to do for a record. */
enum method { METHOD_HOLE, METHOD_TRIM, METHOD_ZERO, METHOD_WRITE, METHOD_NOTHING };

/*
 * The longest piece must end well within any --store-timeout. The least slice keeps a store that takes long for every
 * request, whatever its length, from being sent ever shorter ones.
 */
static const struct {
    uint64_t guessed_bytes_per_second, least_slice_bytes, longest_piece_bytes;
} methods[] = {
    [METHOD_HOLE] = {GIB, 64 * MIB, GIB},
    [METHOD_TRIM] = {GIB, 8 * MIB, 128 * MIB},
    [METHOD_ZERO] = {16 * MIB, 2 * MIB, 32 * MIB},
    [METHOD_WRITE] = {16 * MIB, 256 * KIB, (uint64_t)STORE_MAX_SEGMENTS *FRAME_BYTES},
    [METHOD_NOTHING] = {UINT64_C(1) << 52, 0, GIB},
};

static enum method method_of(const struct device *device, enum range_kind kind)
{
    if (kind == RANGE_TRIM)
        return device->refuses[kind] ? METHOD_NOTHING : METHOD_TRIM;
    if (device->refuses[kind])
        return METHOD_WRITE;
    return kind == RANGE_ZERO && device->store->zeroes_cheaply ? METHOD_HOLE : METHOD_ZERO;
}

static uint64_t rate_of(const struct device *device, enum range_kind kind)
{
    enum method method = method_of(device, kind);
    const struct zeroing_meter *meter = &device->zeroing_meters[kind];
    if (method == METHOD_WRITE)
        return writeback_rate_of(device->writeback, &device->pacer, methods[method].guessed_bytes_per_second);
    if (method == METHOD_NOTHING || !meter->busy_ns)
        return methods[method].guessed_bytes_per_second;
    double rate = (double)meter->bytes * SECOND_NS / (double)meter->busy_ns;
    return (uint64_t)MIN(rate, (double)methods[METHOD_NOTHING].guessed_bytes_per_second) + 1;
}

static uint64_t slice_bytes(const struct device *device, enum range_kind kind)
{
    uint64_t bytes = (uint64_t)((double)rate_of(device, kind) * SLICE_NS / SECOND_NS);
    return MAX(round_down(bytes, FRAME_BYTES), methods[method_of(device, kind)].least_slice_bytes);
}

void zeroing_measure(struct device *device, const struct transfer *transfer, uint64_t now_ns)
{
    const struct store_io *io = &transfer->queued_io.io;
    if (io->op == STORE_WRITE)
        return;
    /* Pieces are in flight together, so each is charged only for the time since the one before it ended. */
    uint64_t busy_ns = MAX(1, now_ns - MAX(transfer->queued_io.sent_ns, device->last_piece_ended_ns));
    device->last_piece_ended_ns = now_ns;
    if (io->error || io->length < MEASURED_PIECE_BYTES)
        return;

    enum range_kind kind = ranges_record(&device->writeback->cache->ranges, transfer->range)->kind;
    struct zeroing_meter *meter = &device->zeroing_meters[kind];
    if (busy_ns > SLICE_NS / 2 && busy_ns / SURPRISE_FACTOR > transfer_ns(io->length, rate_of(device, kind)))
        *meter = (struct zeroing_meter){0};
    if (meter->busy_ns > METER_LIFE_NS)
        *meter = (struct zeroing_meter){meter->bytes / 2, meter->busy_ns / 2};
    meter->bytes += io->length;
    meter->busy_ns += busy_ns;
}

uint64_t zeroing_slice_pages(const struct writeback *writeback, enum range_kind kind)
{
    uint64_t bytes = UINT64_MAX;
    for (unsigned member = 0; member < writeback->device_count; member++)
        bytes = MIN(bytes, slice_bytes(&writeback->devices[member], kind));
    return bytes / FRAME_BYTES * writeback->device_count;
}

uint64_t zeroing_cost_ns(const struct writeback *writeback, enum range_kind kind, uint64_t pages)
{
    uint64_t cost_ns = 0;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t member_bytes = pages * FRAME_BYTES / writeback->device_count;
        uint64_t member_ns = transfer_ns(member_bytes, rate_of(&writeback->devices[member], kind));
        cost_ns = MAX(cost_ns, member_ns);
    }
    return cost_ns;
}

static uint64_t device_backlog_ns(const struct device *device)
{
    const struct ranges *ranges = &device->writeback->cache->ranges;
    uint64_t bytes[RANGE_KINDS] = {0};
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_part *part = &device->ranges[ranges->slots[at]];
        if (part->stage == STAGE_UNSENT)
            bytes[ranges_record(ranges, ranges->slots[at])->kind] += part->bytes.end - part->sent_to;
    }
    FOR_EACH_BUSY_TRANSFER (index, device) {
        const struct transfer *transfer = &device->transfers[index];
        if (transfer->range != NO_RANGE)
            bytes[ranges_record(ranges, transfer->range)->kind] += transfer->queued_io.io.length;
    }
    uint64_t backlog_ns = 0;
    for (enum range_kind kind = 0; kind < RANGE_KINDS; kind++)
        backlog_ns += transfer_ns(bytes[kind], rate_of(device, kind));
    return backlog_ns;
}

uint64_t zeroing_backlog_ns(const struct writeback *writeback)
{
    uint64_t backlog_ns = 0;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t device_ns = device_backlog_ns(&writeback->devices[member]);
        backlog_ns = MAX(backlog_ns, device_ns);
    }
    return backlog_ns;
}

static bool needs_space(const struct writeback *writeback, enum range_kind kind)
{
    for (unsigned member = 0; member < writeback->device_count; member++)
        if (method_of(&writeback->devices[member], kind) == METHOD_WRITE)
            return true;
    return kind == RANGE_ZERO_ALLOCATED;
}

bool zeroing_has_room(const struct writeback *writeback, enum range_kind kind)
{
    uint32_t count = writeback->cache->ranges.count;
    if (count == RANGE_SLOTS)
        return false;
    /* A little over one slice, so that the next is ready when a store finishes the one before. */
    if (zeroing_backlog_ns(writeback) < SLICE_NS + SLICE_NS / 8)
        return true;
    /*
     * The backlog of a failing store does not shrink, so waiting for that would only end in an error. Half of the
     * table is kept for the records that could make room in a store that is full.
     */
    return writeback_is_failing(writeback) && (count < RANGE_SLOTS / 2 || !needs_space(writeback, kind));
}

bool zeroing_is_under_way(const struct device *device, uint64_t through_ns)
{
    const struct ranges *ranges = &device->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_part *part = &device->ranges[ranges->slots[at]];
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

static bool send_piece(struct device *device, uint32_t slot, uint64_t write_bytes, uint64_t now_ns)
{
    const struct range_record *record = ranges_record(&device->writeback->cache->ranges, slot);
    struct range_part *part = &device->ranges[slot];
    enum method method = method_of(device, record->kind);
    uint64_t most_bytes = MIN(method == METHOD_WRITE ? write_bytes : slice_bytes(device, record->kind),
                              methods[method].longest_piece_bytes);
    struct span piece = {part->sent_to, MIN(part->bytes.end, part->sent_to + most_bytes)};
    if (device_is_blocked(device, piece, record->sequence))
        return false;

    struct transfer *transfer = device_begin_transfer(device);
    struct store_io *io = &transfer->queued_io.io;
    transfer->range = slot;
    io->op = record->kind == RANGE_TRIM ? STORE_TRIM : STORE_ZERO;
    io->keep_allocated = record->kind == RANGE_ZERO_ALLOCATED;
    io->offset = piece.start;
    io->length = piece.end - piece.start;
    if (method == METHOD_WRITE)
        describe_as_data(transfer);
    part->sent_to = piece.end;
    part->in_flight++;
    device_send(transfer, now_ns);
    return true;
}

bool zeroing_send_piece(struct device *device, uint64_t through_ns, uint64_t write_bytes, uint64_t now_ns)
{
    uint32_t in_flight = (uint32_t)__builtin_popcountll(device->busy_transfers) - device->pacer.in_flight_writes;
    const struct ranges *ranges = &device->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count && in_flight < MAX_PIECES_IN_FLIGHT; at++) {
        const struct range_part *part = &device->ranges[ranges->slots[at]];
        if (part->stage == STAGE_UNSENT && !part->is_suspect && part->sent_to < part->bytes.end &&
            part->oldest_ns <= through_ns)
            return send_piece(device, ranges->slots[at], write_bytes, now_ns);
    }
    return false;
}
