/* Encoding and decoding a write log's header and records. Nothing that is decoded is trusted. */
#include "store/write_log/format.h"

#include <endian.h>
#include <stdlib.h>
#include <xxhash.h>

#define RECORD_MAGIC "WEIRWREC"

/* These keep all sums of positions, and all offsets, far from overflowing. */
#define MAX_POSITION (UINT64_C(1) << 62)
#define MAX_BLOCKS (UINT64_C(1) << 50)
/* This bounds the memory that a replay needs. It leaves room for buffers that are larger than today's. */
#define MAX_REACH_BLOCKS (UINT64_C(1) << 20)

const uint64_t log_witness_pages[LOG_WITNESSES] = {0, 1, 16};

/* The stored forms. They have no padding, and their numbers are little-endian. */

struct stored_header {
    char magic[8];
    uint32_t version, member_count;
    uint64_t run, tail, ring_blocks, reach_blocks, identity;
    uint32_t known_witnesses, unused;
    uint32_t witness_hashes[LOG_WITNESSES][LOG_SECTORS_PER_BLOCK];
    char name[LOG_NAME_BYTES];
    uint64_t checksum;
};
_Static_assert(sizeof(struct stored_header) == LOG_SECTOR_BYTES, "a power cut must leave a header old or new");

struct stored_entry {
    uint64_t page, checksum;
    uint16_t length;
    uint8_t member, kind;
    uint32_t unused;
};

struct stored_record {
    char magic[8];
    uint64_t checksum; /* of all that follows, up to the end of the last entry */
    uint64_t run, position, flushed;
    uint32_t entry_count, unused;
    struct stored_entry entries[LOG_MAX_ENTRIES];
};
_Static_assert(sizeof(struct stored_record) <= LOG_BLOCK_BYTES, "a record's entries fit in one block");

uint64_t log_checksum(const void *block)
{
    return XXH3_64bits(block, LOG_BLOCK_BYTES);
}

uint64_t log_identity_of(const char *name)
{
    return XXH3_64bits(name, strlen(name));
}

void log_hash_sectors(const void *block, uint32_t hashes[LOG_SECTORS_PER_BLOCK])
{
    for (size_t sector = 0; sector < LOG_SECTORS_PER_BLOCK; sector++)
        hashes[sector] = (uint32_t)XXH3_64bits((const char *)block + sector * LOG_SECTOR_BYTES, LOG_SECTOR_BYTES);
}

unsigned log_witness_of(unsigned member, uint64_t page)
{
    for (unsigned witness = 0; witness < LOG_WITNESSES && member == 0; witness++)
        if (log_witness_pages[witness] == page)
            return witness;
    return LOG_WITNESSES;
}

static uint64_t header_checksum(const struct stored_header *stored)
{
    return XXH3_64bits(stored, offsetof(struct stored_header, checksum));
}

void log_encode_header(void *block, const struct log_header *header)
{
    struct stored_header stored = {
        .magic = WRITE_LOG_MAGIC,
        .version = htole32(header->version),
        .member_count = htole32(header->member_count),
        .run = htole64(header->run),
        .tail = htole64(header->tail),
        .ring_blocks = htole64(header->ring_blocks),
        .reach_blocks = htole64(header->reach_blocks),
        .identity = htole64(header->identity),
        .known_witnesses = htole32(header->known_witnesses),
    };
    for (unsigned witness = 0; witness < LOG_WITNESSES; witness++)
        for (unsigned sector = 0; sector < LOG_SECTORS_PER_BLOCK; sector++)
            stored.witness_hashes[witness][sector] = htole32(header->witness_hashes[witness][sector]);
    memcpy(stored.name, header->name, sizeof stored.name);
    stored.checksum = htole64(header_checksum(&stored));
    memset(block, 0, LOG_BLOCK_BYTES);
    memcpy(block, &stored, sizeof stored);
}

static bool is_plausible_header(const struct log_header *header)
{
    return header->version > 0 && header->run != 0 && header->tail < MAX_POSITION && header->member_count > 0 &&
           header->member_count <= LAYOUT_MAX_MEMBERS && header->ring_blocks < MAX_BLOCKS && header->reach_blocks > 0 &&
           header->reach_blocks <= MIN(header->ring_blocks, MAX_REACH_BLOCKS);
}

enum log_header_status log_decode_header(const void *block, struct log_header *header)
{
    struct stored_header stored;
    memcpy(&stored, block, sizeof stored);
    *header = (struct log_header){
        .version = le32toh(stored.version),
        .member_count = le32toh(stored.member_count),
        .run = le64toh(stored.run),
        .tail = le64toh(stored.tail),
        .ring_blocks = le64toh(stored.ring_blocks),
        .reach_blocks = le64toh(stored.reach_blocks),
        .identity = le64toh(stored.identity),
        .known_witnesses = le32toh(stored.known_witnesses),
    };
    for (unsigned witness = 0; witness < LOG_WITNESSES; witness++)
        for (unsigned sector = 0; sector < LOG_SECTORS_PER_BLOCK; sector++)
            header->witness_hashes[witness][sector] = le32toh(stored.witness_hashes[witness][sector]);
    memcpy(header->name, stored.name, sizeof stored.name - 1);

    if (memcmp(stored.magic, WRITE_LOG_MAGIC, sizeof stored.magic) != 0)
        return LOG_HEADER_ABSENT;
    if (le64toh(stored.checksum) != header_checksum(&stored))
        return LOG_HEADER_DAMAGED;
    if (header->version > LOG_VERSION)
        return LOG_HEADER_NEWER;
    return is_plausible_header(header) ? LOG_HEADER_VALID : LOG_HEADER_DAMAGED;
}

static uint64_t record_checksum(const struct stored_record *stored, uint32_t entry_count)
{
    const char *start = (const char *)stored + offsetof(struct stored_record, run);
    return XXH3_64bits(start, (size_t)((const char *)(stored->entries + entry_count) - start));
}

void log_encode_record(void *block, const struct log_record *record, uint64_t run, uint64_t position)
{
    ASSERT(record->entry_count > 0 && record->entry_count <= LOG_MAX_ENTRIES);
    struct stored_record *stored = memset(block, 0, LOG_BLOCK_BYTES);
    memcpy(stored->magic, RECORD_MAGIC, sizeof stored->magic);
    stored->run = htole64(run);
    stored->position = htole64(position);
    stored->flushed = htole64(record->flushed);
    stored->entry_count = htole32(record->entry_count);
    for (uint32_t at = 0; at < record->entry_count; at++) {
        const struct log_entry *entry = &record->entries[at];
        stored->entries[at] = (struct stored_entry){.page = htole64(entry->page),
                                                    .checksum = htole64(entry->checksum),
                                                    .length = htole16(entry->length),
                                                    .member = entry->member,
                                                    .kind = entry->kind};
    }
    stored->checksum = htole64(record_checksum(stored, record->entry_count));
}

static bool is_plausible_entry(const struct log_entry *entry, const struct log_header *header)
{
    return entry->page < MAX_BLOCKS && entry->length > 0 && entry->length <= LOG_BLOCK_BYTES &&
           entry->member < header->member_count && entry->kind >= LOG_WRITE && entry->kind <= LOG_TRIM;
}

bool log_decode_record(const void *block, struct log_record *record, const struct log_header *header, uint64_t position)
{
    const struct stored_record *stored = block;
    record->flushed = le64toh(stored->flushed);
    record->entry_count = le32toh(stored->entry_count);
    if (memcmp(stored->magic, RECORD_MAGIC, sizeof stored->magic) != 0 || le64toh(stored->run) != header->run ||
        le64toh(stored->position) != position)
        return false;
    if (record->entry_count == 0 || record->entry_count > LOG_MAX_ENTRIES || record->flushed > position ||
        le64toh(stored->checksum) != record_checksum(stored, record->entry_count))
        return false;
    for (uint32_t at = 0; at < record->entry_count; at++) {
        const struct stored_entry *entry = &stored->entries[at];
        record->entries[at] = (struct log_entry){le64toh(entry->page), le64toh(entry->checksum), le16toh(entry->length),
                                                 entry->member, entry->kind};
        if (!is_plausible_entry(&record->entries[at], header))
            return false;
    }
    return true;
}

static int compare_changes(const void *one, const void *other)
{
    const struct log_change *left = one, *right = other;
    uint64_t left_key = log_key(left->entry.member, left->entry.page);
    uint64_t right_key = log_key(right->entry.member, right->entry.page);
    if (left_key != right_key)
        return left_key < right_key ? -1 : 1;
    return (left->position > right->position) - (left->position < right->position);
}

void log_sort_changes(struct log_change *changes, size_t count)
{
    qsort(changes, count, sizeof *changes, compare_changes);
}
