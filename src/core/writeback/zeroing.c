/*
 * How fast the stores zero and trim, and so how much of that work to take on.
 *
 * A write over a range record cannot reach the store before the record has, and under deferred durability no later
 * write can. So a long zero or trim is taken on a *slice* at a time, each of which the stores need only a moment for.
 * The length of a slice follows from how fast each store has been at that kind of record.
 */
#include "core/writeback/state.h"

/* A write over a record waits for up to two slices. Shorter ones would cost more store flushes, and more epochs. */
#define SLICE_NS (150 * MILLISECOND_NS)
/* A meter forgets half of what it has seen when it covers this much time. */
#define METER_LIFE_NS SECOND_NS
/* The time of a shorter fragment is mostly the store's latency, and says little about a long one. */
#define MEASURED_FRAGMENT_BYTES MIB

enum {
    /* A fragment that is this many times slower than expected shows that the meter is out of date. */
    SURPRISE_FACTOR = 4,
};

/* What a store has to do for a record. */
enum method { METHOD_HOLE, METHOD_TRIM, METHOD_ZERO, METHOD_WRITE, METHOD_NOTHING };

/*
 * The longest fragment must end well within any --store-timeout. The least slice keeps a store that takes long for
 * every request, whatever its length, from being sent ever shorter ones.
 */
static const struct {
    uint64_t guessed_bytes_per_second, least_slice_bytes, longest_fragment_bytes;
} methods[] = {
    [METHOD_HOLE] = {GIB, 64 * MIB, GIB},
    [METHOD_TRIM] = {GIB, 8 * MIB, 128 * MIB},
    [METHOD_ZERO] = {16 * MIB, 2 * MIB, 32 * MIB},
    [METHOD_WRITE] = {16 * MIB, 256 * KIB, (uint64_t)STORE_MAX_SEGMENTS *FRAME_BYTES},
    [METHOD_NOTHING] = {UINT64_C(1) << 52, 0, GIB},
};

static enum method method_of(const struct pipeline *pipeline, enum range_kind kind)
{
    if (kind == RANGE_TRIM)
        return pipeline->refuses[kind] ? METHOD_NOTHING : METHOD_TRIM;
    if (pipeline->refuses[kind])
        return METHOD_WRITE;
    return kind == RANGE_ZERO && pipeline->store->zeroes_cheaply ? METHOD_HOLE : METHOD_ZERO;
}

/* A store that has not yet taken a zero may refuse the first. Under --max-rate, writing it instead could take long. */
static enum method expected_method(const struct pipeline *pipeline, enum range_kind kind)
{
    enum method method = method_of(pipeline, kind);
    bool may_be_capped = pipeline->writeback->config.max_rate && !pipeline->zeroing_meters[kind].has_succeeded;
    return method == METHOD_ZERO && may_be_capped ? METHOD_WRITE : method;
}

static uint64_t rate_of(const struct pipeline *pipeline, enum range_kind kind)
{
    enum method method = expected_method(pipeline, kind);
    const struct zeroing_meter *meter = &pipeline->zeroing_meters[kind];
    if (method == METHOD_WRITE)
        return writeback_rate_of(pipeline->writeback, &pipeline->pacer, methods[method].guessed_bytes_per_second);
    if (method == METHOD_NOTHING || !meter->busy_ns)
        return methods[method].guessed_bytes_per_second;
    double rate = (double)meter->bytes * SECOND_NS / (double)meter->busy_ns;
    return (uint64_t)MIN(rate, (double)methods[METHOD_NOTHING].guessed_bytes_per_second) + 1;
}

static uint64_t slice_bytes(const struct pipeline *pipeline, enum range_kind kind)
{
    uint64_t bytes = (uint64_t)((double)rate_of(pipeline, kind) * SLICE_NS / SECOND_NS);
    return MAX(round_down(bytes, FRAME_BYTES), methods[expected_method(pipeline, kind)].least_slice_bytes);
}

bool zeroing_writes_data(const struct pipeline *pipeline, enum range_kind kind)
{
    return method_of(pipeline, kind) == METHOD_WRITE;
}

uint64_t zeroing_fragment_bytes(const struct pipeline *pipeline, enum range_kind kind, uint64_t write_bytes)
{
    enum method method = method_of(pipeline, kind);
    return MIN(method == METHOD_WRITE ? write_bytes : slice_bytes(pipeline, kind),
               methods[method].longest_fragment_bytes);
}

void zeroing_measure(struct pipeline *pipeline, const struct transfer *transfer, uint64_t now_ns)
{
    const struct store_io *io = &transfer->queued_io.io;
    if (io->op == STORE_WRITE)
        return;
    /* Fragments are in flight together, so each is charged only for the time since the one before it ended. */
    uint64_t busy_ns = MAX(1, now_ns - MAX(transfer->queued_io.sent_ns, pipeline->last_fragment_ended_ns));
    pipeline->last_fragment_ended_ns = now_ns;
    enum range_kind kind = cache_range(pipeline->writeback->cache, transfer->range)->kind;
    struct zeroing_meter *meter = &pipeline->zeroing_meters[kind];
    meter->has_succeeded |= !io->error;
    if (io->error || io->length < MEASURED_FRAGMENT_BYTES)
        return;

    if (busy_ns > SLICE_NS / 2 && busy_ns / SURPRISE_FACTOR > transfer_ns(io->length, rate_of(pipeline, kind)))
        meter->bytes = meter->busy_ns = 0;
    if (meter->busy_ns > METER_LIFE_NS) {
        meter->bytes /= 2;
        meter->busy_ns /= 2;
    }
    meter->bytes += io->length;
    meter->busy_ns += busy_ns;
}

uint64_t zeroing_slice_pages(const struct writeback *writeback, enum range_kind kind)
{
    uint64_t bytes = UINT64_MAX;
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        bytes = MIN(bytes, slice_bytes(&writeback->pipelines[member], kind));
    return bytes / FRAME_BYTES * writeback->pipeline_count;
}

uint64_t zeroing_cost_ns(const struct writeback *writeback, enum range_kind kind, uint64_t pages)
{
    uint64_t cost_ns = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        uint64_t member_bytes = pages * FRAME_BYTES / writeback->pipeline_count;
        uint64_t member_ns = transfer_ns(member_bytes, rate_of(&writeback->pipelines[member], kind));
        cost_ns = MAX(cost_ns, member_ns);
    }
    return cost_ns;
}

static uint64_t pipeline_backlog_ns(const struct pipeline *pipeline)
{
    const struct cache *cache = pipeline->writeback->cache;
    uint64_t bytes[RANGE_KINDS] = {0};
    for (uint32_t at = 0; at < cache_range_count(cache); at++) {
        const struct range_part *part = &pipeline->ranges[cache_range_slot(cache, at)];
        if (part->stage == STAGE_UNSENT)
            bytes[cache_range(cache, cache_range_slot(cache, at))->kind] += part->bytes.end - part->sent_to;
    }
    FOR_EACH_BUSY_TRANSFER (index, pipeline) {
        const struct transfer *transfer = &pipeline->transfers[index];
        if (transfer->range != NO_RANGE)
            bytes[cache_range(cache, transfer->range)->kind] += transfer->queued_io.io.length;
    }
    uint64_t backlog_ns = 0;
    for (enum range_kind kind = 0; kind < RANGE_KINDS; kind++)
        backlog_ns += transfer_ns(bytes[kind], rate_of(pipeline, kind));
    return backlog_ns;
}

uint64_t zeroing_backlog_ns(const struct writeback *writeback)
{
    uint64_t backlog_ns = 0;
    for (unsigned member = 0; member < writeback->pipeline_count; member++) {
        uint64_t pipeline_ns = pipeline_backlog_ns(&writeback->pipelines[member]);
        backlog_ns = MAX(backlog_ns, pipeline_ns);
    }
    return backlog_ns;
}

/* Whether a record of this kind takes room in a store, and so cannot help one that is full. */
static bool needs_space(const struct writeback *writeback, enum range_kind kind)
{
    for (unsigned member = 0; member < writeback->pipeline_count; member++)
        if (zeroing_writes_data(&writeback->pipelines[member], kind))
            return true;
    return kind == RANGE_ZERO_ALLOCATED;
}

bool zeroing_has_room(const struct writeback *writeback, enum range_kind kind, bool stores_are_failing)
{
    uint32_t count = cache_range_count(writeback->cache);
    if (count == RANGE_SLOTS)
        return false;
    /* The backlog may be a little over one slice, so that the next is ready when a store finishes the one before. */
    if (zeroing_backlog_ns(writeback) < SLICE_NS + SLICE_NS / 8)
        return true;
    /*
     * The backlog of a failing store does not shrink, so waiting for that would only end in an error. Half of the
     * table is kept for the records that could make room in a store that is full.
     */
    return stores_are_failing && (count < RANGE_SLOTS / 2 || !needs_space(writeback, kind));
}
