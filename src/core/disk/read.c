/* Reading: by copying without the lock or with it, by pinning frames, and through a mapped arena; and reading ahead. */
#include "core/disk/state.h"

enum {
    /* A miss starts fills for the rest of its request, but no further than this. */
    DEMAND_PAGES = 512,
    /* This much of a stream's window does not yield to other readers, so that the stream is never starved. */
    NEAR_AHEAD_PAGES = FILL_PAGES,
    /* disk_list_cached lets go of the lock after looking up this many pages. */
    LIST_LOOKUPS = 4096,
};

/* ---- Reading by copying ---- */

/* Where the read's next bytes go, as far as one segment takes whole fragments. A page is read in one piece. */
static struct iovec next_target(struct disk_request *request)
{
    struct iovec rest = request_rest_of_segment(request);
    uint64_t position = request_position(request), left = request->length - request->progress.done_bytes;
    uint64_t end = round_down(position + rest.iov_len, FRAME_BYTES);
    return (struct iovec){rest.iov_base, rest.iov_len >= left ? left : end - MIN(end, position)};
}

void read_unlocked(struct disk *disk, struct disk_request *request)
{
    const struct arena *arena = cache_arena(disk->cache);
    while (!request_is_through(request)) {
        struct iovec to = next_target(request);
        if (!to.iov_len)
            break;
        uint64_t position = request_position(request);
        struct frame_run run;
        size_t bytes = request->guesses
                           ? reader_copy_guessing(arena, request->guesses, position, to.iov_len, to.iov_base, &run)
                           : reader_copy(arena, position, to.iov_len, to.iov_base, &run);
        if (!bytes)
            break;
        for (uint32_t at = 0; at < run.count; at++)
            cache_touch(disk->cache, run.first + at, position / FRAME_BYTES + at);
        request->progress.done_bytes += bytes;
    }
    if (request->progress.done_bytes)
        hits_add_from_ram(&disk->hits, request->progress.done_bytes);
}

/* Where the fragment's bytes are, or NULL if they must come from the store. */
static const char *find_bytes(const struct disk *disk, struct fragment fragment, uint32_t frame)
{
    if (frame == NO_FRAME)
        return cache_absent_is_zero(disk->cache, fragment.page) ? cache_zero_frame : NULL;
    if (sectors_touched(fragment.within, fragment.length) & ~cache_tag(disk->cache, frame).valid)
        return NULL;
    return cache_bytes(disk->cache, frame) + fragment.within;
}

static uint64_t enough_ahead_pages(const struct disk *disk)
{
    uint64_t bytes = 0;
    for (unsigned member = 0; member < disk->config.store_count; member++)
        bytes += read_pacer_stream_bytes(&disk->fills.members[member].pacer);
    /* A stream keeps all members of a stripe busy only if its window reaches a piece of each. */
    if (disk->config.store_count > 1)
        bytes += disk->config.store_count * disk->config.stripe_bytes;
    return bytes / FRAME_BYTES;
}

/*
 * A stream's reader takes each mark as it passes. So a read beyond a mark that is still there has only happened to fall
 * in the stream's window. If it counted as progress, random reads would keep a stream going that nobody reads.
 */
static bool skips_a_mark(const struct disk *disk, struct span pages)
{
    for (struct span gap = readahead_gap_before(&disk->readahead, pages); gap.start < gap.end; gap.start++) {
        uint32_t frame = cache_find(disk->cache, gap.start);
        if (frame != NO_FRAME && cache_tag(disk->cache, frame).flags & TAG_AHEAD)
            return true;
    }
    return false;
}

/* Tells read-ahead, once for each request, that it has missed or has reached a marked page. */
static void read_ahead(struct disk *disk, struct disk_request *request, bool is_absent, uint64_t now_ns)
{
    if (request->op != DISK_READ || request->progress.advised || disk->config.never_reads_ahead)
        return;
    request->progress.advised = true;
    struct span pages = request_pages(request);
    struct stream *stream = skips_a_mark(disk, pages) ? NULL : readahead_observe(&disk->readahead, pages, is_absent);
    if (!stream) {
        if (is_absent)
            fill_saw_lone_miss(disk, request_fragment(request).page, now_ns);
        return;
    }
    struct span wanted = readahead_wanted(&disk->readahead, stream, disk->available_frames, enough_ahead_pages(disk));
    wanted.end = MIN(wanted.end, divide_up(cache_disk_bytes(disk->cache), FRAME_BYTES));
    struct span near = wanted;
    if (readahead_has_rivals(&disk->readahead, stream))
        near.end = MIN(near.end, round_up(stream->last.end + NEAR_AHEAD_PAGES, FILL_PAGES));
    wanted.start = fill_pages(disk, near, FILL_AHEAD, now_ns);
    stream->ahead_end = fill_pages(disk, wanted, FILL_FAR_AHEAD, now_ns);
}

static enum step miss(struct disk *disk, struct disk_request *request, uint64_t page, uint64_t end_page,
                      uint64_t now_ns)
{
    request->progress.missed = true;
    /* What the request has had from RAM is set against read-ahead now, before its misses use that up. */
    hits_settle(&disk->hits, now_ns);
    /* After a failure the request asks for this page alone, in case a neighbour is the one that cannot be read. */
    bool is_retry = request->progress.failing_since_ns;
    struct span pages = {page, is_retry ? page + 1 : MIN(end_page, page + DEMAND_PAGES)};
    if (request->op == DISK_PREFETCH && request->flags & DISK_BACKGROUND)
        return fill_await_in_background(disk, request, pages, now_ns);
    if (!is_retry && TAILQ_EMPTY(&disk->waiting[WAIT_FILLER])) {
        bool is_absent = cache_find(disk->cache, page) == NO_FRAME;
        fill_pages(disk, pages, FILL_DEMAND, now_ns);
        read_ahead(disk, request, is_absent, now_ns);
    }
    return fill_await(disk, request, page, now_ns);
}

/* Gives a read its next fragment, whose bytes are in `frame`, or are zeroes if that is NO_FRAME. */
static void deliver(struct disk *disk, struct disk_request *request, const char *bytes, uint32_t frame, uint64_t now_ns)
{
    struct cache *cache = disk->cache;
    struct fragment fragment = request_fragment(request);
    request_scatter(request, bytes, fragment.length);
    if (frame != NO_FRAME)
        cache_touch(cache, frame, fragment.page);
    if (frame != NO_FRAME && cache_tag(cache, frame).flags & TAG_AHEAD) {
        hits_reach_read_ahead(&disk->hits, (uint64_t)cache_take_ahead_mark(cache, frame) * FRAME_BYTES, now_ns);
        read_ahead(disk, request, false, now_ns);
    }
    if (request->progress.missed)
        hits_add_miss(&disk->hits, fragment.length, now_ns);
    else
        hits_add_from_ram(&disk->hits, fragment.length);
}

/* Gives a read its next fragment, whose page has no frame, if the store has it in RAM. It is then not cached again. */
static bool deliver_by_peeking(struct disk *disk, struct disk_request *request)
{
    struct fragment fragment = request_fragment(request);
    struct place place = layout_locate(&disk->layout, request_position(request));
    char scattered[FRAME_BYTES];
    void *to = request_bytes(request, fragment.length);
    if (!store_peek(disk->config.stores[place.member], place.offset, fragment.length, to ? to : scattered))
        return false;
    if (!to)
        request_scatter(request, scattered, fragment.length);
    hits_add_from_ram(&disk->hits, fragment.length);
    return true;
}

enum step read_step(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    struct cache *cache = disk->cache;
    struct disk_progress *progress = &request->progress;
    uint64_t length = request->length;
    if (request->op == DISK_PREFETCH) {
        /* A prefetch of more than fits would only evict its own beginning. */
        uint64_t room_bytes = (uint64_t)disk->available_frames * FRAME_BYTES - request->offset % FRAME_BYTES;
        length = cache_is_whole_disk(cache) ? 0 : MIN(length, room_bytes);
    }

    for (int pages = 0; progress->done_bytes < length; pages++) {
        if (pages == SLICE_PAGES)
            return STEP_AGAIN;
        struct fragment fragment = request_fragment(request);
        uint32_t frame = cache_find(cache, fragment.page);
        const char *bytes = find_bytes(disk, fragment, frame);
        bool has_peeked = !bytes && frame == NO_FRAME && request->op == DISK_READ && deliver_by_peeking(disk, request);
        if (!bytes && !has_peeked)
            return miss(disk, request, fragment.page, divide_up(request->offset + length, FRAME_BYTES), now_ns);
        progress->failing_since_ns = 0;
        if (request->op == DISK_READ && !has_peeked)
            deliver(disk, request, bytes, frame, now_ns);
        else if (request->flags & DISK_HOT && frame != NO_FRAME)
            cache_promote(cache, frame);
        progress->done_bytes += fragment.length;
    }
    return STEP_ENDED;
}

void disk_expect_reads(struct disk *disk, const uint64_t *offsets, size_t count)
{
    cache_expect_reads(disk->cache, offsets, count);
}

size_t disk_list_cached(struct disk *disk, uint64_t *page, struct cached_run *runs, size_t room)
{
    struct cache *cache = disk->cache;
    struct span rest = {*page, divide_up(cache_disk_bytes(cache), FRAME_BYTES)};
    size_t count = 0;
    disk_lock(disk);
    rest.end = cache_bound_search(cache, rest, LIST_LOOKUPS);
    for (; (rest.start = cache_next_page(cache, rest)) < rest.end; rest.start++) {
        enum heat heat = cache_heat(cache, cache_find(cache, rest.start));
        if (count && runs[count - 1].pages.end == rest.start && runs[count - 1].heat == heat)
            runs[count - 1].pages.end++;
        else if (count < room)
            runs[count++] = (struct cached_run){{rest.start, rest.start + 1}, heat};
        else
            break;
    }
    disk_unlock(disk);
    *page = rest.start;
    return count;
}

/* ---- Reading by pinning ---- */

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
    struct cache *cache = disk->cache;
    ASSERT_SLOW(offset <= cache_disk_bytes(cache) && length <= cache_disk_bytes(cache) - offset);
    size_t done = 0;
    struct latency_sample sample = latency_draw(&disk->latency, LATENCY_READ);
    uint64_t began_ns = sample.weight ? disk_now_ns(disk) : 0;
    if (sample.weight)
        disk_age_hits(disk, began_ns);
    disk_lock(disk);
    while (done < length && !disk->is_retired && !disk_is_resetting(disk) && pins->segment_count < pins->room &&
           pins->frame_count < pins->room) {
        struct fragment fragment = fragment_at(offset + done, length - done);
        uint32_t frame = cache_find(cache, fragment.page);
        const char *bytes = find_bytes(disk, fragment, frame);
        if (!bytes || (frame != NO_FRAME && cache_tag(cache, frame).flags & TAG_AHEAD))
            break;
        if (frame != NO_FRAME) {
            cache_pin(cache, frame);
            cache_touch(cache, frame, fragment.page);
            pins->frames[pins->frame_count++] = frame;
        }
        append(pins, bytes, fragment.length, done);
        done += fragment.length;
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
        uint32_t used = cache_used_frames(disk->cache);
        for (uint32_t at = 0; at < pins->frame_count; at++)
            cache_unpin(disk->cache, pins->frames[at]);
        disk->wants_poll |= !TAILQ_EMPTY(&disk->waiting[WAIT_ROOM]) || !TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]);
        /* Frames that were trimmed while pinned have only now become free. */
        if (used - cache_used_frames(disk->cache) > ARENA_RESERVE_FRAMES)
            disk_release_soon(disk, disk_now_ns(disk));
        disk_unlock(disk);
    }
    pins->segment_count = pins->frame_count = 0;
}

/* ---- Mapped clients, which read in other processes. Nothing that they write is trusted. ---- */

/* The lock is held for this many words of a map at a time. */
enum { FOLD_SLICE_WORDS = 64 };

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
        cache_touch_referenced(disk->cache, taken[at]);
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
    if (!disk->is_retired && cache_suspect_strays(disk->cache))
        disk_release_soon(disk, disk_now_ns(disk));
    disk_unlock(disk);
}
