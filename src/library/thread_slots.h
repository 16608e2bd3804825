/*
 * A client's account of its hits: bytes for the statistics, and sampled reference bits for page-out. Each thread keeps
 * to a lane of its own, so that a hit takes no lock and, as a rule, stores to nothing that another thread uses.
 */
#pragma once

#include "core/arena/arena.h"

enum {
    LANE_BITS = 7,
    /* Between two folds a thread notes this many frames, so that a slow reader's every use counts... */
    LANE_FULL_FRAMES = 512,
    /* ...and after that one run in this many, so that a fast one pays little. */
    LANE_SAMPLE_RUNS = 32,
    LANE_REPORT_BYTES = 256 * KIB,
};

/* Threads that find no lane free share one, which can cost them counts but nothing else. */
struct lane {
    _Alignas(64) _Atomic uintptr_t owner;
    _Atomic uint64_t bytes, reported_bytes, last_page, dice;
    _Atomic uint32_t round, noted_frames;
    struct reader_guesses guesses;
};

struct lanes {
    struct lane all[1 << LANE_BITS];
};

#define LANE_LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define LANE_STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

struct lane *lanes_claim(struct lanes *lanes, uint64_t home, uintptr_t self);

/* The calling thread's. */
static inline struct lane *lanes_find(struct lanes *lanes)
{
    uintptr_t self = (uintptr_t)pthread_self();
    uint64_t home = self * UINT64_C(0x9e3779b97f4a7c15) >> (64 - LANE_BITS);
    return LANE_LOAD(lanes->all[home].owner) == self ? &lanes->all[home] : lanes_claim(lanes, home, self);
}

/* Small reads that work their way through one page count once, so the page that a read ends in is remembered. */
static inline void lane_pass(struct lane *lane, uint64_t end_offset)
{
    LANE_STORE(lane->last_page, (end_offset - 1) / FRAME_BYTES + 1);
}

/* At random, since a count would fall into step with a loop and always miss the same pages. */
static inline bool lane_samples(struct lane *lane, const struct reference_map *map, uint32_t frames)
{
    uint32_t round = LANE_LOAD(map->round);
    uint32_t noted_frames = round == LANE_LOAD(lane->round) ? LANE_LOAD(lane->noted_frames) : 0;
    if (noted_frames < LANE_FULL_FRAMES) {
        LANE_STORE(lane->round, round);
        LANE_STORE(lane->noted_frames, noted_frames + frames);
        return true;
    }
    uint64_t dice = LANE_LOAD(lane->dice) * UINT64_C(6364136223846793005) + 1;
    LANE_STORE(lane->dice, dice);
    return dice < UINT64_MAX / LANE_SAMPLE_RUNS;
}

/* The run was read from this offset of the disk. */
static inline void lane_note_use(struct lane *lane, struct reference_map *map, uint64_t offset, struct frame_run run)
{
    if (run.count && LANE_LOAD(lane->last_page) == offset / FRAME_BYTES + 1)
        run = (struct frame_run){run.first + 1, run.count - 1};
    if (run.count && lane_samples(lane, map, run.count))
        references_set(map, run);
}

static inline void lane_count(struct lane *lane, struct reference_map *map, uint64_t bytes)
{
    uint64_t total = LANE_LOAD(lane->bytes) + bytes, reported = LANE_LOAD(lane->reported_bytes);
    LANE_STORE(lane->bytes, total);
    if (total < reported + LANE_REPORT_BYTES)
        return;
    LANE_STORE(lane->reported_bytes, total);
    atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
}

uint64_t lanes_total_bytes(const struct lanes *lanes);

/* Puts in the map whatever lane_count has kept back. No thread is reading. */
void lanes_report_rest(const struct lanes *lanes, struct reference_map *map);
