/* The steps of a client's write to a frame. Rule 3 of "Changing the arena" in README.md gives their order. */
#include "core/cache/state.h"

#include <string.h>

enum {
    LINE_BYTES = 64,
    DESCRIPTORS_PER_LINE = LINE_BYTES / sizeof(struct descriptor),
    /* A longer write's other descriptors are found by the processor's own prefetcher. */
    EXPECTED_FRAMES = 16,
};

/*
 * The first line of the bytes is enough to have their address translated. memcpy does not read the lines it replaces.
 */
static void expect_frames(const struct cache *cache, uint32_t first, uint32_t count, uint32_t within)
{
    const struct arena *arena = &cache->head.arena;
    for (uint32_t frame = first; frame < first + count; frame += DESCRIPTORS_PER_LINE) {
        __builtin_prefetch(&arena->descriptors[frame], 1);
        if (cache->head.has_store)
            __builtin_prefetch(cache_use(cache, frame));
    }
    __builtin_prefetch(arena_frame(arena, first) + within, 1);
}

void cache_expect_write(const struct cache *cache, struct reader_guesses *guesses, uint64_t offset, uint64_t length)
{
    const struct arena *arena = &cache->head.arena;
    uint32_t frame = reader_guess(arena, guesses, offset / FRAME_BYTES);
    if (frame == NO_FRAME) {
        __builtin_prefetch((const void *)index_head(arena, offset / FRAME_BYTES));
        return;
    }
    uint64_t count = MIN(MIN(divide_up(length, FRAME_BYTES), EXPECTED_FRAMES), arena->capacity_frames - frame);
    expect_frames(cache, frame, (uint32_t)count, offset % FRAME_BYTES);
}

uint32_t cache_find_to_write(const struct cache *cache, struct reader_guesses *guesses, uint64_t page, uint32_t within)
{
    const struct arena *arena = &cache->head.arena;
    uint32_t frame = guesses ? reader_guess(arena, guesses, page) : NO_FRAME;
    if (frame != NO_FRAME) {
        struct tag tag = cache_tag(cache, frame);
        if (tag.page == page && tag.flags & TAG_LIVE)
            return frame;
    }
    /* The first frame of a chain is nearly always the one, so its lines can be on their way while its descriptor is. */
    frame = index_first(arena, page);
    if (frame != NO_FRAME)
        expect_frames(cache, frame, 1, within);
    frame = cache_find(cache, page);
    if (guesses)
        reader_learn(guesses, page, frame);
    return frame;
}

void cache_claim(struct cache *cache, uint32_t frame, uint8_t sectors)
{
    struct descriptor *descriptor = &cache->head.arena.descriptors[frame];
    struct tag tag = cache_tag(cache, frame);
    ASSERT_SLOW(sectors && tag.flags & TAG_LIVE && !cache_is_claimed(cache, frame));
    /* Invariant 4: a frame in flight does not change. Nor does one that a reader has pinned, or a closed epoch's. */
    ASSERT_SLOW(!cache_is_pinned(cache, frame) && !(tag.flags & TAG_IN_IO) && !cache_must_retain(cache, frame));
    uint64_t version = atomic_load_explicit(&descriptor->version, memory_order_relaxed);
    arena_store(&cache->head.arena, &descriptor->version, version | 1);
    if (cache->head.has_store && sectors & ~tag.dirty) {
        descriptor->epoch = cache_open_epoch(cache);
        tag.dirty |= sectors;
        arena_set_tag(&cache->head.arena, frame, tag);
    }
}

bool cache_claim_to_overwrite(struct cache *cache, uint32_t frame, uint8_t sectors)
{
    /* The count spares a wait for the frame's own entry to come from memory. */
    if (cache->pinned_frames && cache_is_pinned(cache, frame))
        return false;
    struct descriptor *descriptor = &cache->head.arena.descriptors[frame];
    /* Acquire: the version vouches for the tag, as long as the exchange below finds it unchanged. */
    uint64_t version = atomic_load_explicit(&descriptor->version, memory_order_acquire);
    struct tag tag = descriptor_tag(descriptor);
    if (version & 1 || sectors & ~(cache->head.has_store ? tag.dirty : tag.valid))
        return false;
    if (cache->head.has_store && cache_must_retain(cache, frame))
        return false;
    if (!atomic_compare_exchange_strong(&descriptor->version, &version, version | 1))
        return false;
    /* The fence keeps the odd version before the writes to the frame. */
    atomic_thread_fence(memory_order_release);
    return true;
}

uint64_t cache_take_versions(struct cache *cache, uint32_t count)
{
    return arena_ticks(&cache->head.arena, count);
}

void cache_copy_run(struct cache *cache, struct cache_run run)
{
    memcpy(cache->head.arena.frames + run.at, run.bytes, run.length);
}

void cache_commit_run(struct cache *cache, struct cache_run run, uint64_t version)
{
    const struct arena *arena = &cache->head.arena;
    for (uint64_t at = run.at, end = run.at + run.length; at < end; at = round_down(at, FRAME_BYTES) + FRAME_BYTES) {
        uint32_t frame = (uint32_t)(at / FRAME_BYTES), within = at % FRAME_BYTES;
        uint8_t sectors = sectors_touched(within, (uint32_t)MIN(end - at, FRAME_BYTES - within));
        struct tag tag = cache_tag(cache, frame);
        /* A reader without the lock relies on never seeing a version twice. */
        ASSERT_SLOW(cache_is_claimed(cache, frame) && atomic_load(&arena->descriptors[frame].version) != version + 1);
        if (sectors & ~tag.valid) {
            tag.valid |= sectors;
            arena_set_tag(arena, frame, tag);
        }
        arena_store(arena, &arena->descriptors[frame].version, version);
    }
}

void cache_write(struct cache *cache, uint32_t frame, uint32_t within, uint32_t length, const void *bytes)
{
    ASSERT_SLOW(within + length <= FRAME_BYTES);
    struct cache_run run = cache_run_of(frame, within, length, bytes);
    cache_claim(cache, frame, sectors_touched(within, length));
    cache_copy_run(cache, run);
    cache_commit_run(cache, run, arena_tick(&cache->head.arena));
}
