#include "core/cache/ranges.h"

#include <string.h>

static uint64_t members_of(const struct range_record *record)
{
    return atomic_load_explicit(&record->members, memory_order_relaxed);
}

void ranges_open(struct ranges *ranges, const struct arena *arena, const struct layout *layout)
{
    *ranges = (struct ranges){.arena = arena, .layout = layout};
    uint32_t first_free = RANGE_SLOTS;
    for (uint32_t slot = RANGE_SLOTS; slot--;) {
        const struct range_record *record = ranges_record(ranges, slot);
        if (!members_of(record)) {
            ranges->slots[--first_free] = (uint16_t)slot;
            continue;
        }
        uint32_t at = ranges->count++;
        for (; at && ranges_record(ranges, ranges->slots[at - 1])->sequence > record->sequence; at--)
            ranges->slots[at] = ranges->slots[at - 1];
        ranges->slots[at] = (uint16_t)slot;
    }
}

struct span ranges_member_span(const struct ranges *ranges, const struct range_record *record, unsigned member)
{
    return (struct span){layout_bytes_before(ranges->layout, member, record->first_page * FRAME_BYTES),
                         layout_bytes_before(ranges->layout, member, record->end_page * FRAME_BYTES)};
}

/* A bit for each member that holds part of the record's pages. */
static uint64_t members_under(const struct ranges *ranges, const struct range_record *record)
{
    uint64_t members = 0;
    for (unsigned member = 0; member < ranges->layout->member_count; member++) {
        struct span span = ranges_member_span(ranges, record, member);
        members |= (uint64_t)(span.start < span.end) << member;
    }
    return members;
}

uint32_t ranges_add(struct ranges *ranges, struct span pages, enum range_kind kind)
{
    uint32_t slot = ranges->slots[ranges->count];
    struct range_record *record = ranges_record(ranges, slot);
    record->first_page = pages.start;
    record->end_page = pages.end;
    record->sequence = arena_tick(ranges->arena);
    record->epoch = (uint32_t)atomic_load_explicit(&ranges->arena->header->open_epoch, memory_order_relaxed);
    record->kind = kind;

    arena_store(ranges->arena, &record->members, members_under(ranges, record));
    ranges->count++;
    return slot;
}

void ranges_retire(struct ranges *ranges, uint32_t slot, unsigned member)
{
    struct range_record *record = ranges_record(ranges, slot);
    arena_store(ranges->arena, &record->members, members_of(record) & ~(UINT64_C(1) << member));
    if (members_of(record))
        return;
    uint32_t at = 0;
    while (ranges->slots[at] != slot)
        at++;
    ranges->count--;
    memmove(&ranges->slots[at], &ranges->slots[at + 1], (ranges->count - at) * sizeof *ranges->slots);
    ranges->slots[ranges->count] = (uint16_t)slot;
}

bool ranges_covers(const struct ranges *ranges, const struct range_record *record, uint64_t page)
{
    return record->first_page <= page && page < record->end_page &&
           members_of(record) >> layout_locate(ranges->layout, page * FRAME_BYTES).member & 1;
}

const struct range_record *ranges_find(const struct ranges *ranges, uint64_t page)
{
    for (uint32_t at = ranges->count; at--;) {
        const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
        if (ranges_covers(ranges, record, page))
            return record;
    }
    return NULL;
}

uint64_t ranges_next_change(const struct ranges *ranges, uint64_t page, uint64_t end)
{
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
        if (record->first_page > page) {
            end = MIN(end, record->first_page);
        } else if (record->end_page > page) {
            end = MIN(end, record->end_page);
            /* Once some members have retired the record, it covers only the stripe's pieces on the others. */
            uint64_t run_pages = divide_up(layout_locate(ranges->layout, page * FRAME_BYTES).run_bytes, FRAME_BYTES);
            if (members_of(record) != members_under(ranges, record))
                end = MIN(end, page + run_pages);
        }
    }
    return end;
}
