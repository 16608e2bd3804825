#include "writeback/writeback.h"

#include "writeback/flusher.h"

#include <errno.h>
#include <stdlib.h>

/* Stands in for a device's rate until it has been measured. */
#define GUESSED_BYTES_PER_SECOND (100 * MIB)
/* Writers may run this far ahead of the throttle's schedule, so that one timer serves many frames. */
#define THROTTLE_SLACK_NS MILLISECOND_NS

static struct device *device_of(const struct writeback *writeback, uint32_t frame)
{
    uint64_t offset = cache_tag(writeback->cache, frame).page * FRAME_BYTES;
    return &writeback->devices[layout_locate(writeback->config.layout, offset).member];
}

static void measure_drain_rate(struct writeback *writeback)
{
    uint64_t cap = writeback->config.max_rate ? writeback->config.max_rate : UINT64_MAX;
    writeback->drain_bytes_per_second = 0;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t rate = writeback->devices[member].pacer.bytes_per_second;
        writeback->drain_bytes_per_second += MIN(rate ? rate : GUESSED_BYTES_PER_SECOND, cap);
    }
}

static void enqueue(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    struct device *device = device_of(writeback, frame);
    struct frame_use *use = cache_use(writeback->cache, frame);
    use->stage = STAGE_UNSENT;
    use->dirtied_ns = writeback_stamp(writeback, now_ns);
    writeback->wants_poll |= !device->unsent.count;
    frame_list_insert(&device->unsent, frame, NO_FRAME);
    writeback->dirty_frames++;
}

int writeback_open(struct writeback *writeback, const struct writeback_config *config, struct cache *cache,
                   struct port *port, uint64_t now_ns)
{
    *writeback = (struct writeback){.config = *config, .cache = cache, .port = port};
    writeback->devices = calloc(config->layout->member_count, sizeof *writeback->devices);
    if (!writeback->devices)
        return -ENOMEM;
    writeback->device_count = config->layout->member_count;
    for (unsigned member = 0; member < writeback->device_count; member++)
        device_init(&writeback->devices[member], writeback, config->stores[member], member);
    measure_drain_rate(writeback);

    for (uint32_t at = 0; at < cache->ranges.count; at++)
        writeback_range_added(writeback, cache->ranges.slots[at], NEVER_NS, now_ns);
    for (uint32_t frame = 0; frame < cache->pool.touched; frame++) {
        if (bitset_has(&cache->pool.holes, frame))
            continue;
        struct tag tag = cache_tag(cache, frame);
        if (tag.flags & (TAG_LIVE | TAG_RETAINED) && tag.dirty)
            enqueue(writeback, frame, now_ns);
    }
    /* What an earlier worker left is of unknown age, so it is due. */
    if (!config->spills)
        writeback->aged_through_ns = writeback->last_stamp_ns;
    return 0;
}

void writeback_close(struct writeback *writeback)
{
    free(writeback->devices);
}

uint64_t writeback_admits_at_ns(const struct writeback *writeback)
{
    if (writeback->dirty_frames >= writeback->marks.limit_frames)
        return NEVER_NS;
    if (writeback->dirty_frames <= writeback->marks.throttle_frames)
        return 0;
    return writeback->writers_resume_ns - MIN(writeback->writers_resume_ns, THROTTLE_SLACK_NS);
}

void writeback_check_marks(struct writeback *writeback)
{
    uint32_t unsent = 0;
    for (unsigned member = 0; member < writeback->device_count; member++)
        unsent += writeback->devices[member].unsent.count;
    if (unsent <= writeback->marks.low_frames)
        writeback->draining = false;
    else if (unsent >= writeback->marks.high_frames && !writeback->draining)
        writeback->draining = writeback->wants_poll = true;
}

void writeback_dirtied(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    enum stage stage = cache_use(writeback->cache, frame)->stage;
    if (stage == STAGE_UNSENT)
        return;
    if (stage == STAGE_NONE) {
        uint64_t delay_ns =
            throttle_delay_ns(&writeback->marks, writeback->dirty_frames, writeback->drain_bytes_per_second);
        writeback->writers_resume_ns = MAX(writeback->writers_resume_ns, now_ns) + delay_ns;
    }
    writeback_forget(writeback, frame);
    enqueue(writeback, frame, now_ns);
    pageout_redirtied(&writeback->cache->pageout, frame);
    writeback_check_marks(writeback);
}

void writeback_replaced(struct writeback *writeback, uint32_t original, uint32_t copy)
{
    const struct frame_use *use = cache_use(writeback->cache, original);
    if (use->stage == STAGE_UNSENT) {
        cache_use(writeback->cache, copy)->stage = STAGE_UNSENT;
        cache_use(writeback->cache, copy)->dirtied_ns = use->dirtied_ns;
        frame_list_insert(&device_of(writeback, original)->unsent, copy, original);
        writeback->dirty_frames++;
    }
    writeback_forget(writeback, original);
}

uint64_t writeback_forget(struct writeback *writeback, uint32_t frame)
{
    struct frame_use *use = cache_use(writeback->cache, frame);
    enum stage stage = use->stage;
    if (stage == STAGE_NONE)
        return NEVER_NS;
    struct device *device = device_of(writeback, frame);
    if (stage == STAGE_WRITING)
        device->writing_frames--;
    else
        frame_list_remove(device_list(device, stage), frame);
    use->stage = STAGE_NONE;
    writeback->dirty_frames--;
    return stage == STAGE_UNSENT ? use->dirtied_ns : NEVER_NS;
}

void writeback_range_added(struct writeback *writeback, uint32_t slot, uint64_t inherited_ns, uint64_t now_ns)
{
    const struct ranges *ranges = &writeback->cache->ranges;
    const struct range_record *record = ranges_record(ranges, slot);
    uint64_t stamp_ns = writeback_stamp(writeback, now_ns);
    for (unsigned member = 0; member < writeback->device_count; member++) {
        if (!(record->members >> member & 1))
            continue;
        struct span bytes = ranges_member_span(ranges, record, member);
        writeback->devices[member].ranges[slot] = (struct range_part){
            .bytes = bytes, .sent_to = bytes.start, .oldest_ns = MIN(inherited_ns, stamp_ns), .stage = STAGE_UNSENT};
    }
    writeback->wants_poll = true;
}

uint64_t writeback_oldest_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t device_ns = device_oldest_ns(&writeback->devices[member]);
        oldest_ns = MIN(oldest_ns, device_ns);
    }
    return oldest_ns;
}

uint64_t writeback_durable_before_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = writeback_oldest_ns(writeback);
    return oldest_ns > writeback->barrier_ns ? oldest_ns : 0;
}

void writeback_set_memory(struct writeback *writeback, uint32_t memory_frames)
{
    writeback->marks =
        throttle_marks(&writeback->marks, memory_frames, writeback->dirty_frames, writeback->config.spills);
}

/* Once anything is --delay old, all that is half as old goes with it, so that a trickle is written in batches. */
static uint64_t check_ages(struct writeback *writeback, uint64_t now_ns)
{
    uint64_t next_ns = NEVER_NS, delay_ns = writeback->config.delay_ns;
    for (unsigned member = 0; member < writeback->device_count && !writeback->config.spills; member++) {
        const struct frame_list *unsent = &writeback->devices[member].unsent;
        uint64_t stamp_ns = unsent->count ? unsent->uses[unsent->first].dirtied_ns : 0;
        if (stamp_ns <= writeback->aged_through_ns)
            continue;
        if (stamp_ns + delay_ns <= now_ns)
            writeback->aged_through_ns = now_ns - delay_ns / 2;
        else
            next_ns = MIN(next_ns, stamp_ns + delay_ns);
    }
    return next_ns;
}

uint64_t writeback_run(struct writeback *writeback, uint64_t first_ticket_ns, uint64_t last_ticket_ns, uint64_t now_ns)
{
    writeback->first_ticket_ns = first_ticket_ns ? MAX(first_ticket_ns, writeback->barrier_ns) : 0;
    writeback->last_ticket_ns = last_ticket_ns ? MAX(last_ticket_ns, writeback->barrier_ns) : 0;
    measure_drain_rate(writeback);
    check_ages(writeback, now_ns);
    writeback_check_marks(writeback);
    if (pageout_next_laundry(&writeback->cache->pageout) != NO_FRAME)
        flusher_take_laundry(writeback);

    uint64_t next_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        struct device *device = &writeback->devices[member];
        uint64_t send_ns = flusher_run(device, now_ns);
        uint64_t flush_ns = device_flush(device, now_ns);
        uint64_t watch_ns = device_watch(device, now_ns);
        next_ns = MIN(MIN(next_ns, send_ns), MIN(flush_ns, watch_ns));
    }
    uint64_t aged_ns = writeback->aged_through_ns, age_ns = check_ages(writeback, now_ns);
    writeback->wants_poll = false;
    return aged_ns == writeback->aged_through_ns ? MIN(next_ns, age_ns) : now_ns;
}
