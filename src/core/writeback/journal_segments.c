/* Turning a closed epoch into segments: its witnesses, its range records in order, and then its pages. */
#include "core/writeback/writeback.h"

#include <string.h>

/* Where partition tables and superblocks are, which nearly any other writer of the disk would change. */
static const uint64_t landmark_pages[] = {0, 1, 16};

static uint32_t if_in_epoch(const struct journal *journal, uint32_t frame)
{
    bool is_in =
        frame != NO_FRAME && cache_use(journal->writeback->cache, frame)->dirtied_ns <= journal->epoch.through_ns;
    return is_in ? frame : NO_FRAME;
}

static const struct range_record *range_in_epoch(const struct journal *journal, uint32_t at)
{
    const struct ranges *ranges = &journal->writeback->cache->ranges;
    const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
    return record->epoch == journal->epoch.number ? record : NULL;
}

static bool is_trimmed(const struct journal *journal, uint64_t page)
{
    const struct ranges *ranges = &journal->writeback->cache->ranges;
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_record *record = range_in_epoch(journal, at);
        if (record && record->kind == RANGE_TRIM && ranges_covers(ranges, record, page))
            return true;
    }
    return false;
}

/* One pass over the pages that could be witnesses. */
struct choice {
    struct journal *journal;
    bool takes_trimmed;
    uint32_t most_witnesses;
};

static void consider_witness(struct choice choice, uint64_t page)
{
    struct journal_segment *segment = &choice.journal->witnesses;
    if (segment->count >= choice.most_witnesses ||
        page * FRAME_BYTES >= choice.journal->writeback->cache->arena.size_bytes)
        return;
    for (uint32_t at = 0; at < segment->count; at++)
        if (segment->witnesses[at].page == page)
            return;
    if (choice.takes_trimmed || !is_trimmed(choice.journal, page))
        segment->witnesses[segment->count++].page = page;
}

/* The pages that were written first in the epoch tend to be the ones that are written most. Members take turns. */
static void consider_written_pages(struct choice choice)
{
    const struct writeback *writeback = choice.journal->writeback;
    uint32_t frames[LAYOUT_MAX_MEMBERS];
    for (int round = 0; round < JOURNAL_MAX_WITNESSES; round++) {
        for (unsigned member = 0; member < writeback->device_count; member++) {
            const struct frame_list *unsent = &writeback->devices[member].unsent;
            uint32_t frame = if_in_epoch(choice.journal, round ? frames[member] : unsent->first);
            frames[member] = frame == NO_FRAME ? NO_FRAME : frame_list_next(unsent, frame);
            if (frame != NO_FRAME)
                consider_witness(choice, cache_tag(writeback->cache, frame).page);
        }
    }
}

/* A replayed zero erases the most. These are the first page of each, then the middle ones, and so on. */
static void consider_zeroed_pages(struct choice choice)
{
    static const uint64_t eighths[] = {0, 4, 2, 6, 1, 3, 5, 7};
    for (size_t round = 0; round < COUNT_OF(eighths); round++) {
        for (uint32_t at = 0; at < choice.journal->writeback->cache->ranges.count; at++) {
            const struct range_record *record = range_in_epoch(choice.journal, at);
            if (!record || record->kind == RANGE_TRIM)
                continue;
            uint64_t pages = record->end_page - record->first_page;
            consider_witness(choice, record->first_page + pages * eighths[round] / 8);
        }
    }
}

static void choose(struct journal *journal, bool takes_trimmed)
{
    /* Written pages leave two places to zeroed ones, and then take any that are still free. */
    const struct choice all = {journal, takes_trimmed, JOURNAL_MAX_WITNESSES};
    const struct choice all_but_two = {journal, takes_trimmed, JOURNAL_MAX_WITNESSES - 2};
    for (size_t at = 0; at < COUNT_OF(landmark_pages); at++)
        consider_witness(all, landmark_pages[at]);
    consider_written_pages(all_but_two);
    consider_zeroed_pages(all);
    consider_written_pages(all);
}

void journal_choose_witnesses(struct journal *journal)
{
    journal->witnesses.kind = SEGMENT_WITNESSES;
    journal->witnesses.count = 0;
    choose(journal, false);
    /* Some drives return unforeseeable bytes for a trimmed page, so such pages are the last resort. */
    if (!journal->witnesses.count)
        choose(journal, true);
}

void journal_fill_witness(const struct journal *journal, struct journal_witness *witness, char *page)
{
    const struct cache *cache = journal->writeback->cache;
    uint64_t length = MIN(FRAME_BYTES, cache->arena.size_bytes - witness->page * FRAME_BYTES);
    journal_hash_page(page, length, witness->before);
    uint32_t frame = cache_find_dirty(cache, witness->page, journal->epoch.number);
    if (frame != NO_FRAME)
        sectors_copy(page, arena_frame(&cache->arena, frame), cache_tag(cache, frame).valid);
    journal_hash_page(page, length, witness->after);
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
