#include "library/thread_slots.h"

enum { LANE_PROBES = 8 };

struct lane *lanes_claim(struct lanes *lanes, uint64_t home, uintptr_t self)
{
    for (unsigned probes = 0; probes < LANE_PROBES; probes++) {
        struct lane *lane = &lanes->all[(home + probes) % COUNT_OF(lanes->all)];
        uintptr_t owner = LANE_LOAD(lane->owner);
        if (owner == self || (!owner && atomic_compare_exchange_strong(&lane->owner, &owner, self)))
            return lane;
    }
    return &lanes->all[home];
}

uint64_t lanes_total_bytes(const struct lanes *lanes)
{
    uint64_t bytes = 0;
    for (size_t at = 0; at < COUNT_OF(lanes->all); at++)
        bytes += LANE_LOAD(lanes->all[at].bytes);
    return bytes;
}

void lanes_report_rest(const struct lanes *lanes, struct reference_map *map)
{
    for (size_t at = 0; at < COUNT_OF(lanes->all); at++) {
        uint64_t total = LANE_LOAD(lanes->all[at].bytes), reported = LANE_LOAD(lanes->all[at].reported_bytes);
        if (total > reported)
            atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
    }
}
