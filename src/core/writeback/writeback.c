#include "core/writeback/writeback.h"

#include "core/writeback/flusher.h"

#include <errno.h>
#include <stdlib.h>

/* Writers may run this far ahead of the throttle's schedule, so that one timer serves many frames. */
#define THROTTLE_SLACK_NS MILLISECOND_NS

static void measure_drain_rate(struct writeback *writeback)
{
    uint64_t rate = 0;
    for (unsigned member = 0; member < writeback->device_count; member++)
        rate += writeback_rate_of(writeback, &writeback->devices[member].pacer, WRITEBACK_GUESSED_RATE);
    writeback->drain_bytes_per_second = writeback->epochs ? epochs_drain_rate(writeback->epochs, rate) : rate;
}

static void enqueue(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    struct device *device = writeback_device_of(writeback, frame);
    struct frame_use *use = cache_use(writeback->cache, frame);
    use->stage = STAGE_UNSENT;
    use->dirtied_ns = writeback_stamp(writeback, now_ns);
    writeback->wants_poll |= !device->unsent.count;
    frame_list_insert(&device->unsent, frame, NO_FRAME);
    writeback->dirty_frames++;
}

static void enqueue_range(struct writeback *writeback, uint32_t slot, uint64_t inherited_ns, uint64_t now_ns)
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
    /* An epoch asks for a poll itself, when it begins and when it closes. */
    writeback->wants_poll |= !writeback->epochs;
}

static uint64_t record_cost_ns(const struct writeback *writeback, uint32_t slot)
{
    const struct range_record *record = ranges_record(&writeback->cache->ranges, slot);
    return zeroing_cost_ns(writeback, record->kind, record->end_page - record->first_page);
}

static bool is_dirty_in(const struct cache *cache, uint64_t page, uint32_t epoch)
{
    return cache_find_dirty(cache, page, epoch) != NO_FRAME;
}

/* Takes on what an earlier worker left of one epoch. */
static void inherit(struct writeback *writeback, uint32_t epoch, uint64_t now_ns)
{
    const struct cache *cache = writeback->cache;
    struct epoch contents = {.first_ns = writeback_stamp(writeback, now_ns)};
    for (uint32_t at = 0; at < cache->ranges.count; at++) {
        if (ranges_record(&cache->ranges, cache->ranges.slots[at])->epoch == epoch) {
            enqueue_range(writeback, cache->ranges.slots[at], NEVER_NS, now_ns);
            contents.ranges++;
            contents.work.runs++;
            contents.work.zeroing_ns += record_cost_ns(writeback, cache->ranges.slots[at]);
        }
    }
    for (uint32_t frame = 0; frame < cache->pool.touched; frame++) {
        if (cache_is_dirty(cache, frame) && cache->arena.descriptors[frame].epoch == epoch) {
            enqueue(writeback, frame, now_ns);
            contents.work.frames++;
            contents.work.runs += !is_dirty_in(cache, cache_tag(cache, frame).page - 1, epoch);
        }
    }
    contents.through_ns = writeback->last_stamp_ns;
    if (writeback->epochs)
        epochs_inherit(writeback->epochs, epoch, contents);
}

int writeback_open(struct writeback *writeback, const struct writeback_config *config, struct cache *cache,
                   struct store_queue *store_queue, uint64_t now_ns)
{
    *writeback = (struct writeback){.config = *config, .cache = cache, .store_queue = store_queue};
    writeback->devices = calloc(config->layout->member_count, sizeof *writeback->devices);
    if (!writeback->devices)
        return -ENOMEM;
    writeback->device_count = config->layout->member_count;
    for (unsigned member = 0; member < writeback->device_count; member++)
        device_init(&writeback->devices[member], writeback, config->stores[member], member);
    if (config->journal) {
        writeback->epochs = calloc(1, sizeof *writeback->epochs);
        if (!writeback->epochs || epochs_open(writeback->epochs, writeback, now_ns))
            return -ENOMEM;
    }

    uint32_t open = cache_open_epoch(cache);
    for (uint32_t epoch = writeback->epochs ? writeback->epochs->oldest : open; epoch != open + 1; epoch++)
        inherit(writeback, epoch, now_ns);
    /* What an earlier worker left is of unknown age, so it is due. */
    if (!config->spills)
        writeback->aged_through_ns = writeback->last_stamp_ns;
    measure_drain_rate(writeback);
    return 0;
}

void writeback_close(struct writeback *writeback)
{
    if (writeback->epochs)
        epochs_close(writeback->epochs);
    free(writeback->epochs);
    free(writeback->devices);
}

bool writeback_has_room(const struct writeback *writeback)
{
    return !writeback->epochs || !epochs_are_full(writeback->epochs);
}

/* When the limits on dirty memory and on a deferred disk's backlog let a writer pass, whatever the throttle's delay. */
static uint64_t within_limits_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    if (writeback->dirty_frames >= writeback->marks.limit_frames || !writeback_has_room(writeback))
        return NEVER_NS;
    return writeback->epochs ? epochs_admit_at_ns(writeback->epochs, now_ns) : 0;
}

static uint64_t throttled_until_ns(const struct writeback *writeback)
{
    bool may_be_throttled = writeback->epochs || writeback->dirty_frames > writeback->marks.throttle_frames;
    return may_be_throttled ? writeback->writers_resume_ns : 0;
}

uint64_t writeback_admits_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    uint64_t limits_ns = within_limits_at_ns(writeback, now_ns), throttled_ns = throttled_until_ns(writeback);
    return MAX(limits_ns, throttled_ns - MIN(throttled_ns, THROTTLE_SLACK_NS));
}

uint64_t writeback_wakes_writers_at_ns(const struct writeback *writeback, uint64_t now_ns)
{
    uint64_t limits_ns = within_limits_at_ns(writeback, now_ns), throttled_ns = throttled_until_ns(writeback);
    return MAX(limits_ns, throttled_ns);
}

bool writeback_admits_range(const struct writeback *writeback, enum range_kind kind, uint64_t now_ns)
{
    return zeroing_has_room(writeback, kind) &&
           (!writeback->epochs || epochs_admit_at_ns(writeback->epochs, now_ns) <= now_ns);
}

/* By how much a page that is new to the open epoch changes its count of runs: it may start one, or join two. */
static int count_new_runs(const struct cache *cache, uint64_t page)
{
    uint32_t epoch = cache_open_epoch(cache);
    return 1 - is_dirty_in(cache, page - 1, epoch) - is_dirty_in(cache, page + 1, epoch);
}

void writeback_dirtied(struct writeback *writeback, uint32_t frame, uint64_t now_ns)
{
    struct cache *cache = writeback->cache;
    enum stage stage = cache_use(cache, frame)->stage;
    uint64_t delay_ns = 0;
    if (stage == STAGE_NONE)
        delay_ns = throttle_delay_ns(&writeback->marks, writeback->dirty_frames, writeback->drain_bytes_per_second);

    /* No flush waits for a spill, so there a page that keeps being written goes to the back, and is never sent. */
    if (stage != STAGE_UNSENT || (writeback->config.spills && !writeback->devices[0].health.error)) {
        writeback_forget(writeback, frame);
        enqueue(writeback, frame, now_ns);
        pageout_redirtied(&cache->pageout, frame);
        writeback_check_marks(writeback);
    }

    if (writeback->epochs) {
        struct epoch_gain gain = {0};
        if (stage == STAGE_NONE)
            gain = (struct epoch_gain){.frames = 1, .runs = count_new_runs(cache, cache_tag(cache, frame).page)};
        uint64_t lag_ns = epochs_join(writeback->epochs, gain, now_ns);
        delay_ns = MAX(delay_ns, lag_ns);
    }
    if (stage == STAGE_NONE)
        writeback->writers_resume_ns = MAX(writeback->writers_resume_ns, now_ns) + delay_ns;
}

void writeback_replaced(struct writeback *writeback, uint32_t original, uint32_t copy)
{
    const struct frame_use *use = cache_use(writeback->cache, original);
    if (use->stage == STAGE_UNSENT) {
        cache_use(writeback->cache, copy)->stage = STAGE_UNSENT;
        cache_use(writeback->cache, copy)->dirtied_ns = use->dirtied_ns;
        frame_list_insert(&writeback_device_of(writeback, original)->unsent, copy, original);
        writeback->dirty_frames++;
    }
    writeback_forget(writeback, original);
}

static void drop_range(struct writeback *writeback, uint32_t slot)
{
    for (unsigned member = 0; member < writeback->device_count; member++) {
        struct range_part *part = &writeback->devices[member].ranges[slot];
        if (part->stage == STAGE_UNSENT)
            ranges_retire(&writeback->cache->ranges, slot, member);
        part->stage = STAGE_NONE;
    }
}

void writeback_range_added(struct writeback *writeback, uint32_t slot, uint32_t replaced, uint64_t inherited_ns,
                           uint64_t now_ns)
{
    enqueue_range(writeback, slot, inherited_ns, now_ns);
    if (!writeback->epochs)
        return;
    struct epoch_gain gain = {.ranges = 1, .runs = 1, .zeroing_ns = record_cost_ns(writeback, slot)};
    if (replaced != NO_RANGE) {
        gain = (struct epoch_gain){.zeroing_ns = gain.zeroing_ns - record_cost_ns(writeback, replaced)};
        drop_range(writeback, replaced);
    }
    epochs_join(writeback->epochs, gain, now_ns);
}

uint64_t writeback_oldest_ns(const struct writeback *writeback)
{
    return writeback->epochs ? epochs_oldest_ns(writeback->epochs) : writeback_oldest_in_stores_ns(writeback);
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
    for (unsigned member = 0; member < writeback->device_count && !writeback->config.spills && !writeback->epochs;
         member++) {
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

uint64_t writeback_run(struct writeback *writeback, struct writeback_demand demand, uint64_t now_ns)
{
    writeback->first_ticket_ns = demand.first_ticket_ns ? MAX(demand.first_ticket_ns, writeback->barrier_ns) : 0;
    writeback->last_ticket_ns = demand.last_ticket_ns ? MAX(demand.last_ticket_ns, writeback->barrier_ns) : 0;
    measure_drain_rate(writeback);
    check_ages(writeback, now_ns);
    writeback_check_marks(writeback);
    uint64_t next_ns = NEVER_NS;
    if (writeback->epochs)
        next_ns = epochs_run(writeback->epochs, demand.lacks_room, now_ns);
    else if (pageout_next_laundry(&writeback->cache->pageout) != NO_FRAME)
        flusher_take_laundry(writeback);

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

/* Readings across all of a disk's stores, which the flusher and the epochs steer by. */

uint64_t writeback_rate_of(const struct writeback *writeback, const struct pacer *pacer, uint64_t guess)
{
    uint64_t rate = pacer->bytes_per_second ? pacer->bytes_per_second : guess;
    return writeback->config.max_rate ? MIN(rate, writeback->config.max_rate) : rate;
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

uint64_t writeback_oldest_in_stores_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t device_ns = device_oldest_ns(&writeback->devices[member]);
        oldest_ns = MIN(oldest_ns, device_ns);
    }
    return oldest_ns;
}

bool writeback_is_failing(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->device_count; member++)
        if (writeback->devices[member].health.error)
            return true;
    const struct epochs *epochs = writeback->epochs;
    return writeback->verdict || (epochs && (epochs->journal.health.error || epochs->journal.witness_health.error));
}

bool writeback_is_only_full(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->device_count; member++)
        if (writeback->devices[member].health.error && !device_is_full(&writeback->devices[member]))
            return false;
    return !writeback->epochs && error_means_full(writeback->verdict);
}
