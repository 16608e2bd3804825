#include "core/writeback/flusher.h"

#include "core/writeback/writeback.h"

#include <stdlib.h>

/* Under --max-rate a write is at most this long, so that the cap holds over short times too. */
#define RATE_GRAIN_NS (20 * MILLISECOND_NS)

/* A sweep follows a run of neighbours this far beyond its own pages: a seek then costs a disk under a tenth. */
enum { MAX_RUN_PAGES = 4096 };

static int compare_pages(const void *one, const void *other)
{
    uint64_t left = *(const uint64_t *)one, right = *(const uint64_t *)other;
    return (left > right) - (left < right);
}

/* Frames stamped up to here are waited for, must be written again, or are of the epoch whose turn it is. */
static uint64_t urgent_through_ns(const struct device *device)
{
    const struct writeback *writeback = device->writeback;
    if (writeback->epochs)
        return epochs_sendable_through_ns(writeback->epochs);
    return MAX(writeback->last_ticket_ns, device->health.error ? device->redo_through_ns : 0);
}

static uint64_t due_through_ns(const struct device *device)
{
    const struct writeback *writeback = device->writeback;
    if (writeback->epochs)
        return urgent_through_ns(device);
    return writeback->draining ? NEVER_NS : MAX(urgent_through_ns(device), writeback->aged_through_ns);
}

static bool has_frames_through(const struct device *device, uint64_t stamp_ns)
{
    return device->unsent.count && device->unsent.uses[device->unsent.first].dirtied_ns <= stamp_ns;
}

static bool is_sweep_over(const struct device *device)
{
    return device->sweep_next == device->sweep_count;
}

static void begin_sweep(struct device *device, bool is_laundry)
{
    device->sweep_count = device->sweep_next = 0;
    device->sweep_is_laundry = is_laundry;
    device->sweep_was_useful = false;
}

static void sort_sweep(struct device *device)
{
    qsort(device->sweep, device->sweep_count, sizeof *device->sweep, compare_pages);
}

static void sweep_oldest(struct device *device)
{
    uint64_t through_ns = urgent_through_ns(device);
    if (!has_frames_through(device, through_ns))
        through_ns = due_through_ns(device);
    /* A spill's newest frames are its hottest, so it takes no more than will bring it to the low mark. */
    const struct writeback *writeback = device->writeback;
    uint32_t spared = writeback->config.spills ? MIN(writeback->marks.low_frames, device->unsent.count) : 0;
    uint32_t most = (uint32_t)clamp(device->unsent.count - spared, 1, SWEEP_PAGES);
    begin_sweep(device, false);
    for (uint32_t frame = device->unsent.first; frame != NO_FRAME; frame = frame_list_next(&device->unsent, frame)) {
        if (device->sweep_count == most || device->unsent.uses[frame].dirtied_ns > through_ns)
            break;
        device->sweep[device->sweep_count++] = writeback_place_of(device->writeback, frame).offset / FRAME_BYTES;
    }
    sort_sweep(device);
}

void flusher_take_laundry(struct writeback *writeback)
{
    struct pageout *pageout = &writeback->cache->pageout;
    uint64_t open = 0;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        struct device *device = &writeback->devices[member];
        /* The oldest frames go first whenever they are due, so that they cannot starve. */
        if (is_sweep_over(device) && !has_frames_through(device, due_through_ns(device))) {
            begin_sweep(device, true);
            open |= UINT64_C(1) << member;
        }
    }
    for (uint32_t frame; open && (frame = pageout_next_laundry(pageout)) != NO_FRAME; pageout_wash(pageout, frame)) {
        if (cache_use(writeback->cache, frame)->stage != STAGE_UNSENT)
            continue;
        struct place place = writeback_place_of(writeback, frame);
        struct device *device = &writeback->devices[place.member];
        if (!(open >> place.member & 1) || device->sweep_count == SWEEP_PAGES)
            break;
        device->sweep[device->sweep_count++] = place.offset / FRAME_BYTES;
    }
    for (; open; open &= open - 1)
        sort_sweep(&writeback->devices[__builtin_ctzll(open)]);
}

/* While it drains and nobody waits, the flusher may as well write what lies under the head. */
static bool follow_run(struct device *device, uint64_t write_bytes, uint64_t now_ns)
{
    const struct writeback *writeback = device->writeback;
    return writeback->draining && !writeback->epochs && !writeback->config.spills && !urgent_through_ns(device) &&
           device->run_pages.end - device->run_pages.start < MAX_RUN_PAGES &&
           flusher_send_cluster(device, device->run_pages.end, write_bytes, now_ns);
}

/* `may_resweep` stops a sweep in which everything is blocked from being taken over and over. */
static bool send_from_sweep(struct device *device, uint64_t write_bytes, bool *may_resweep, uint64_t now_ns)
{
    if (follow_run(device, write_bytes, now_ns))
        return true;
    for (;;) {
        if (is_sweep_over(device)) {
            if (!*may_resweep && !device->sweep_was_useful)
                return false;
            *may_resweep = false;
            sweep_oldest(device);
            continue;
        }
        uint64_t member_page = device->sweep[device->sweep_next];
        uint32_t frame = flusher_unsent_frame(device, member_page);
        if (frame != NO_FRAME &&
            (device->sweep_is_laundry || device->unsent.uses[frame].dirtied_ns <= due_through_ns(device))) {
            if (flusher_send_cluster(device, member_page, write_bytes, now_ns)) {
                device->run_pages.start = MIN(member_page, device->run_pages.end);
                return device->sweep_was_useful = true;
            }
            if (device->sweep_is_laundry)
                pageout_redirtied(&device->writeback->cache->pageout, frame);
        }
        device->sweep_next++;
    }
}

static bool has_work(const struct device *device)
{
    return !is_sweep_over(device) || has_frames_through(device, due_through_ns(device)) ||
           device->writeback->cache->ranges.count;
}

static bool is_capped(const struct device *device)
{
    const struct writeback *writeback = device->writeback;
    return writeback->config.max_rate && device_oldest_unwritten_ns(device) > writeback->last_ticket_ns;
}

/* Frames and range records take turns, so that a flood of either cannot starve the other. */
static bool send_next(struct device *device, uint64_t write_bytes, bool *may_resweep, uint64_t now_ns)
{
    const struct epochs *epochs = device->writeback->epochs;
    uint64_t through_ns = epochs ? epochs_sendable_through_ns(epochs) : NEVER_NS;
    device->range_goes_first = !device->range_goes_first;
    if (device->range_goes_first && zeroing_send_piece(device, through_ns, write_bytes, now_ns))
        return true;
    return send_from_sweep(device, write_bytes, may_resweep, now_ns) ||
           zeroing_send_piece(device, through_ns, write_bytes, now_ns);
}

/* Unless only_ranges_through_ns is 0, it sends no frames, and only the range records that are stamped up to there. */
static uint64_t send_due(struct device *device, uint64_t only_ranges_through_ns, uint64_t now_ns)
{
    struct writeback *writeback = device->writeback;
    for (bool may_resweep = true; has_work(device) && !device_flush_is_overdue(device, now_ns);) {
        bool capped = is_capped(device);
        if (capped && now_ns < device->pacer.rate_allows_ns)
            return device->pacer.rate_allows_ns;
        uint64_t write_bytes = pacer_admit_bytes(&device->pacer, now_ns);
        if (device->busy_transfers == UINT64_MAX)
            device->pacer.sample_was_full = true;
        if (!write_bytes || device->busy_transfers == UINT64_MAX)
            break;
        if (capped)
            write_bytes = clamp(writeback->config.max_rate / (SECOND_NS / RATE_GRAIN_NS), FRAME_BYTES, write_bytes);
        write_bytes = MIN(write_bytes, device->store->max_io_bytes) >> device->narrowing;
        write_bytes = MAX(round_down(write_bytes, FRAME_BYTES), FRAME_BYTES);

        uint64_t before_bytes = device->pacer.in_flight_bytes;
        bool was_sent = only_ranges_through_ns ? zeroing_send_piece(device, only_ranges_through_ns, write_bytes, now_ns)
                                               : send_next(device, write_bytes, &may_resweep, now_ns);
        if (!was_sent)
            break;
        if (capped)
            pacer_charge(&device->pacer, device->pacer.in_flight_bytes - before_bytes, writeback->config.max_rate,
                         now_ns);
        writeback_check_marks(writeback);
    }
    return NEVER_NS;
}

/*
 * Each failure undoes all that is not yet flushed, so between attempts to write data to a full store, no trim would
 * ever become durable. So range records go out alone during the pause, and the next attempt waits for their flush.
 * Returns whether it must wait, and then sets when to look again.
 */
static bool make_room(struct device *device, uint64_t *next_ns, uint64_t now_ns)
{
    const struct epochs *epochs = device->writeback->epochs;
    bool is_pausing = now_ns < device->health.retry_ns;
    uint64_t through_ns = is_pausing ? NEVER_NS : device->health.retry_ns;
    if (epochs)
        through_ns = MIN(through_ns, epochs_sendable_through_ns(epochs));
    if (!device_is_full(device) || !through_ns)
        return false;
    *next_ns = send_due(device, through_ns, now_ns);
    if (is_pausing)
        *next_ns = MIN(*next_ns, device->health.retry_ns);
    return is_pausing || zeroing_is_under_way(device, through_ns);
}

uint64_t flusher_run(struct device *device, uint64_t now_ns)
{
    uint64_t next_ns;
    if (make_room(device, &next_ns, now_ns))
        return next_ns;
    if (now_ns < device->health.retry_ns)
        return device->health.retry_ns;
    bool was_sweeping = !is_sweep_over(device);
    next_ns = send_due(device, 0, now_ns);
    /* Laundry is taken only between sweeps, and one that ends with nothing in flight brings no other poll. */
    if (was_sweeping && is_sweep_over(device) && !device->busy_transfers && !device->writeback->epochs &&
        pageout_next_laundry(&device->writeback->cache->pageout) != NO_FRAME)
        next_ns = now_ns;
    bool is_idle = next_ns == NEVER_NS && !device->busy_transfers && device->written_oldest_ns == NEVER_NS &&
                   device->flushing_oldest_ns == NEVER_NS;
    /* The barrier has moved, and the tickets must follow it before the suspects go. */
    return is_idle && device_retry_suspects(device, now_ns) ? now_ns : next_ns;
}

/* Merging neighbouring frames into one write. Neighbours are those on the member, so a stripe's pieces merge too. */

uint32_t flusher_unsent_frame(const struct device *device, uint64_t member_page)
{
    const struct writeback *writeback = device->writeback;
    const struct layout *layout = writeback->config.layout;
    if (member_page * FRAME_BYTES >= layout->member_bytes[device->member])
        return NO_FRAME;
    uint64_t page = layout_disk_offset(layout, device->member, member_page * FRAME_BYTES) / FRAME_BYTES;
    uint32_t epoch = writeback->epochs ? writeback->epochs->oldest : cache_open_epoch(writeback->cache);
    uint32_t frame = cache_find_dirty(writeback->cache, page, epoch);
    return frame != NO_FRAME && cache_use(writeback->cache, frame)->stage == STAGE_UNSENT ? frame : NO_FRAME;
}

/* The bytes of the frame to write: one run, in the store's blocks. It is empty if part of it must first be read. */
static struct span writable_part(const struct device *device, uint32_t frame)
{
    struct tag tag = cache_tag(device->writeback->cache, frame);
    if (tag.valid == ALL_SECTORS)
        return (struct span){0, FRAME_BYTES};
    uint64_t first_sector = (uint64_t)__builtin_ctz(tag.dirty), end_sector = (uint64_t)(32 - __builtin_clz(tag.dirty));
    struct span part = {round_down(first_sector * SECTOR_BYTES, device->store->block_bytes),
                        round_up(end_sector * SECTOR_BYTES, device->store->block_bytes)};
    bool is_valid = !(sectors_touched((uint32_t)part.start, (uint32_t)(part.end - part.start)) & ~tag.valid);
    return is_valid ? part : (struct span){0, 0};
}

/* What can be sent now of the frame at this page; empty if nothing can. */
static struct span sendable_part(const struct device *device, uint64_t member_page, uint32_t *frame)
{
    *frame = flusher_unsent_frame(device, member_page);
    struct span bytes = {member_page * FRAME_BYTES, (member_page + 1) * FRAME_BYTES};
    if (*frame == NO_FRAME ||
        device_is_blocked(device, bytes, device->writeback->cache->arena.descriptors[*frame].sequence))
        return (struct span){0, 0};
    return writable_part(device, *frame);
}

static void add_frame(struct transfer *transfer, uint32_t frame, struct span part)
{
    struct device *device = transfer->device;
    struct cache *cache = device->writeback->cache;
    struct frame_use *use = cache_use(cache, frame);
    frame_list_remove(&device->unsent, frame);
    use->stage = STAGE_WRITING;
    device->writing_frames++;
    cache_begin_io(cache, frame);
    transfer->frames[transfer->frame_count++] = frame;
    transfer->oldest_ns = MIN(transfer->oldest_ns, use->dirtied_ns);

    struct store_io *io = &transfer->queued_io.io;
    char *bytes = arena_frame(&cache->arena, frame) + part.start;
    uint64_t member_bytes = device->writeback->config.layout->member_bytes[device->member];
    size_t length = MIN(part.end - part.start, member_bytes - io->offset - io->length);
    struct iovec *last = io->segment_count ? &transfer->segments[io->segment_count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == bytes)
        last->iov_len += length;
    else
        transfer->segments[io->segment_count++] = (struct iovec){bytes, length};
    io->length += length;
}

bool flusher_send_cluster(struct device *device, uint64_t member_page, uint64_t write_bytes, uint64_t now_ns)
{
    const struct writeback_config *config = &device->writeback->config;
    uint64_t most_pages = MIN(write_bytes / FRAME_BYTES, STORE_MAX_SEGMENTS);
    uint32_t frame;
    struct span part = sendable_part(device, member_page, &frame);
    if (!part.end) {
        if (frame != NO_FRAME && !writable_part(device, frame).end)
            config->complete_frame(config->context, frame, now_ns);
        return false;
    }

    for (uint64_t steps = 1; steps < most_pages && member_page && !part.start; steps++) {
        uint32_t earlier;
        struct span earlier_part = sendable_part(device, member_page - 1, &earlier);
        if (earlier_part.end != FRAME_BYTES)
            break;
        member_page--;
        frame = earlier;
        part = earlier_part;
    }

    struct transfer *transfer = device_begin_transfer(device);
    transfer->queued_io.io.op = STORE_WRITE;
    transfer->queued_io.io.offset = member_page * FRAME_BYTES + part.start;
    for (;;) {
        add_frame(transfer, frame, part);
        if (transfer->frame_count == most_pages || part.end != FRAME_BYTES)
            break;
        part = sendable_part(device, ++member_page, &frame);
        if (!part.end || part.start)
            break;
    }
    device->run_pages.end = transfer->queued_io.io.offset / FRAME_BYTES + transfer->frame_count;
    device_send(transfer, now_ns);
    return true;
}
