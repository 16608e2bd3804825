/*
 * The range table holds the zeroes and trims that are not yet durable. A page that is under a record, and has no frame,
 * is zeroes.
 */
#include "core/cache/state.h"

#include <string.h>

static uint64_t members_of(const struct range_record *record)
{
    return atomic_load_explicit(&record->members, memory_order_relaxed);
}

static struct range_record *record_in(const struct cache *cache, uint32_t slot)
{
    return &cache->head.arena.header->ranges[slot];
}

uint32_t cache_range_count(const struct cache *cache)
{
    return cache->ranges.count;
}

uint32_t cache_range_slot(const struct cache *cache, uint32_t at)
{
    ASSERT(at < cache->ranges.count);
    return cache->ranges.slots[at];
}

const struct range_record *cache_range(const struct cache *cache, uint32_t slot)
{
    ASSERT(slot < RANGE_SLOTS);
    return record_in(cache, slot);
}

void ranges_open(struct cache *cache)
{
    uint32_t first_free = RANGE_SLOTS;
    for (uint32_t slot = RANGE_SLOTS; slot--;) {
        const struct range_record *record = record_in(cache, slot);
        if (!members_of(record)) {
            cache->ranges.slots[--first_free] = (uint16_t)slot;
            continue;
        }
        uint32_t at = cache->ranges.count++;
        for (; at && record_in(cache, cache->ranges.slots[at - 1])->sequence > record->sequence; at--)
            cache->ranges.slots[at] = cache->ranges.slots[at - 1];
        cache->ranges.slots[at] = (uint16_t)slot;
    }
}

struct span cache_range_member_span(const struct cache *cache, const struct range_record *record, unsigned member)
{
    return (struct span){layout_bytes_before(cache->layout, member, record->first_page * FRAME_BYTES),
                         layout_bytes_before(cache->layout, member, record->end_page * FRAME_BYTES)};
}

/* A bit for each member that holds part of the record's pages. */
static uint64_t members_under(const struct cache *cache, const struct range_record *record)
{
    uint64_t members = 0;
    for (unsigned member = 0; member < cache->layout->member_count; member++) {
        struct span span = cache_range_member_span(cache, record, member);
        members |= (uint64_t)(span.start < span.end) << member;
    }
    return members;
}

uint32_t cache_add_range(struct cache *cache, struct span pages, enum range_kind kind)
{
    ASSERT(cache->head.has_store && cache->ranges.count < RANGE_SLOTS && pages.start < pages.end);
    uint32_t slot = cache->ranges.slots[cache->ranges.count];
    struct range_record *record = record_in(cache, slot);
    record->first_page = pages.start;
    record->end_page = pages.end;
    record->sequence = arena_tick(&cache->head.arena);
    record->epoch = cache_open_epoch(cache);
    record->kind = kind;

    /* Its members publish the record, so they are written last. */
    arena_store(&cache->head.arena, &record->members, members_under(cache, record));
    cache->ranges.count++;
    return slot;
}

void cache_retire_range(struct cache *cache, uint32_t slot, unsigned member)
{
    struct range_record *record = record_in(cache, slot);
    ASSERT(members_of(record));
    arena_store(&cache->head.arena, &record->members, members_of(record) & ~(UINT64_C(1) << member));
    if (members_of(record))
        return;
    uint32_t at = 0;
    while (cache->ranges.slots[at] != slot)
        at++;
    cache->ranges.count--;
    memmove(&cache->ranges.slots[at], &cache->ranges.slots[at + 1],
            (cache->ranges.count - at) * sizeof *cache->ranges.slots);
    cache->ranges.slots[cache->ranges.count] = (uint16_t)slot;
}

bool cache_range_covers(const struct cache *cache, const struct range_record *record, uint64_t page)
{
    return record->first_page <= page && page < record->end_page &&
           members_of(record) >> layout_locate(cache->layout, page * FRAME_BYTES).member & 1;
}

const struct range_record *cache_find_range(const struct cache *cache, uint64_t page)
{
    for (uint32_t at = cache->ranges.count; at--;) {
        const struct range_record *record = record_in(cache, cache->ranges.slots[at]);
        if (cache_range_covers(cache, record, page))
            return record;
    }
    return NULL;
}

uint64_t cache_next_range_change(const struct cache *cache, uint64_t page, uint64_t end)
{
    for (uint32_t at = 0; at < cache->ranges.count; at++) {
        const struct range_record *record = record_in(cache, cache->ranges.slots[at]);
        if (record->first_page > page) {
            end = MIN(end, record->first_page);
        } else if (record->end_page > page) {
            end = MIN(end, record->end_page);
            /* Once some members have retired the record, it covers only the stripe's pieces on the others. */
            uint64_t run_pages = divide_up(layout_locate(cache->layout, page * FRAME_BYTES).run_bytes, FRAME_BYTES);
            if (members_of(record) != members_under(cache, record))
                end = MIN(end, page + run_pages);
        }
    }
    return end;
}
