/* The range table: zeroes and trims that are not yet durable. A page under one, with no frame, is zeroes. */
#pragma once

#include "core/cache/interface.h"

struct ranges {
    const struct arena *arena;
    const struct layout *layout;
    uint32_t count;
    uint16_t slots[RANGE_SLOTS]; /* the first `count` are in use, oldest first; the rest are free */
};

/* Finds the records that the arena holds. */
void ranges_open(struct ranges *ranges, const struct arena *arena, const struct layout *layout);

static inline struct range_record *ranges_record(const struct ranges *ranges, uint32_t slot)
{
    return &ranges->arena->header->ranges[slot];
}

/* Publishes a record in the open epoch and returns its slot. The table is not full. */
uint32_t ranges_add(struct ranges *ranges, struct span pages, enum range_kind kind);

/* The member holds its part durably. The last one frees the slot. */
void ranges_retire(struct ranges *ranges, uint32_t slot, unsigned member);

/* The bytes of the member that the record covers. */
struct span ranges_member_span(const struct ranges *ranges, const struct range_record *record, unsigned member);

bool ranges_covers(const struct ranges *ranges, const struct range_record *record, uint64_t page);

/* The newest record over the page, or NULL. */
const struct range_record *ranges_find(const struct ranges *ranges, uint64_t page);

/* The first page after this one, and at most `end`, where ranges_find may answer otherwise. */
uint64_t ranges_next_change(const struct ranges *ranges, uint64_t page, uint64_t end);
