/* Turning a closed epoch into segments: its witnesses, its range records in order, and then its pages. */
#include "writeback/writeback.h"

#include <string.h>

/* Where partition tables and superblocks are, which nearly any other writer of the disk would change. */
static const uint64_t landmark_pages[] = {0, 1, 16};

static uint32_t if_in_epoch(const struct journal *journal, uint32_t frame)
{
    bool is_in =
        frame != NO_FRAME && cache_use(journal->writeback->cache, frame)->dirtied_ns <= journal->epoch.through_ns;
    return is_in ? frame : NO_FRAME;
}

/* A page can bear witness only if the epoch takes it from one known state to another. */
static void consider_witness(struct journal *journal, uint64_t page)
{
    const struct cache *cache = journal->writeback->cache;
    struct journal_segment *segment = &journal->witnesses;
    if (segment->count == JOURNAL_MAX_WITNESSES || (page + 1) * FRAME_BYTES > cache->arena.size_bytes ||
        (journal->epoch.is_inherited && cache_find_dirty(cache, page, journal->epoch.number) != NO_FRAME))
        return;
    for (uint32_t at = 0; at < cache->ranges.count; at++) {
        const struct range_record *record = ranges_record(&cache->ranges, cache->ranges.slots[at]);
        if (record->epoch == journal->epoch.number && ranges_covers(&cache->ranges, record, page))
            return;
    }
    segment->witnesses[segment->count++].page = page;
}

void journal_choose_witnesses(struct journal *journal)
{
    const struct writeback *writeback = journal->writeback;
    journal->witnesses.kind = SEGMENT_WITNESSES;
    journal->witnesses.count = 0;
    for (size_t at = 0; at < COUNT_OF(landmark_pages); at++)
        consider_witness(journal, landmark_pages[at]);
    /* The pages that were written first in the epoch tend to be the ones that are written most. */
    for (unsigned member = 0; member < writeback->device_count; member++) {
        const struct frame_list *unsent = &writeback->devices[member].unsent;
        uint32_t frame = if_in_epoch(journal, unsent->first);
        for (int tries = 0; frame != NO_FRAME && tries < JOURNAL_MAX_WITNESSES; tries++) {
            consider_witness(journal, cache_tag(writeback->cache, frame).page);
            frame = if_in_epoch(journal, frame_list_next(unsent, frame));
        }
    }
}

void journal_fill_witness(const struct journal *journal, struct journal_witness *witness, const char *store_page)
{
    const struct cache *cache = journal->writeback->cache;
    uint32_t frame = cache_find_dirty(cache, witness->page, journal->epoch.number);
    uint8_t valid = frame == NO_FRAME ? 0 : cache_tag(cache, frame).valid;
    for (size_t sector = 0; sector < SECTORS_PER_PAGE; sector++) {
        const char *after = valid >> sector & 1 ? arena_frame(&cache->arena, frame) : store_page;
        witness->before[sector] = journal_hash_sector(store_page + sector * SECTOR_BYTES);
        witness->after[sector] = journal_hash_sector(after + sector * SECTOR_BYTES);
    }
}

void journal_rewind(struct journal *journal)
{
    journal->commit.stamp.epoch = journal->epoch.number;
    journal->commit.stamp.attempt++;
    journal->commit.end_bytes = JOURNAL_SEGMENTS_AT;
    journal->next_range_sequence = 0;
    journal->next_member = 0;
    journal->next_frame = NO_FRAME;
}

static void gather_ranges(struct journal *journal, struct journal_segment *segment)
{
    const struct ranges *ranges = &journal->writeback->cache->ranges;
    segment->kind = SEGMENT_RANGES;
    for (uint32_t at = 0; at < ranges->count && segment->count < JOURNAL_SEGMENT_MAX_RANGES; at++) {
        const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
        if (record->epoch != journal->epoch.number || record->sequence < journal->next_range_sequence)
            continue;
        /* A dead worker may have finished this epoch on some members; their pages are no longer here to follow it. */
        segment->ranges[segment->count++] =
            (struct journal_range){record->first_page, record->end_page, record->kind, (uint32_t)~record->members};
        journal->next_range_sequence = record->sequence + 1;
    }
}

/* A closed epoch's frames stay where they are in the unsent lists until it is applied, so the cursor holds. */
static void gather_pages(struct journal *journal, struct journal_segment *segment, char *data)
{
    const struct writeback *writeback = journal->writeback;
    segment->kind = SEGMENT_PAGES;
    while (segment->count < journal->segment_pages) {
        uint32_t frame = journal->next_frame;
        if (frame == NO_FRAME) {
            if (journal->next_member == writeback->device_count)
                return;
            journal->next_frame = if_in_epoch(journal, writeback->devices[journal->next_member++].unsent.first);
            continue;
        }
        struct tag tag = cache_tag(writeback->cache, frame);
        char *page = data + (size_t)segment->count * FRAME_BYTES;
        if (tag.valid != ALL_SECTORS)
            memset(page, 0, FRAME_BYTES);
        sectors_copy(page, arena_frame(&writeback->cache->arena, frame), tag.valid);
        segment->pages[segment->count++] = (struct journal_page){tag.page, tag.valid};
        journal->next_frame = if_in_epoch(journal, frame_list_next(&writeback->devices->unsent, frame));
    }
}

uint64_t journal_next_segment(struct journal *journal, char *bytes)
{
    struct journal_segment segment = {0};
    if (journal->commit.end_bytes == JOURNAL_SEGMENTS_AT) {
        segment = journal->witnesses;
    } else {
        gather_ranges(journal, &segment);
        if (!segment.count)
            gather_pages(journal, &segment, bytes + JOURNAL_BLOCK_BYTES);
        if (!segment.count)
            return 0;
    }
    journal_encode_segment(bytes, &segment, &journal->commit.stamp, journal->commit.end_bytes);
    journal->commit.end_bytes += journal_segment_bytes(&segment);
    return journal_segment_bytes(&segment);
}
