/* The parts of a client's per-thread slots that a cached read seldom needs. */
#include "library/thread_slots.h"

enum { SLOT_PROBES = 8 };

struct thread_slot *thread_slots_claim(struct thread_slots *slots, uint64_t preferred, uintptr_t self)
{
    for (unsigned probes = 0; probes < SLOT_PROBES; probes++) {
        struct thread_slot *slot = &slots->all[(preferred + probes) % COUNT_OF(slots->all)];
        uintptr_t owner = SLOT_LOAD(slot->owner);
        if (owner == self || (!owner && atomic_compare_exchange_strong(&slot->owner, &owner, self)))
            return slot;
    }
    return &slots->all[preferred];
}

uint64_t thread_slots_total_bytes(const struct thread_slots *slots)
{
    uint64_t bytes = 0;
    for (size_t at = 0; at < COUNT_OF(slots->all); at++)
        bytes += SLOT_LOAD(slots->all[at].bytes);
    return bytes;
}

void thread_slots_report_rest(const struct thread_slots *slots, struct reference_map *map)
{
    for (size_t at = 0; at < COUNT_OF(slots->all); at++) {
        uint64_t total = SLOT_LOAD(slots->all[at].bytes), reported = SLOT_LOAD(slots->all[at].reported_bytes);
        if (total > reported)
            atomic_fetch_add_explicit(&map->hit_bytes, total - reported, memory_order_relaxed);
    }
}
