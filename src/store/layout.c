/* Maps a disk's offsets to its members and back. store.h describes the layout. */
#include "store/store.h"

#include "base/base.h"

void layout_init(struct layout *layout, const uint64_t *member_bytes, unsigned count, uint64_t stripe_bytes)
{
    ASSERT(count >= 1 && count <= LAYOUT_MAX_MEMBERS);
    *layout = (struct layout){.member_count = count, .stripe_bytes = count > 1 ? stripe_bytes : member_bytes[0]};
    for (unsigned member = 0; member < count; member++)
        layout->member_bytes[member] = round_down(member_bytes[member], layout->stripe_bytes);

    for (uint64_t start = 0;;) {
        struct layout_zone zone = {.disk_start = layout->size_bytes, .member_start = start, .member_end = UINT64_MAX};
        for (unsigned member = 0; member < count; member++) {
            if (layout->member_bytes[member] <= start)
                continue;
            zone.member_end = MIN(zone.member_end, layout->member_bytes[member]);
            zone.columns[member] = zone.width;
            zone.members[zone.width++] = (uint8_t)member;
        }
        if (!zone.width)
            return;
        layout->zones[layout->zone_count++] = zone;
        layout->size_bytes += (zone.member_end - start) * zone.width;
        start = zone.member_end;
    }
}

void layout_of_stores(struct layout *layout, struct store *const *stores, unsigned count, uint64_t stripe_bytes)
{
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS] = {0};
    for (unsigned member = 0; member < count; member++)
        member_bytes[member] = stores[member]->size_bytes;
    layout_init(layout, member_bytes, count, stripe_bytes);
}

static const struct layout_zone *zone_at(const struct layout *layout, uint64_t disk_offset)
{
    const struct layout_zone *zone = &layout->zones[layout->zone_count - 1];
    while (zone->disk_start > disk_offset)
        zone--;
    return zone;
}

struct place layout_locate(const struct layout *layout, uint64_t disk_offset)
{
    if (layout->member_count == 1)
        return (struct place){0, disk_offset, layout->size_bytes - disk_offset};
    const struct layout_zone *zone = zone_at(layout, disk_offset);
    uint64_t piece = (disk_offset - zone->disk_start) / layout->stripe_bytes;
    uint64_t within = disk_offset % layout->stripe_bytes;
    return (struct place){
        .member = zone->members[piece % zone->width],
        .offset = zone->member_start + piece / zone->width * layout->stripe_bytes + within,
        .run_bytes = layout->stripe_bytes - within,
    };
}

uint64_t layout_disk_offset(const struct layout *layout, unsigned member, uint64_t member_offset)
{
    if (layout->member_count == 1)
        return member_offset;
    const struct layout_zone *zone = layout->zones;
    while (zone->member_end <= member_offset)
        zone++;
    uint64_t row = (member_offset - zone->member_start) / layout->stripe_bytes;
    return zone->disk_start + (row * zone->width + zone->columns[member]) * layout->stripe_bytes +
           member_offset % layout->stripe_bytes;
}

uint64_t layout_bytes_before(const struct layout *layout, unsigned member, uint64_t disk_offset)
{
    const struct layout_zone *zone = zone_at(layout, disk_offset);
    if (disk_offset >= layout->size_bytes || layout->member_bytes[member] <= zone->member_start)
        return layout->member_bytes[member];
    uint64_t row_bytes = layout->stripe_bytes * zone->width;
    uint64_t into_zone = disk_offset - zone->disk_start;
    uint64_t column_start = zone->columns[member] * layout->stripe_bytes;
    return zone->member_start + into_zone / row_bytes * layout->stripe_bytes +
           (clamp(into_zone % row_bytes, column_start, column_start + layout->stripe_bytes) - column_start);
}
