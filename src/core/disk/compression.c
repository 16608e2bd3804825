/*
 * A disk over a compressed store: dividing one amount of memory between the two, and sending idle frames there.
 *
 *   |<------------------------------ memory ------------------------------>|
 *   | held by the store | frames that may be dirty -->|<----- reserve ---->|
 *   |                   | all frames -------------------------->|
 *
 * Compressing a frame adds at most its own size and some bookkeeping to the store, and lowers the cache's limit by as
 * much. Writers may dirty only what will fit even then. Half of the reserve is clean frames, so that reads always find
 * one. The other half is for frames that have been compressed and not yet evicted.
 */
#include "core/disk/state.h"

#define LEAST_RESERVE_BYTES (256 * KIB)
#define MOST_RESERVE_BYTES (256 * MIB)
#define LEAST_AGING_PERIOD_NS (100 * MILLISECOND_NS)
#define MOST_EARLY_COST 0.5

enum {
    MEMORY_PER_RESERVE = 16,
    /* With a spill file, the store leaves this part of the memory to frames. */
    MEMORY_PER_RAW_PART = 4,
    FRAMES_PER_REWRITE = 64,
    LEAST_FRAMES = DISK_MIN_MEMORY_BYTES / FRAME_BYTES,
    /* One round looks at this many frames, which takes a fraction of a millisecond if it evicts them all. */
    AGING_SLICE_FRAMES = 2048,
};

static uint64_t less(uint64_t bytes, uint64_t taken_bytes)
{
    return bytes - MIN(bytes, taken_bytes);
}

static uint64_t reserve_bytes(uint64_t memory_bytes)
{
    return clamp(memory_bytes / MEMORY_PER_RESERVE, LEAST_RESERVE_BYTES, MOST_RESERVE_BYTES);
}

uint64_t disk_room_for_compressed(uint64_t memory_bytes)
{
    return less(memory_bytes, reserve_bytes(memory_bytes));
}

uint64_t disk_memory_to_compress(uint64_t size_bytes)
{
    uint64_t most_bytes = compress_most_bytes(size_bytes);
    uint64_t bytes = most_bytes + reserve_bytes(most_bytes + most_bytes / (MEMORY_PER_RESERVE - 1) + FRAME_BYTES);
    return clamp(round_up(bytes, MIB), DISK_MIN_COMPRESSING_BYTES, DISK_MAX_MEMORY_BYTES);
}

/* ---- Dividing the memory ---- */

/* A clone has only as much as it can get of the limit that it shares. */
static uint64_t usable_bytes(struct disk *disk)
{
    uint64_t bytes = disk->config.memory_bytes;
    return disk->config.outer_limit ? MIN(bytes, outer_limit_most_frames(disk) * FRAME_BYTES) : bytes;
}

/* The memory that one more byte is expected to take, if it compresses as the data before it did. */
static double expected_cost(const struct disk *disk)
{
    const struct compress_gauge *gauge = disk->config.gauge;
    /* A small sample is mostly the store's own overhead, and says little. */
    uint64_t data_bytes = MAX(gauge->data_bytes, reserve_bytes(disk->compression.usable_bytes));
    return MIN(1, (double)gauge->held_bytes / (double)data_bytes);
}

static bool has_many_rewrites(const struct disk *disk)
{
    return disk->compression.rewritten_frames > cache_limit_frames(disk->cache) / FRAMES_PER_REWRITE;
}

/*
 * A burst that outgrows the memory ends sooner if the compressor has worked from near its start. The frames stay
 * cached, so readers lose nothing, unless the copies take much room. The work is wasted on pages that keep being
 * written.
 */
static bool starts_early(struct disk *disk)
{
    struct compression_state *state = &disk->compression;
    state->has_hot_writes |= has_many_rewrites(disk);
    return !state->has_hot_writes && disk_size(disk) > state->usable_bytes && expected_cost(disk) < MOST_EARLY_COST;
}

uint32_t compression_divide_memory(struct disk *disk)
{
    struct compress_gauge *gauge = disk->config.gauge;
    uint64_t whole_bytes = disk->config.memory_bytes, held_bytes = gauge->held_bytes;
    bool may_fill = disk->config.policy.may_fill;
    gauge->limit_bytes = whole_bytes - (may_fill ? reserve_bytes(whole_bytes) / 4 : whole_bytes / MEMORY_PER_RAW_PART);

    uint64_t bytes = disk->compression.usable_bytes = usable_bytes(disk);
    uint64_t frames = less(bytes, held_bytes + reserve_bytes(bytes) / 2) / FRAME_BYTES;
    /* Dirty frames cannot be evicted, so a read needs some frames beyond those, however many there are. */
    frames = MAX(frames, writeback_dirty_frames(disk->writeback) + LEAST_FRAMES);
    writeback_set_early(disk->writeback, starts_early(disk));
    struct failure impossible; /* the memory is not wired */
    (void)cache_set_limit(disk->cache, (uint32_t)frames, &impossible);
    uint64_t room_bytes = less(disk_room_for_compressed(bytes), held_bytes);
    return (uint32_t)MAX(compress_data_that_fits(disk_size(disk), room_bytes) / FRAME_BYTES, LEAST_FRAMES);
}

bool compression_is_full(struct disk *disk, uint64_t page)
{
    uint64_t held_bytes = disk->config.gauge->held_bytes;
    if (held_bytes < disk_room_for_compressed(disk->compression.usable_bytes))
        return false;
    /* Other clones may have given memory back since the last poll. */
    uint64_t bytes = usable_bytes(disk), room_bytes = disk_room_for_compressed(bytes);
    if (held_bytes < room_bytes)
        return false;
    /* An overwrite may well free as much as it takes, so it may use a part of the reserve. */
    return room_bytes == 0 || held_bytes >= room_bytes + reserve_bytes(bytes) / 4 ||
           !compress_holds(disk->config.gauge, page * FRAME_BYTES);
}

double compression_fill_ratio(const struct disk *disk)
{
    double room_bytes = (double)MAX(disk_room_for_compressed(disk->compression.usable_bytes), 1);
    double dirty_bytes = (double)writeback_dirty_frames(disk->writeback) * FRAME_BYTES;
    return MIN(1, ((double)disk->config.gauge->held_bytes + expected_cost(disk) * dirty_bytes) / room_bytes);
}

/* ---- Aging ---- */

/* An overlay goes on caching the pages of its base, which may be slow to read again. A clone's source caches those. */
static bool is_cheap_to_read(const struct disk *disk, uint32_t frame)
{
    return !disk->config.policy.is_overlay || disk->config.outer_limit ||
           compress_holds(disk->config.gauge, cache_tag(disk->cache, frame).page * FRAME_BYTES);
}

uint64_t compression_age_frames(struct disk *disk, uint64_t now_ns)
{
    struct compression_state *state = &disk->compression;
    struct cache *cache = disk->cache;
    if (state->next_frame == 0) {
        uint64_t due_ns = state->pass_began_ns + MAX(disk->config.delay_ns / CACHE_IDLE_PASSES, LEAST_AGING_PERIOD_NS);
        if (cache_used_frames(cache) == 0)
            return NEVER_NS;
        if (now_ns < due_ns)
            return due_ns;
        /* Pages that keep being written stay dirty once they are left alone, so both signs of them must have gone. */
        if (!has_many_rewrites(disk) && writeback_dirty_frames(disk->writeback) < cache_limit_frames(cache) / 8)
            state->has_hot_writes = false;
        state->rewritten_frames = 0;
        state->pass_began_ns = now_ns;
        cache_begin_aging(cache);
    }
    uint32_t end = MIN(state->next_frame + AGING_SLICE_FRAMES, cache_frames_end(cache));
    for (uint32_t frame = state->next_frame; frame < end; frame++) {
        if (cache_age(cache, frame) && is_cheap_to_read(disk, frame)) {
            cache_drop(cache, frame);
            disk_release_soon(disk, now_ns);
        }
    }
    state->next_frame = end < cache_frames_end(cache) ? end : 0;
    return now_ns;
}
