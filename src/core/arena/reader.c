/*
 * Copying from an arena with no lock and no write to it. core/cache/README.md has the rules that this follows.
 * Whatever it loads may be changing, so it checks every frame number and bounds every chain.
 */
#include "core/arena/arena.h"
#include "core/arena/cold_copy.h"

#include <string.h>

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define UNDER_THREAD_SANITIZER
#endif
#elif defined(__SANITIZE_THREAD__)
#define UNDER_THREAD_SANITIZER
#endif

#ifdef UNDER_THREAD_SANITIZER
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#else
#define AnnotateIgnoreReadsBegin(file, line)
#define AnnotateIgnoreReadsEnd(file, line)
#endif

enum {
    /* A longer run spreads the cost of a lookup further, and loses more work to a writer that disturbs it. */
    READER_RUN_FRAMES = 32,
    /* How far a search follows a chain of the index before it gives up. */
    INDEX_MAX_PROBES = 32,
};

/* This copy races with writers on purpose: the version check throws away whatever one of them disturbed. */
static void versioned_copy(void *to, const void *from, size_t length, bool is_cold)
{
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    if (is_cold)
        cold_copy(to, from, length);
    else
        memcpy(to, from, length);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
}

/* The fence keeps the loads that the version guards before this second load of the version. */
static bool is_unchanged(const _Atomic uint64_t *version, uint64_t seen)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(version, memory_order_relaxed) == seen;
}

/* Inlined into each entry point, so that the compiler removes the tests for the other kinds of mapping. */
#define FOR_EACH_MAPPING static inline __attribute__((always_inline))

enum { DESCRIPTORS_PER_PAGE = FRAME_BYTES / sizeof(struct descriptor) };

struct source {
    const struct arena *arena;
    struct reader_windows *windows; /* NULL where the whole arena is mapped */
    struct reader_guesses *guesses; /* optional */
};

/* What a descriptor said. The version is loaded first, so it vouches for the rest. */
struct sighting {
    uint64_t version;
    struct tag tag;
    uint32_t next;
};

/* No frame has this number, and it is not the end of a chain either. */
#define UNREACHABLE_FRAME (NO_FRAME - 1)

FOR_EACH_MAPPING const struct descriptor *descriptor_of(struct source source, uint32_t frame)
{
    if (!source.windows)
        return &source.arena->descriptors[frame];
    return source.windows->reach_table(source.windows,
                                       source.arena->descriptors_at + frame * sizeof(struct descriptor));
}

FOR_EACH_MAPPING struct sighting look_at(struct source source, uint32_t frame)
{
    const struct descriptor *descriptor = descriptor_of(source, frame);
    if (source.windows && !descriptor)
        return (struct sighting){.next = UNREACHABLE_FRAME};
    struct sighting seen = {.version = atomic_load_explicit(&descriptor->version, memory_order_acquire)};
    seen.tag = descriptor_tag(descriptor);
    seen.next = atomic_load_explicit(&descriptor->next, memory_order_relaxed) - 1;
    return seen;
}

FOR_EACH_MAPPING uint32_t chain_of(struct source source, uint64_t page)
{
    if (!source.windows)
        return index_first(source.arena, page);
    const _Atomic uint32_t *head = source.windows->reach_table(
        source.windows, source.arena->buckets_at + index_bucket_now(source.arena, page) * sizeof(uint32_t));
    return head ? atomic_load_explicit(head, memory_order_relaxed) - 1 : UNREACHABLE_FRAME;
}

/* Whether the page has no frame, and cannot be in a store either. */
FOR_EACH_MAPPING bool is_surely_zero(struct source source, uint64_t page)
{
    const struct arena_header *header = source.arena->header;
    uint64_t version = atomic_load_explicit(&header->index_version, memory_order_acquire);
    uint32_t frame = chain_of(source, page);
    for (int probes = 0; frame != NO_FRAME; probes++) {
        if (frame >= source.arena->capacity_frames || probes == INDEX_MAX_PROBES)
            return false;
        struct sighting seen = look_at(source, frame);
        if (seen.tag.page == page)
            return false;
        frame = seen.next;
    }
    return !(version & 1) && is_unchanged(&header->index_version, version) &&
           !atomic_load_explicit(&header->store_used, memory_order_relaxed);
}

static bool holds(struct sighting seen, uint64_t page)
{
    return seen.tag.page == page && seen.tag.flags & TAG_LIVE;
}

static bool is_readable(struct sighting seen, uint8_t sectors)
{
    return seen.version && !(seen.version & 1) && !(seen.tag.flags & TAG_AHEAD) && !(sectors & ~seen.tag.valid);
}

FOR_EACH_MAPPING uint32_t find_frame(struct source source, uint64_t offset, size_t length, struct sighting *seen)
{
    uint64_t page = offset / FRAME_BYTES;
    uint32_t frame = chain_of(source, page);
    for (int probes = 0; frame < source.arena->capacity_frames && probes < INDEX_MAX_PROBES; probes++) {
        /* The first frame is nearly always the one, so its bytes can be on their way while the descriptor is. */
        if (!source.windows)
            cold_copy_expect(arena_frame(source.arena, frame) + offset % FRAME_BYTES, source.guesses ? length : 1);
        *seen = look_at(source, frame);
        if (holds(*seen, page))
            return frame;
        frame = seen->next;
    }
    return NO_FRAME;
}

/*
 * A guess is one word. From the top, it holds the number of a stretch of the disk, the bit GUESS_IS_TRUSTED, and the
 * difference between a frame's number and its page's in that stretch. A wrong guess costs a wait for memory, so a guess
 * is trusted only once two lookups in a row have found the same difference.
 */
enum { STRETCH_PAGES = 4096 };
#define GUESS_IS_TRUSTED (UINT64_C(1) << 32)

static _Atomic uint64_t *guess_for(struct reader_guesses *guesses, uint64_t page)
{
    return &guesses->stretches[page / STRETCH_PAGES % COUNT_OF(guesses->stretches)];
}

static uint64_t stretch_name(uint64_t page)
{
    return (page / STRETCH_PAGES + 1) << 33;
}

uint32_t reader_guess(const struct arena *arena, struct reader_guesses *guesses, uint64_t page)
{
    uint64_t guess = atomic_load_explicit(guess_for(guesses, page), memory_order_relaxed);
    uint32_t frame = (uint32_t)(page + guess);
    bool is_trusted = guess >> 32 == (stretch_name(page) | GUESS_IS_TRUSTED) >> 32;
    return is_trusted && frame < arena->capacity_frames ? frame : NO_FRAME;
}

/* Returns NO_FRAME unless the guess was right. */
FOR_EACH_MAPPING uint32_t guess_frame(struct source source, uint64_t offset, size_t length, struct sighting *seen)
{
    uint64_t page = offset / FRAME_BYTES;
    uint32_t frame = reader_guess(source.arena, source.guesses, page);
    if (frame == NO_FRAME)
        return NO_FRAME;
    __builtin_prefetch(&source.arena->descriptors[frame]);
    cold_copy_expect(arena_frame(source.arena, frame) + offset % FRAME_BYTES, length);
    *seen = look_at(source, frame);
    return holds(*seen, page) ? frame : NO_FRAME;
}

void reader_learn(struct reader_guesses *guesses, uint64_t page, uint32_t frame)
{
    _Atomic uint64_t *entry = guess_for(guesses, page);
    uint64_t guess = frame == NO_FRAME ? 0 : stretch_name(page) | (uint32_t)(frame - page);
    bool agrees = guess && guess == (atomic_load_explicit(entry, memory_order_relaxed) & ~GUESS_IS_TRUSTED);
    atomic_store_explicit(entry, agrees ? guess | GUESS_IS_TRUSTED : guess, memory_order_relaxed);
}

FOR_EACH_MAPPING uint32_t locate(struct source source, uint64_t offset, size_t length, struct sighting *seen)
{
    uint32_t frame = source.guesses ? guess_frame(source, offset, length, seen) : NO_FRAME;
    if (frame != NO_FRAME)
        return frame;
    frame = find_frame(source, offset, length, seen);
    if (source.guesses)
        reader_learn(source.guesses, offset / FRAME_BYTES, frame);
    return frame;
}

/*
 * Pages that came in together lie in adjacent frames, and a live descriptor is as true as the index, so the next frame
 * is tried without a lookup. A run stops at the end of a page of descriptors, because the next page may be a hole, and
 * a look would allocate it. Returns the run's length in frames.
 */
FOR_EACH_MAPPING uint32_t extend_run(struct source source, uint32_t first, uint64_t page, uint64_t bytes,
                                     uint64_t *versions)
{
    uint32_t span = source.windows ? MIN(source.windows->span_frames, DESCRIPTORS_PER_PAGE) : DESCRIPTORS_PER_PAGE;
    uint32_t most = MIN(MIN(READER_RUN_FRAMES, span - (first & (span - 1))), source.arena->capacity_frames - first);
    uint32_t count = 1;
    for (; count < most && count * FRAME_BYTES < bytes; count++) {
        struct sighting seen = look_at(source, first + count);
        uint32_t wanted_bytes = (uint32_t)MIN(bytes - count * FRAME_BYTES, FRAME_BYTES);
        if (!holds(seen, page + count) || !is_readable(seen, sectors_touched(0, wanted_bytes)))
            break;
        versions[count] = seen.version;
    }
    return count;
}

/* Starts to fetch what the page's lookup will need, to arrive during the copy before it. */
static void expect_page(const struct arena *arena, uint64_t page)
{
    uint32_t frame = index_first(arena, page);
    if (frame >= arena->capacity_frames)
        return;
    __builtin_prefetch(&arena->descriptors[frame]);
    __builtin_prefetch(arena_frame(arena, frame));
}

/* The same for the run that a reader going in order will want next. */
static void expect_run(const struct arena *arena, struct frame_run run)
{
    for (uint32_t frame = run.first; frame < MIN(run.first + run.count, arena->capacity_frames); frame += 2)
        __builtin_prefetch(&arena->descriptors[frame]);
}

FOR_EACH_MAPPING uint32_t count_unchanged(struct source source, struct frame_run run, const uint64_t *versions)
{
    for (uint32_t at = 0; at < run.count; at++) {
        const struct descriptor *descriptor = descriptor_of(source, run.first + at);
        if ((source.windows && !descriptor) || !is_unchanged(&descriptor->version, versions[at]))
            return at;
    }
    return run.count;
}

FOR_EACH_MAPPING size_t copy_run(struct source source, uint64_t offset, size_t length, void *buffer,
                                 struct frame_run *run)
{
    const struct arena *arena = source.arena;
    uint64_t page = offset / FRAME_BYTES, versions[READER_RUN_FRAMES];
    uint32_t within = offset % FRAME_BYTES, first_bytes = (uint32_t)MIN(length, FRAME_BYTES - within);
    struct sighting seen;
    struct frame_run found = {locate(source, offset, length, &seen), 1};
    *run = (struct frame_run){0};
    if (found.first == NO_FRAME) {
        if (!is_surely_zero(source, page))
            return 0;
        memset(buffer, 0, first_bytes);
        return first_bytes;
    }
    if (!is_readable(seen, sectors_touched(within, first_bytes)))
        return 0;
    versions[0] = seen.version;
    if (length > first_bytes)
        found.count = extend_run(source, found.first, page, (uint64_t)within + length, versions);

    size_t bytes = MIN(length, found.count * FRAME_BYTES - within);
    uint64_t at = (uint64_t)found.first * FRAME_BYTES + within;
    const void *from = source.windows ? source.windows->reach_frames(source.windows, arena->frames_at + at, bytes)
                                      : arena->frames + at;
    if (source.windows && !from)
        return 0;
    if (!source.windows && bytes < length)
        expect_page(arena, page + found.count);
    if (source.guesses && found.count > 1)
        expect_run(arena, (struct frame_run){found.first + found.count, found.count});
    versioned_copy(buffer, from, bytes, source.windows || source.guesses);

    *run = (struct frame_run){found.first, count_unchanged(source, found, versions)};
    return run->count ? MIN(bytes, run->count * FRAME_BYTES - within) : 0;
}

size_t reader_copy(const struct arena *arena, uint64_t offset, size_t length, void *buffer, struct frame_run *run)
{
    return copy_run((struct source){arena, NULL, NULL}, offset, length, buffer, run);
}

__attribute__((nonnull)) size_t reader_copy_guessing(const struct arena *arena, struct reader_guesses *guesses,
                                                     uint64_t offset, size_t length, void *buffer,
                                                     struct frame_run *run)
{
    const struct source source = {arena, NULL, guesses};
    /*
     * A read of one whole page gets its own copy of the code. That has so few instructions that the processor can
     * overlap its wait for memory with that of the read before.
     */
    if (length == FRAME_BYTES && offset % FRAME_BYTES == 0)
        return copy_run(source, round_down(offset, FRAME_BYTES), FRAME_BYTES, buffer, run);
    return copy_run(source, offset, length, buffer, run);
}

size_t reader_copy_through(const struct arena *arena, struct reader_windows *windows, uint64_t offset, size_t length,
                           void *buffer, struct frame_run *run)
{
    return copy_run((struct source){arena, windows, NULL}, offset, length, buffer, run);
}
