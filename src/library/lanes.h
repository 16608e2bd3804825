/*
 * A client's account of its hits: bytes for the statistics, and sampled reference bits for page-out. Each thread keeps
 * to a lane of its own, so that a hit takes no lock and, as a rule, stores to nothing that another thread uses.
 */
#pragma once

#include "cache/references.h"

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

/* The calling thread's. */
struct lane *lanes_find(struct lanes *lanes);

/* Small reads that work their way through one page count once, so the page that a read ends in is remembered. */
static inline void lane_pass(struct lane *lane, uint64_t end_offset)
{
    atomic_store_explicit(&lane->last_page, (end_offset - 1) / FRAME_BYTES + 1, memory_order_relaxed);
}

/* The run was read from this offset of the disk. */
void lane_note_use(struct lane *lane, struct reference_map *map, uint64_t offset, struct frame_run run);

void lane_count(struct lane *lane, struct reference_map *map, uint64_t bytes);

uint64_t lanes_total_bytes(const struct lanes *lanes);

/* Puts in the map whatever lane_count has kept back. No thread is reading. */
void lanes_report_rest(const struct lanes *lanes, struct reference_map *map);
