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

enum {
    FIRST_WINDOW_PAGES = 16,
    /* Enough for a gigabyte a second at two milliseconds. More would delay other reads, and waste more at the end. */
    MAX_WINDOW_PAGES = 512,
    /* All windows together are at most this fraction of the memory, so that they fit in the inactive queue. */
    MEMORY_DIVISOR = 16,
    /* A stream counts as running if it was heard of within this many reads. */
    RUNNING_EVENTS = 4 * READAHEAD_STREAMS,
    /* A stream keeps its place against random reads for this many of them. */
    STREAM_LIFE_EVENTS = 1024,
};

static uint64_t worth_keeping(const struct stream *stream)
{
    return stream->heard_at + (stream->window_pages ? STREAM_LIFE_EVENTS : 0);
}

static uint32_t largest_window_pages(const struct readahead *readahead, uint32_t memory_frames)
{
    uint32_t running = 0;
    for (const struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++)
        running += stream->window_pages && stream->heard_at + RUNNING_EVENTS > readahead->events;
    return MIN(MAX_WINDOW_PAGES, memory_frames / MEMORY_DIVISOR / MAX(2, running));
}

struct stream *readahead_observe(struct readahead *readahead, struct span pages, uint32_t memory_frames)
{
    struct stream *spare = readahead->streams;
    readahead->events++;
    for (struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++) {
        if (stream->heard_at && pages.start >= stream->last.start && pages.start <= stream->ahead_end) {
            stream->heard_at = readahead->events;
            if (pages.end <= stream->last.end)
                return NULL;
            uint64_t wanted = MAX(FIRST_WINDOW_PAGES, 2 * MAX(stream->window_pages, pages.end - pages.start));
            stream->window_pages = (uint32_t)MIN(wanted, largest_window_pages(readahead, memory_frames));
            stream->last = pages;
            stream->ahead_end = MAX(stream->ahead_end, pages.end);
            return stream;
        }
        if (worth_keeping(stream) < worth_keeping(spare))
            spare = stream;
    }
    *spare = (struct stream){.last = pages, .ahead_end = pages.end, .heard_at = readahead->events};
    return NULL;
}

struct span readahead_wanted(const struct stream *stream, uint64_t disk_pages)
{
    return (struct span){stream->ahead_end, MIN(stream->last.end + stream->window_pages, disk_pages)};
}

/* What the disk does for readers in other processes. Nothing that they write is trusted. */

/* The lock is held for this many words of a map at a time. */
enum { FOLD_SLICE_WORDS = 64 };

static void fold_word(struct cache *cache, uint64_t word)
{
    for (uint32_t bits = (uint32_t)word; bits; bits &= bits - 1) {
        uint64_t frame = (word >> 32) * REFERENCE_GROUP_FRAMES + (unsigned)__builtin_ctz(bits);
        if (frame < cache->pool.touched && !bitset_has(&cache->pool.holes, (uint32_t)frame) &&
            !bitset_has(&cache->pool.spare, (uint32_t)frame))
            pageout_touch(cache_use(cache, (uint32_t)frame));
    }
}

static void fold_slice(struct disk *disk, _Atomic uint64_t *words)
{
    /* The client's memory may have to be paged in, so it is never touched under the lock. */
    uint64_t taken[FOLD_SLICE_WORDS];
    unsigned count = 0;
    for (unsigned at = 0; at < FOLD_SLICE_WORDS; at++) {
        taken[count] = atomic_load_explicit(&words[at], memory_order_relaxed);
        if (taken[count]) {
            atomic_store_explicit(&words[at], 0, memory_order_relaxed);
            count++;
        }
    }
    if (!count)
        return;
    disk_lock(disk);
    for (unsigned at = 0; at < count; at++)
        fold_word(&disk->cache, taken[at]);
    disk_unlock(disk);
}

void disk_fold_references(struct disk *disk, struct reference_map *map)
{
    uint64_t hit_bytes = atomic_exchange_explicit(&map->hit_bytes, 0, memory_order_relaxed);
    disk_age_hits(disk, disk_now_ns(disk));
    hits_add_from_ram(&disk->hits, hit_bytes);
    if (atomic_exchange_explicit(&map->has_bits, 0, memory_order_relaxed) && disk_has_store(disk))
        for (unsigned at = 0; at < REFERENCE_WORDS; at += FOLD_SLICE_WORDS)
            fold_slice(disk, &map->words[at]);
    atomic_fetch_add_explicit(&map->round, 1, memory_order_relaxed);
}

void disk_sweep_holes(struct disk *disk)
{
    disk_lock(disk);
    /* A retired disk's descriptor has been closed, and its number may be another file's. */
    if (!disk->is_retired && pool_suspect_strays(&disk->cache.pool)) {
        disk->cache.index.buckets_touched = disk->cache.arena.max_buckets;
        disk_release_soon(disk, disk_now_ns(disk));
    }
    disk_unlock(disk);
}
