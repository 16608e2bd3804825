/* Moves records from a heap that is near its limit to the spill file, in the order of their units. */
#include "store/compress/state.h"

/* Spilling starts this part of the limit below it, so that writes seldom wait, and aims at twice as far below. */
enum { LIMIT_PER_MARGIN = 16 };

uint64_t compress_spill_bytes(uint64_t size_bytes)
{
    return divide_up(size_bytes, COMPRESS_UNIT_BYTES) * SPILL_PLACE_BYTES;
}

bool spill_has_units(const struct compress_layer *layer, uint64_t first, uint64_t end)
{
    const struct spilling *spilling = &layer->spilling;
    for (unsigned at = 0; at < spilling->count; at++)
        if (spilling->records[at].unit >= first && spilling->records[at].unit < end)
            return true;
    return false;
}

/* A file system may report only at a flush that it could not write, so the slots are freed only after that. */
void spill_end_batch(struct compress_layer *layer)
{
    struct spilling *spilling = &layer->spilling;
    spilling->error = 0;
    if (!spilling->is_flushed)
        return;
    spilling->is_flushed = false;
    int error = 0;
    bool has_made_room = false;
    for (const struct spilled_record *record = spilling->records; record < spilling->records + spilling->count;
         record++) {
        if (record->write.error || spilling->flush.error) {
            error = record->write.error ? record->write.error : spilling->flush.error;
            continue;
        }
        union entry entry = heap_get(&layer->heap, record->unit);
        ASSERT(entry_has_slot(entry));
        entry.is_spilled = true;
        entry.slab = entry.slot = 0;
        layer_set_entry(layer, record->unit, entry);
        has_made_room = true;
    }
    spilling->count = 0;
    /* A store retries nothing, so after a failure the next batch waits until a write asks for it. */
    if (!has_made_room) {
        spilling->error = error;
        spilling->is_wanted = false;
    }
}

static void flush_ended(struct store_io *flush)
{
    struct compress_layer *layer = CONTAINER_OF(flush, struct compress_layer, spilling.flush);
    layer->spilling.is_flushed = true;
    layer_post_work(layer);
}

static void write_ended(struct store_io *write)
{
    struct compress_layer *layer = CONTAINER_OF(write, struct spilled_record, write)->layer;
    struct spilling *spilling = &layer->spilling;
    if (--spilling->in_flight)
        return;
    spilling->flush = (struct store_io){.op = STORE_FLUSH, .done = flush_ended};
    store_submit(layer->config.spill, &spilling->flush);
}

static bool is_being_changed(const struct compress_layer *layer, uint64_t unit)
{
    const struct operation *operation;
    TAILQ_FOREACH (operation, &layer->operations, link)
        if (operation->has_begun && store_op_changes(operation->io->op) && unit >= operation->first_unit &&
            unit < operation->end_unit)
            return true;
    return false;
}

/* Slots move, so the record is copied. Returns the length of the copy. */
static size_t add_to_batch(struct compress_layer *layer, uint64_t unit, char *copy)
{
    union entry entry = heap_get(&layer->heap, unit);
    size_t bytes = sizeof(struct record) + class_payload_bytes(entry.size_class), length = entry_spilled_bytes(entry);
    memset(mempcpy(copy, heap_record(&layer->heap, entry), bytes), 0, length - bytes);
    struct spilled_record *record = &layer->spilling.records[layer->spilling.count++];
    *record = (struct spilled_record){
        .layer = layer,
        .unit = unit,
        .bytes = {copy, length},
        .write = {.op = STORE_WRITE,
                  .offset = unit * SPILL_PLACE_BYTES,
                  .length = length,
                  .segments = &record->bytes,
                  .segment_count = 1,
                  .done = write_ended},
    };
    return length;
}

/* Goes once round the units from the hand on, until it has wanted_bytes of records or the batch is full. */
static void choose_batch(struct compress_layer *layer, uint64_t wanted_bytes)
{
    struct spilling *spilling = &layer->spilling;
    const uint64_t ends[] = {layer->heap.leaf_count * LEAF_UNITS, spilling->hand};
    uint64_t bytes = 0, unit = spilling->hand;
    for (size_t lap = 0; lap < COUNT_OF(ends); lap++, unit = 0) {
        for (; (unit = heap_next(&layer->heap, unit, ends[lap], true)) < ends[lap]; unit++) {
            if (!is_being_changed(layer, unit))
                bytes += add_to_batch(layer, unit, spilling->buffer + bytes);
            spilling->hand = unit + 1;
            if (bytes >= MIN(wanted_bytes, SPILL_BATCH_BYTES - SPILL_PLACE_BYTES) ||
                spilling->count == SPILL_BATCH_RECORDS)
                return;
        }
    }
}

bool spill_run(struct compress_layer *layer)
{
    struct spilling *spilling = &layer->spilling;
    if (!layer->config.spill || spilling->count || !spilling->is_wanted)
        return spilling->count;
    uint64_t held_bytes = layer->config.gauge->held_bytes, limit_bytes = layer->config.gauge->limit_bytes;
    uint64_t margin_bytes = limit_bytes / LIMIT_PER_MARGIN;
    if (held_bytes < limit_bytes - margin_bytes)
        return false;
    choose_batch(layer, held_bytes - (limit_bytes - 2 * margin_bytes));
    spilling->in_flight = spilling->count;
    for (unsigned at = 0; at < spilling->count; at++)
        store_submit(layer->config.spill, &spilling->records[at].write);
    return spilling->count;
}
