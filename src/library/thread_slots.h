/*
 * A client's account of its hits: bytes for the statistics, and sampled reference bits for page-out. Each thread keeps
 * to a slot of its own, so that a hit takes no lock and, as a rule, writes to nothing that another thread uses.
 */
#pragma once

#include "core/arena/arena.h"

enum {
    SLOT_BITS = 7,
    /*
     * In each round of the reference map a thread notes its first so many frames, so a slow reader's every use counts.
     */
    SLOT_FULL_FRAMES = 512,
    /* After those it notes one run in this many, so that a fast reader pays little. */
    SLOT_SAMPLE_RUNS = 32,
    /* A thread adds its hits to the shared count once it has this many bytes. */
    SLOT_REPORT_BYTES = 256 * KIB,
};

/* Threads that find no slot free share one, which can cost them counts but nothing else. */
struct thread_slot {
    _Alignas(64) _Atomic uintptr_t owner;
    _Atomic uint64_t bytes, reported_bytes, last_page, dice;
    _Atomic uint32_t round, noted_frames;
    struct reader_guesses guesses;
};

struct thread_slots {
    struct thread_slot all[1 << SLOT_BITS];
};

#define SLOT_LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define SLOT_STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

/* The slow part of thread_slots_find. */
struct thread_slot *thread_slots_claim(struct thread_slots *slots, uint64_t preferred, uintptr_t self);

/* Returns the calling thread's slot. */
static inline struct thread_slot *thread_slots_find(struct thread_slots *slots)
{
    uintptr_t self = (uintptr_t)pthread_self();
    uint64_t preferred = self * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SLOT_BITS);
    return SLOT_LOAD(slots->all[preferred].owner) == self ? &slots->all[preferred]
                                                          : thread_slots_claim(slots, preferred, self);
}

/* Small reads that work their way through one page count once, so the page that a read ends in is remembered. */
static inline void thread_slot_pass(struct thread_slot *slot, uint64_t end_offset)
{
    SLOT_STORE(slot->last_page, (end_offset - 1) / FRAME_BYTES + 1);
}

/*
 * Whether to note a run of this many frames. The sample is random, because every nth run could fall into step with a
 * loop in the program, and then the same pages would always be missed.
 */
static inline bool thread_slot_samples(struct thread_slot *slot, const struct reference_map *map, uint32_t frames)
{
    uint32_t round = SLOT_LOAD(map->round);
    uint32_t noted_frames = round == SLOT_LOAD(slot->round) ? SLOT_LOAD(slot->noted_frames) : 0;
    if (noted_frames < SLOT_FULL_FRAMES) {
        SLOT_STORE(slot->round, round);
        SLOT_STORE(slot->noted_frames, noted_frames + frames);
        return true;
    }
    uint64_t dice = SLOT_LOAD(slot->dice) * UINT64_C(6364136223846793005) + 1;
    SLOT_STORE(slot->dice, dice);
    return dice < UINT64_MAX / SLOT_SAMPLE_RUNS;
}

/* Notes the use of a run that was read from this offset of the disk. */
static inline void thread_slot_note_use(struct thread_slot *slot, struct reference_map *map, uint64_t offset,
                                        struct frame_run run)
{
    if (run.count && SLOT_LOAD(slot->last_page) == offset / FRAME_BYTES + 1)
        run = (struct frame_run){run.first + 1, run.count - 1};
    if (run.count && thread_slot_samples(slot, map, run.count))
        references_set(map, run);
}

/* Counts bytes that were read from the arena. */
static inline void thread_slot_count(struct thread_slot *slot, struct reference_map *map, uint64_t bytes)
{
    uint64_t total = SLOT_LOAD(slot->bytes) + bytes, reported = SLOT_LOAD(slot->reported_bytes);
    SLOT_STORE(slot->bytes, total);
    if (total < reported + SLOT_REPORT_BYTES)
        return;
    SLOT_STORE(slot->reported_bytes, total);
    atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
}

uint64_t thread_slots_total_bytes(const struct thread_slots *slots);

/* Puts in the map whatever thread_slot_count has kept back. No thread is reading. */
void thread_slots_report_rest(const struct thread_slots *slots, struct reference_map *map);
