#include "library/lanes.h"

enum { LANE_PROBES = 8 };

#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

struct lane *lanes_find(struct lanes *lanes)
{
    uintptr_t self = (uintptr_t)pthread_self();
    uint64_t home = self * GOLDEN_RATIO >> (64 - LANE_BITS);
    for (unsigned probes = 0; probes < LANE_PROBES; probes++) {
        struct lane *lane = &lanes->all[(home + probes) % COUNT_OF(lanes->all)];
        uintptr_t owner = LOAD(lane->owner);
        if (owner == self || (!owner && atomic_compare_exchange_strong(&lane->owner, &owner, self)))
            return lane;
    }
    return &lanes->all[home];
}

/* At random, since a count would fall into step with a loop and always miss the same pages. */
static bool is_sampled(struct lane *lane, const struct reference_map *map, uint32_t frames)
{
    uint32_t round = LOAD(map->round);
    uint32_t noted_frames = round == LOAD(lane->round) ? LOAD(lane->noted_frames) : 0;
    if (noted_frames < LANE_FULL_FRAMES) {
        STORE(lane->round, round);
        STORE(lane->noted_frames, noted_frames + frames);
        return true;
    }
    uint64_t dice = LOAD(lane->dice) * UINT64_C(6364136223846793005) + 1;
    STORE(lane->dice, dice);
    return dice < UINT64_MAX / LANE_SAMPLE_RUNS;
}

void lane_note_use(struct lane *lane, struct reference_map *map, uint64_t offset, struct frame_run run)
{
    if (run.count && LOAD(lane->last_page) == offset / FRAME_BYTES + 1)
        run = (struct frame_run){run.first + 1, run.count - 1};
    if (run.count && is_sampled(lane, map, run.count))
        references_set(map, run);
}

void lane_count(struct lane *lane, struct reference_map *map, uint64_t bytes)
{
    uint64_t total = LOAD(lane->bytes) + bytes, reported = LOAD(lane->reported_bytes);
    STORE(lane->bytes, total);
    if (total < reported + LANE_REPORT_BYTES)
        return;
    STORE(lane->reported_bytes, total);
    atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
}

uint64_t lanes_total_bytes(const struct lanes *lanes)
{
    uint64_t bytes = 0;
    for (size_t at = 0; at < COUNT_OF(lanes->all); at++)
        bytes += LOAD(lanes->all[at].bytes);
    return bytes;
}

void lanes_report_rest(const struct lanes *lanes, struct reference_map *map)
{
    for (size_t at = 0; at < COUNT_OF(lanes->all); at++) {
        uint64_t total = LOAD(lanes->all[at].bytes), reported = LOAD(lanes->all[at].reported_bytes);
        if (total > reported)
            atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
    }
}
