/*
 * Reading from the stores. A *fill* marks the frames that it is for, reads into a buffer of its own, and then copies
 * only the sectors that are still invalid into the frames that still bear its mark. So a write never waits for it, a
 * zero cancels it by dropping the frame, and a dead worker's late read lands nowhere. That upholds invariant 1.
 */
#include "core/disk/state.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#define BUFFER_BYTES ((size_t)FILL_PAGES * FRAME_BYTES)

/* Other fills leave this many slots to reads that a client waits for. */
enum { DEMAND_SLOTS = FILL_SLOTS / 4 };

int fills_open(struct fills *fills)
{
    void *buffers = mmap(NULL, FILL_SLOTS * BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return -errno;
    fills->buffers = buffers;
    return 0;
}

void fills_close(struct fills *fills)
{
    if (fills->buffers)
        munmap(fills->buffers, FILL_SLOTS * BUFFER_BYTES);
}

static uint64_t retry_period_ns(const struct disk *disk)
{
    return store_retry_period_ns(disk->config.store_timeout_ns);
}

/* A frame that no fill is for has the mark 0. */
static uint8_t mark_of(const struct fill *fill)
{
    return (uint8_t)(fill - fill->disk->fills.slots + 1);
}

static void copy_in(const struct fill *fill)
{
    char *bytes = fill->buffer.iov_base;
    memset(bytes + fill->buffer.iov_len, 0, round_up(fill->buffer.iov_len, FRAME_BYTES) - fill->buffer.iov_len);
    for (uint64_t page = fill->pages.start; page < fill->pages.end; page++, bytes += FRAME_BYTES)
        for (uint32_t frame = NO_FRAME;
             (frame = cache_find_marked(fill->disk->cache, page, mark_of(fill), frame)) != NO_FRAME;)
            cache_fill(fill->disk->cache, frame, bytes);
}

/* Takes the marks off. After a failure, a frame that holds nothing valid is dropped. */
static void unmark(const struct fill *fill)
{
    struct cache *cache = fill->disk->cache;
    for (uint64_t page = fill->pages.start; page < fill->pages.end; page++) {
        for (uint32_t frame; (frame = cache_find_marked(cache, page, mark_of(fill), NO_FRAME)) != NO_FRAME;) {
            cache_set_fill_mark(cache, frame, 0);
            if (!cache_tag(cache, frame).valid)
                cache_drop(cache, frame);
        }
    }
}

static void note_result(struct disk *disk, const struct fill *fill, int error, uint64_t now_ns)
{
    struct read_record *record = &disk->fills.members[fill->member];
    /* A failure long after the last one starts a new spell of trouble, and is not timed from the old one. */
    if (error && (!record->error || now_ns - record->failed_ns > 2 * retry_period_ns(disk)))
        record->failing_since_ns = now_ns;
    if (error != record->error && !writeback_member_is_failing(disk->writeback, fill->member))
        disk_report_health(disk, fill->queued_io.store, error);
    record->error = error;
    if (error)
        record->failed_ns = now_ns;
}

/* Each waiter tries again after a pause that grows, until it or the store has been failing for too long. */
static void retry_waiters(struct disk *disk, struct fill *fill, uint64_t now_ns)
{
    const struct read_record *record = &disk->fills.members[fill->member];
    for (struct disk_request *request; (request = request_pop(&fill->waiters));) {
        struct disk_progress *progress = &request->progress;
        if (!progress->failing_since_ns)
            progress->failing_since_ns = MAX(1, now_ns);
        uint64_t failing_ns = now_ns - MIN(progress->failing_since_ns, record->failing_since_ns);
        if (failing_ns >= disk->config.store_timeout_ns || snapshot_error_is_final(record->error)) {
            request_end(disk, request, record->error);
            continue;
        }
        progress->retry_ns = now_ns + clamp(failing_ns, MILLISECOND_NS, retry_period_ns(disk));
        request_park(disk, request, WAIT_RETRY);
    }
}

static void finish(struct queued_io *queued_io, uint64_t now_ns)
{
    struct fill *fill = CONTAINER_OF(queued_io, struct fill, queued_io);
    struct disk *disk = fill->disk;
    struct read_record *record = &disk->fills.members[fill->member];
    int error = queued_io->io.error;
    disk->fills.frames -= (uint32_t)(fill->pages.end - fill->pages.start);
    record->reads++;
    read_pacer_completed(&record->pacer, &fill->read, !error, queued_io->sent_ns, now_ns);
    note_result(disk, fill, error, now_ns);
    if (error) {
        record->errors++;
        retry_waiters(disk, fill, now_ns);
        if (fill->read.purpose == FILL_FOR_WRITEBACK)
            writeback_read_failed(disk->writeback, fill->member, error, now_ns);
    } else {
        record->bytes += queued_io->io.length;
        copy_in(fill);
        /* The frames still bear the fill's mark, so no waiter can evict a page that another waiter needs. */
        for (struct disk_request *request; (request = request_pop(&fill->waiters));)
            disk->resume(disk, request, now_ns);
    }
    unmark(fill);
    disk->fills.taken_buffers &= ~fill->buffers;
    disk->fills.busy &= ~(UINT64_C(1) << (mark_of(fill) - 1));
}

/* The fill gets room for most_pages if so many buffers are free in a row, and otherwise one buffer. */
static struct fill *begin(struct disk *disk, uint64_t page, uint64_t most_pages, enum fill_purpose purpose)
{
    uint64_t buffers = slots_find(disk->fills.taken_buffers, divide_up(most_pages, FILL_PAGES));
    if (!buffers)
        buffers = slots_find(disk->fills.taken_buffers, 1);
    ASSERT(buffers && disk->fills.busy != UINT64_MAX);
    size_t slot = (size_t)__builtin_ctzll(~disk->fills.busy);
    struct fill *fill = &disk->fills.slots[slot];
    *fill = (struct fill){
        .disk = disk,
        .buffers = buffers,
        .buffer.iov_base = disk->fills.buffers + slots_first(buffers) * BUFFER_BYTES,
        .pages = {page, page},
        .read.purpose = purpose,
    };
    TAILQ_INIT(&fill->waiters);
    return fill;
}

static uint64_t capacity_pages(const struct fill *fill)
{
    return (uint64_t)__builtin_popcountll(fill->buffers) * FILL_PAGES;
}

static void send(struct disk *disk, struct fill *fill, uint64_t now_ns)
{
    struct place place = layout_locate(&disk->layout, fill->pages.start * FRAME_BYTES);
    uint64_t pages = fill->pages.end - fill->pages.start;
    ASSERT(pages && pages <= capacity_pages(fill));
    fill->member = place.member;
    fill->buffer.iov_len = MIN(pages * FRAME_BYTES, place.run_bytes);
    fill->queued_io = (struct queued_io){
        .io = {.op = STORE_READ,
               .offset = place.offset,
               .length = fill->buffer.iov_len,
               .segments = &fill->buffer,
               .segment_count = 1},
        .finish = finish,
    };
    disk->fills.busy |= UINT64_C(1) << (mark_of(fill) - 1);
    disk->fills.taken_buffers |= fill->buffers;
    disk->fills.frames += (uint32_t)pages;
    fill->read.offset = place.offset;
    fill->read.bytes = fill->buffer.iov_len;
    read_pacer_sent(&disk->fills.members[place.member].pacer, &fill->read, now_ns);
    if (fill->read.purpose != FILL_FOR_WRITEBACK)
        writeback_saw_read(disk->writeback, place.member, now_ns);
    store_queue_send(&disk->store_queue, &fill->queued_io, disk->config.stores[place.member], now_ns);
    disk->wants_poll = true;
}

static bool needs_fill(const struct cache *cache, uint64_t page, uint32_t frame)
{
    if (frame == NO_FRAME)
        return !cache_absent_is_zero(cache, page);
    return cache_tag(cache, frame).valid != ALL_SECTORS && !cache_fill_mark(cache, frame);
}

/* Each busy slot has a buffer at least, so no fewer slots than this are free. */
static int free_buffers(const struct disk *disk)
{
    return FILL_SLOTS - __builtin_popcountll(disk->fills.taken_buffers);
}

/* How many more pages the disk can cache without evicting any. */
static uint32_t spare_frames(const struct disk *disk)
{
    return disk->available_frames - MIN(disk->available_frames, cache_used_frames(disk->cache));
}

/*
 * How many pages one more fill may have. Invariant 7: fills never hold so many frames that nothing else can have one.
 */
static uint64_t room_pages(const struct disk *disk, enum fill_purpose purpose)
{
    uint32_t most_frames = MAX(1, disk->available_frames / (purpose == FILL_DEMAND ? 4 : 8));
    if (free_buffers(disk) <= (purpose == FILL_DEMAND ? 0 : DEMAND_SLOTS) || disk->fills.frames >= most_frames)
        return 0;
    uint32_t pages =
        MIN(purpose == FILL_AHEAD ? READAHEAD_MOST_BATCH_PAGES : FILL_PAGES, most_frames - disk->fills.frames);
    return purpose == FILL_BACKGROUND ? MIN(pages, spare_frames(disk)) : pages;
}

/* Starts one fill at a page that needs it. Returns the page after its last, or the same page if there is no room. */
static uint64_t fill_run(struct disk *disk, struct span pages, enum fill_purpose purpose, uint64_t now_ns)
{
    struct cache *cache = disk->cache;
    struct place place = layout_locate(&disk->layout, pages.start * FRAME_BYTES);
    uint64_t run_pages = divide_up(MIN(place.run_bytes, disk->config.stores[place.member]->max_io_bytes), FRAME_BYTES);
    uint64_t most_pages = MIN(MIN(pages.end - pages.start, run_pages), room_pages(disk, purpose));
    const struct read_pacer *pacer = &disk->fills.members[place.member].pacer;
    most_pages = read_pacer_admit_bytes(pacer, purpose, most_pages * FRAME_BYTES, now_ns) / FRAME_BYTES;
    if (!most_pages)
        return pages.start;

    struct fill *fill = begin(disk, pages.start, most_pages, purpose);
    pages.end = pages.start + MIN(most_pages, capacity_pages(fill));
    for (uint64_t page = pages.start; page < pages.end; fill->pages.end = ++page) {
        uint32_t frame = cache_find(cache, page);
        if (!needs_fill(cache, page, frame))
            break;
        if (frame == NO_FRAME && (frame = cache_add(cache, page, false, now_ns)) == NO_FRAME)
            break;
        cache_set_fill_mark(cache, frame, mark_of(fill));
    }
    if (fill->pages.end == pages.start)
        return pages.start;
    if (purpose == FILL_AHEAD || purpose == FILL_FAR_AHEAD)
        cache_set_ahead_mark(cache, cache_find(cache, pages.start), (uint8_t)(fill->pages.end - pages.start));
    send(disk, fill, now_ns);
    return fill->pages.end;
}

uint64_t fill_pages(struct disk *disk, struct span pages, enum fill_purpose purpose, uint64_t now_ns)
{
    while (pages.start < pages.end) {
        uint64_t next = pages.start + 1;
        if (needs_fill(disk->cache, pages.start, cache_find(disk->cache, pages.start)))
            next = fill_run(disk, pages, purpose, now_ns);
        if (next == pages.start)
            break;
        pages.start = next;
    }
    return pages.start;
}

/* Parks the request on the fill that is under way for the page. Returns false if there is none. */
static bool join_fill(struct disk *disk, struct disk_request *request, uint64_t page)
{
    uint32_t frame = cache_find(disk->cache, page);
    uint8_t mark = frame == NO_FRAME ? 0 : cache_fill_mark(disk->cache, frame);
    if (mark)
        TAILQ_INSERT_TAIL(&disk->fills.slots[mark - 1].waiters, request, progress.link);
    return mark;
}

enum step fill_await(struct disk *disk, struct disk_request *request, uint64_t page, uint64_t now_ns)
{
    /* A newcomer does not take the slot or the frame that others are waiting for. */
    if (TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]))
        fill_pages(disk, (struct span){page, page + 1}, FILL_DEMAND, now_ns);
    return join_fill(disk, request, page) ? STEP_PARKED : request_park(disk, request, WAIT_FILLER);
}

enum step fill_await_in_background(struct disk *disk, struct disk_request *request, struct span pages, uint64_t now_ns)
{
    if (TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]))
        fill_pages(disk, pages, FILL_BACKGROUND, now_ns);
    if (join_fill(disk, request, pages.start))
        return STEP_PARKED;
    /* The request tries again when a fill ends. With none under way, it can only have lacked a frame. */
    return spare_frames(disk) && disk->fills.busy ? request_park(disk, request, WAIT_LULL)
                                                  : request_fail(request, -ENOBUFS);
}

void fill_saw_lone_miss(struct disk *disk, uint64_t page, uint64_t now_ns)
{
    unsigned member = layout_locate(&disk->layout, page * FRAME_BYTES).member;
    read_pacer_saw_lone_miss(&disk->fills.members[member].pacer, now_ns);
}

void fill_for_writeback(struct disk *disk, uint32_t frame, uint64_t now_ns)
{
    if (cache_fill_mark(disk->cache, frame) || free_buffers(disk) <= DEMAND_SLOTS)
        return;
    struct fill *fill = begin(disk, cache_tag(disk->cache, frame).page, 1, FILL_FOR_WRITEBACK);
    fill->pages.end++;
    cache_set_fill_mark(disk->cache, frame, mark_of(fill));
    send(disk, fill, now_ns);
}

uint64_t fills_watch(struct disk *disk, uint64_t now_ns)
{
    struct fills *fills = &disk->fills;
    uint64_t next_ns = NEVER_NS;
    bool may_time_out = now_ns >= fills->next_timeout_ns;
    for (uint64_t rest = fills->busy; rest; rest &= rest - 1) {
        struct fill *fill = &fills->slots[__builtin_ctzll(rest)];
        uint64_t look_ns = queued_io_watch(&fill->queued_io, disk->config.store_timeout_ns, now_ns);
        if (now_ns >= look_ns && may_time_out) {
            fills->next_timeout_ns = now_ns + retry_period_ns(disk);
            note_result(disk, fill, -ETIMEDOUT, now_ns);
            fills->members[fill->member].failing_since_ns = fill->queued_io.waiting_since_ns;
            request_end_all(disk, &fill->waiters, -ETIMEDOUT);
            request_end_all(disk, &disk->waiting[WAIT_FILLER], -ETIMEDOUT);
            request_end_all(disk, &disk->waiting[WAIT_LULL], -ETIMEDOUT);
            writeback_read_timed_out(disk->writeback, fill->member);
        }
        next_ns = MIN(next_ns, MAX(look_ns, fills->next_timeout_ns));
    }
    return next_ns;
}
