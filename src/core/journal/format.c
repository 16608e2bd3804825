/* Encoding and decoding the journal's header, state and segments. Nothing that is decoded is trusted. */
#include "core/journal/journal.h"

#include <endian.h>
#include <string.h>
#include <xxhash.h>

#define HEADER_MAGIC UINT64_C(0x4c4e524a52494557) /* "WEIRJRNL" */
#define COMMIT_MAGIC UINT64_C(0x54494d4352494557) /* "WEIRCMIT" */
#define IDLE_MAGIC UINT64_C(0x454c444952494557)   /* "WEIRIDLE" */
#define SECTOR_CHECKSUM_AT (SECTOR_BYTES - sizeof(uint64_t))

static void put(char **at, uint64_t value, size_t bytes)
{
    value = htole64(value);
    memcpy(*at, &value, bytes);
    *at += bytes;
}

static uint64_t get(const char **at, size_t bytes)
{
    uint64_t value = 0;
    memcpy(&value, *at, bytes);
    *at += bytes;
    return le64toh(value);
}

static void seal_sector(char *sector)
{
    char *at = sector + SECTOR_CHECKSUM_AT;
    put(&at, XXH3_64bits(sector, SECTOR_CHECKSUM_AT), 8);
}

static bool is_sealed(const char *sector)
{
    const char *at = sector + SECTOR_CHECKSUM_AT;
    return get(&at, 8) == XXH3_64bits(sector, SECTOR_CHECKSUM_AT);
}

uint64_t journal_identity_of(const char *name)
{
    return XXH3_64bits(name, strlen(name));
}

void journal_hash_page(char *page, uint64_t length, uint32_t hashes[SECTORS_PER_PAGE])
{
    memset(page + length, 0, FRAME_BYTES - length);
    for (size_t sector = 0; sector < SECTORS_PER_PAGE; sector++)
        hashes[sector] = (uint32_t)XXH3_64bits(page + sector * SECTOR_BYTES, SECTOR_BYTES);
}

void journal_encode_header(void *block, const struct journal_header *header)
{
    char *at = memset(block, 0, JOURNAL_BLOCK_BYTES);
    put(&at, HEADER_MAGIC, 8);
    put(&at, header->version, 4);
    put(&at, header->member_count, 4);
    put(&at, header->size_bytes, 8);
    put(&at, header->stripe_bytes, 8);
    put(&at, header->identity, 8);
    memcpy(at, header->name, JOURNAL_NAME_BYTES);
    seal_sector(block);
}

enum journal_header_status journal_decode_header(const void *block, struct journal_header *header)
{
    const char *at = block;
    if (get(&at, 8) != HEADER_MAGIC)
        return HEADER_FOREIGN;
    header->version = (uint32_t)get(&at, 4);
    if (header->version > JOURNAL_VERSION)
        return HEADER_NEWER;
    header->member_count = (uint32_t)get(&at, 4);
    header->size_bytes = get(&at, 8);
    header->stripe_bytes = get(&at, 8);
    header->identity = get(&at, 8);
    memcpy(header->name, at, JOURNAL_NAME_BYTES);
    header->name[JOURNAL_NAME_BYTES - 1] = '\0';
    return header->version && is_sealed(block) ? HEADER_VALID : HEADER_DAMAGED;
}

static void put_record_id(char **at, const struct journal_record_id *id)
{
    put(at, id->run_id, 8);
    put(at, id->epoch, 8);
    put(at, id->attempt, 8);
}

void journal_encode_state(void *block, const struct journal_commit *commit)
{
    char *at = memset(block, 0, JOURNAL_BLOCK_BYTES);
    put(&at, commit ? COMMIT_MAGIC : IDLE_MAGIC, 8);
    if (commit) {
        put_record_id(&at, &commit->id);
        put(&at, commit->end_bytes, 8);
    }
    seal_sector(block);
}

/*
 * Whether the sector starts or ends as the retirement does. A torn write can leave that, but damage to a commit cannot.
 */
static bool has_part_of_retirement(const char *sector)
{
    char retirement[JOURNAL_BLOCK_BYTES];
    journal_encode_state(retirement, NULL);
    return !memcmp(sector, retirement, 8) || !memcmp(sector + SECTOR_CHECKSUM_AT, retirement + SECTOR_CHECKSUM_AT, 8);
}

enum journal_state journal_decode_state(const void *block, struct journal_commit *commit)
{
    const char *at = block;
    uint64_t magic = get(&at, 8);
    commit->id.run_id = get(&at, 8);
    commit->id.epoch = get(&at, 8);
    commit->id.attempt = get(&at, 8);
    commit->end_bytes = get(&at, 8);
    if (magic == COMMIT_MAGIC && is_sealed(block))
        return STATE_COMMITTED;
    if (has_part_of_retirement(block))
        return STATE_RETIRED;
    return is_all_zero(block, SECTOR_BYTES) ? STATE_UNWRITTEN : STATE_DAMAGED;
}

static uint64_t segment_checksum(const char *bytes, uint64_t length, const struct journal_record_id *id,
                                 uint64_t offset)
{
    char seed[32], *at = seed;
    put_record_id(&at, id);
    put(&at, offset, 8);
    return XXH3_64bits_withSeed(bytes + 8, length - 8, XXH3_64bits(seed, sizeof seed));
}

static void put_entry(char **at, const struct journal_segment *segment, uint32_t index)
{
    if (segment->kind == SEGMENT_PAGES) {
        put(at, segment->pages[index].page, 8);
        put(at, segment->pages[index].sectors, 8);
    } else if (segment->kind == SEGMENT_RANGES) {
        put(at, segment->ranges[index].first_page, 8);
        put(at, segment->ranges[index].end_page, 8);
        put(at, segment->ranges[index].kind, 4);
        put(at, segment->ranges[index].spared_members, 4);
    } else {
        put(at, segment->witnesses[index].page, 8);
        for (int sector = 0; sector < SECTORS_PER_PAGE; sector++) {
            put(at, segment->witnesses[index].before[sector], 4);
            put(at, segment->witnesses[index].after[sector], 4);
        }
    }
}

/* Returns whether the entry makes sense. */
static bool get_entry(const char **at, struct journal_segment *segment, uint32_t index, uint64_t disk_pages)
{
    uint64_t page = get(at, 8);
    if (segment->kind == SEGMENT_PAGES) {
        uint64_t sectors = get(at, 8);
        segment->pages[index] = (struct journal_page){page, (uint8_t)sectors};
        return page < disk_pages && sectors <= ALL_SECTORS;
    }
    if (segment->kind == SEGMENT_RANGES) {
        uint64_t end_page = get(at, 8), kind = get(at, 4), spared = get(at, 4);
        segment->ranges[index] =
            (struct journal_range){page, end_page, (enum range_kind)(kind % RANGE_KINDS), (uint32_t)spared};
        return page < end_page && end_page <= disk_pages && kind < RANGE_KINDS;
    }
    segment->witnesses[index].page = page;
    for (int sector = 0; sector < SECTORS_PER_PAGE; sector++) {
        segment->witnesses[index].before[sector] = (uint32_t)get(at, 4);
        segment->witnesses[index].after[sector] = (uint32_t)get(at, 4);
    }
    return page < disk_pages;
}

void journal_encode_segment(void *bytes, const struct journal_segment *segment, const struct journal_record_id *id,
                            uint64_t offset)
{
    char *at = (char *)memset(bytes, 0, JOURNAL_BLOCK_BYTES) + 8;
    put(&at, segment->kind, 4);
    put(&at, segment->count, 4);
    for (uint32_t index = 0; index < segment->count; index++)
        put_entry(&at, segment, index);
    at = bytes;
    put(&at, segment_checksum(bytes, journal_segment_bytes(segment), id, offset), 8);
}

bool journal_decode_segment(const void *bytes, uint64_t length, struct journal_segment *segment,
                            const struct journal_record_id *id, uint64_t offset, uint64_t disk_pages)
{
    static const uint32_t most_entries[] = {
        [SEGMENT_WITNESSES] = JOURNAL_MAX_WITNESSES,
        [SEGMENT_RANGES] = JOURNAL_SEGMENT_MAX_RANGES,
        [SEGMENT_PAGES] = JOURNAL_SEGMENT_MAX_PAGES,
    };
    if (length < JOURNAL_BLOCK_BYTES)
        return false;
    const char *at = bytes;
    uint64_t checksum = get(&at, 8), kind = get(&at, 4);
    segment->count = (uint32_t)get(&at, 4);
    if (kind < SEGMENT_WITNESSES || kind > SEGMENT_PAGES || segment->count > most_entries[kind])
        return false;
    segment->kind = (enum segment_kind)kind;
    for (uint32_t index = 0; index < segment->count; index++)
        if (!get_entry(&at, segment, index, disk_pages))
            return false;
    return journal_segment_bytes(segment) <= length &&
           checksum == segment_checksum(bytes, journal_segment_bytes(segment), id, offset);
}
