/* Sending range records to a store, oldest first and in pieces. */
#include "writeback/flusher.h"
#include "writeback/writeback.h"

/* A piece must end well within any --store-timeout, also on a device that zeroes by writing. */
#define CHEAP_PIECE_BYTES GIB
#define TRIM_PIECE_BYTES (128 * MIB)
#define COSTLY_PIECE_BYTES (2 * MIB)

enum { MAX_PIECES_IN_FLIGHT = 8 };

static void describe_as_data(struct transfer *transfer)
{
    struct store_io *io = &transfer->port_io.io;
    io->op = STORE_WRITE;
    for (uint64_t at = 0; at < io->length; at += FRAME_BYTES)
        transfer->segments[io->segment_count++] =
            (struct iovec){(void *)cache_zero_frame, MIN(FRAME_BYTES, io->length - at)};
}

static uint64_t piece_bytes(const struct device *device, enum range_kind kind, uint64_t write_bytes)
{
    if (kind == RANGE_TRIM)
        return device->refuses[kind] ? CHEAP_PIECE_BYTES : TRIM_PIECE_BYTES;
    if (device->refuses[kind])
        return MIN(write_bytes, (uint64_t)STORE_MAX_SEGMENTS * FRAME_BYTES);
    return kind == RANGE_ZERO && device->store->zeroes_cheaply ? CHEAP_PIECE_BYTES : COSTLY_PIECE_BYTES;
}

static bool send_piece(struct device *device, uint32_t slot, uint64_t write_bytes, uint64_t now_ns)
{
    const struct range_record *record = ranges_record(&device->writeback->cache->ranges, slot);
    struct range_part *part = &device->ranges[slot];
    uint64_t most_bytes = piece_bytes(device, record->kind, write_bytes);
    struct span piece = {part->sent_to, MIN(part->bytes.end, part->sent_to + most_bytes)};
    if (device_is_blocked(device, piece, record->sequence))
        return false;

    struct transfer *transfer = device_begin_transfer(device);
    struct store_io *io = &transfer->port_io.io;
    transfer->range = slot;
    io->op = record->kind == RANGE_TRIM ? STORE_TRIM : STORE_ZERO;
    io->keep_allocated = record->kind == RANGE_ZERO_ALLOCATED;
    io->offset = piece.start;
    io->length = piece.end - piece.start;
    if (io->op == STORE_ZERO && device->refuses[record->kind])
        describe_as_data(transfer);
    part->sent_to = piece.end;
    part->in_flight++;
    device_send(transfer, now_ns);
    return true;
}

bool flusher_send_range(struct device *device, uint64_t write_bytes, uint64_t now_ns)
{
    uint32_t in_flight = (uint32_t)__builtin_popcountll(device->busy_transfers) - device->pacer.in_flight_writes;
    const struct epochs *epochs = device->writeback->epochs;
    uint64_t through_ns = epochs ? epochs_sendable_through_ns(epochs) : NEVER_NS;
    const struct ranges *ranges = &device->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count && in_flight < MAX_PIECES_IN_FLIGHT; at++) {
        const struct range_part *part = &device->ranges[ranges->slots[at]];
        if (part->stage == STAGE_UNSENT && !part->is_suspect && part->sent_to < part->bytes.end &&
            part->oldest_ns <= through_ns)
            return send_piece(device, ranges->slots[at], write_bytes, now_ns);
    }
    return false;
}
