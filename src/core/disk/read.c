/* Reading: without the lock, with it, and by pinning. */
#include "core/arena/arena.h"
#include "core/disk/state.h"

/* A miss starts fills for the rest of its request, but no further than this. */
enum { DEMAND_PAGES = 512 };

void read_unlocked(struct disk *disk, struct disk_request *request)
{
    while (!request_is_through(request)) {
        struct piece piece = request_piece(request);
        void *to = request_bytes(request, piece.length);
        struct frame_run run;
        if (!to || !reader_copy(&disk->cache.arena, piece.page * FRAME_BYTES + piece.within, piece.length, to, &run))
            break;
        if (run.count)
            cache_touch(&disk->cache, run.first, piece.page);
        request->progress.done_bytes += piece.length;
    }
    if (request->progress.done_bytes)
        hits_add_from_ram(&disk->hits, request->progress.done_bytes);
}

/* Where the piece's bytes are, or NULL if they must come from the store. */
static const char *find_bytes(const struct disk *disk, struct piece piece, uint32_t frame)
{
    if (frame == NO_FRAME)
        return cache_absent_is_zero(&disk->cache, piece.page) ? cache_zero_frame : NULL;
    if (sectors_touched(piece.within, piece.length) & ~cache_tag(&disk->cache, frame).valid)
        return NULL;
    return arena_frame(&disk->cache.arena, frame) + piece.within;
}

/* Tells read-ahead of a request that missed or reached a marker, once. */
static void read_ahead(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (request->op != DISK_READ || request->progress.advised)
        return;
    request->progress.advised = true;
    struct stream *stream = readahead_observe(&disk->readahead, request_pages(request), disk->reach_frames);
    if (!stream)
        return;
    struct span wanted = readahead_wanted(stream, divide_up(disk_size(disk), FRAME_BYTES));
    if (wanted.start < wanted.end)
        stream->ahead_end = fill_pages(disk, wanted, FILL_AHEAD, now_ns);
}

static enum step miss(struct disk *disk, struct disk_request *request, uint64_t page, uint64_t end_page,
                      uint64_t now_ns)
{
    request->progress.missed = true;
    /* After a failure it asks for its own page alone, in case a neighbour is the one that cannot be read. */
    if (request->progress.failing_since_ns)
        return fill_await(disk, request, page, now_ns);
    if (TAILQ_EMPTY(&disk->waiting[WAIT_FILLER])) {
        fill_pages(disk, (struct span){page, MIN(end_page, page + DEMAND_PAGES)}, FILL_DEMAND, now_ns);
        read_ahead(disk, request, now_ns);
    }
    return fill_await(disk, request, page, now_ns);
}

/* Gives a read its next piece, whose bytes are in `frame`, or are zeroes if that is NO_FRAME. */
static void deliver(struct disk *disk, struct disk_request *request, const char *bytes, uint32_t frame, uint64_t now_ns)
{
    struct cache *cache = &disk->cache;
    struct piece piece = request_piece(request);
    request_scatter(request, bytes, piece.length);
    if (frame != NO_FRAME)
        cache_touch(cache, frame, piece.page);
    if (frame != NO_FRAME && cache_tag(cache, frame).flags & TAG_AHEAD) {
        cache_set_flag(cache, frame, TAG_AHEAD, false);
        hits_reach_read_ahead(&disk->hits, (uint64_t)cache_use(cache, frame)->ahead_pages * FRAME_BYTES, now_ns);
        read_ahead(disk, request, now_ns);
    }
    if (request->progress.missed)
        hits_add_miss(&disk->hits, piece.length, now_ns);
    else
        hits_add_from_ram(&disk->hits, piece.length);
}

enum step read_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    struct cache *cache = &disk->cache;
    struct disk_progress *progress = &request->progress;
    uint64_t length = request->length;
    if (request->op == DISK_PREFETCH) {
        /* Any more would only push its own beginning out. */
        uint64_t room_bytes = (uint64_t)disk->reach_frames * FRAME_BYTES - request->offset % FRAME_BYTES;
        length = cache_is_whole_disk(cache) ? 0 : MIN(length, room_bytes);
    }

    for (int pages = 0; progress->done_bytes < length; pages++) {
        if (pages == SLICE_PAGES)
            return STEP_AGAIN;
        struct piece piece = request_piece(request);
        uint32_t frame = cache_find(cache, piece.page);
        const char *bytes = find_bytes(disk, piece, frame);
        if (!bytes)
            return miss(disk, request, piece.page, divide_up(request->offset + length, FRAME_BYTES), now_ns);
        progress->failing_since_ns = 0;
        if (request->op == DISK_READ)
            deliver(disk, request, bytes, frame, now_ns);
        progress->done_bytes += piece.length;
    }
    return STEP_ENDED;
}

void disk_expect_reads(struct disk *disk, const uint64_t *offsets, size_t count)
{
    const struct arena *arena = &disk->cache.arena;
    for (size_t at = 0; at < count; at++)
        __builtin_prefetch((const void *)index_head(arena, offsets[at] / FRAME_BYTES));
    for (size_t at = 0; at < count; at++) {
        uint32_t frame = index_first(arena, offsets[at] / FRAME_BYTES);
        if (frame >= arena->capacity_frames)
            continue;
        __builtin_prefetch(&arena->descriptors[frame]);
        __builtin_prefetch(cache_use(&disk->cache, frame));
    }
}

static void append(struct disk_pins *pins, const char *bytes, size_t length, bool may_merge)
{
    struct iovec *last = may_merge ? &pins->segments[pins->segment_count - 1] : NULL;
    if (last && (const char *)last->iov_base + last->iov_len == bytes)
        last->iov_len += length;
    else
        pins->segments[pins->segment_count++] = (struct iovec){(void *)bytes, length};
}

size_t disk_pin(struct disk *disk, uint64_t offset, size_t length, struct disk_pins *pins)
{
    struct cache *cache = &disk->cache;
    size_t done = 0;
    struct latency_sample sample = latency_draw(&disk->latency, LATENCY_READ);
    uint64_t began_ns = sample.weight ? disk_now_ns(disk) : 0;
    if (sample.weight)
        disk_age_hits(disk, began_ns);
    disk_lock(disk);
    while (done < length && !disk->is_retired && pins->segment_count < pins->room && pins->frame_count < pins->room) {
        struct piece piece = piece_at(offset + done, length - done);
        uint32_t frame = cache_find(cache, piece.page);
        const char *bytes = find_bytes(disk, piece, frame);
        if (!bytes || (frame != NO_FRAME && cache_tag(cache, frame).flags & TAG_AHEAD))
            break;
        if (frame != NO_FRAME) {
            cache_pin(cache, frame);
            cache_touch(cache, frame, piece.page);
            pins->frames[pins->frame_count++] = frame;
        }
        append(pins, bytes, piece.length, done);
        done += piece.length;
    }
    hits_add_from_ram(&disk->hits, done);
    disk_unlock(disk);
    if (sample.weight && done == length)
        latency_record_sample(&disk->latency, sample, began_ns, disk_now_ns(disk));
    return done;
}

void disk_unpin(struct disk *disk, struct disk_pins *pins)
{
    if (pins->frame_count) {
        disk_lock(disk);
        uint32_t used = disk->cache.pool.used;
        for (uint32_t at = 0; at < pins->frame_count; at++)
            cache_unpin(&disk->cache, pins->frames[at]);
        disk->wants_poll |= !TAILQ_EMPTY(&disk->waiting[WAIT_ROOM]) || !TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]);
        /* Frames that were trimmed while pinned have only now become free. */
        if (used - disk->cache.pool.used > ARENA_RESERVE_FRAMES)
            disk_release_soon(disk, disk_now_ns(disk));
        disk_unlock(disk);
    }
    pins->segment_count = pins->frame_count = 0;
}
