/* The steps of a client's write to a frame. Rule 3 of "Changing the arena" in README.md gives their order. */
#include "core/cache/state.h"

#include <string.h>

enum {
    LINE_BYTES = 64,
    /* What a lookup fetches of the frame. More would only queue in front of the descriptor. */
    FETCH_AHEAD_BYTES = 4 * LINE_BYTES,
    COPY_AHEAD_BYTES = 12 * LINE_BYTES,
    /* From here on memcpy is as quick as a copy that fetches ahead of itself. */
    LONG_COPY_BYTES = 16384,
};

/* The first frame of a chain is nearly always the one, so its lines can be on their way while its descriptor is. */
uint32_t cache_find_to_write(const struct cache *cache, uint64_t page, uint32_t within)
{
    const struct arena *arena = &cache->head.arena;
    uint32_t frame = index_first(arena, page);
    if (frame == NO_FRAME)
        return NO_FRAME;
    __builtin_prefetch(&arena->descriptors[frame], 1);
    __builtin_prefetch(cache_use(cache, frame));
    for (uint32_t at = 0; at < FETCH_AHEAD_BYTES; at += LINE_BYTES)
        __builtin_prefetch(arena_frame(arena, frame) + within + at, 1);
    return cache_find(cache, page);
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

/* The frame is seldom in a processor cache. No line past the end is asked for, as another writer may be using it. */
static void copy_lines(char *to, const char *from, size_t length)
{
    for (size_t at = 0; at < MIN(length, COPY_AHEAD_BYTES); at += LINE_BYTES)
        __builtin_prefetch(to + at, 1);
    for (size_t at = 0; at < length; at += LINE_BYTES) {
        if (at + COPY_AHEAD_BYTES < length)
            __builtin_prefetch(to + at + COPY_AHEAD_BYTES, 1);
        memcpy(to + at, from + at, LINE_BYTES);
    }
}

void cache_copy_run(struct cache *cache, struct cache_run run)
{
    char *to = cache->head.arena.frames + run.at;
    if (run.length < LONG_COPY_BYTES && run.length % LINE_BYTES == 0)
        copy_lines(to, run.bytes, run.length);
    else
        memcpy(to, run.bytes, run.length);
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
