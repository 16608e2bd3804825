/*
 * The bytes of a write log, which is made of 4 KiB blocks:
 *
 *   block 0: the header | block 1: a copy of it | from block 2: a ring of records
 *
 * A *position* counts the blocks that a run has put into the ring, and never wraps. A record is a block of entries and
 * then a block of data for each entry. Its position is its sequence number.
 */
#pragma once

#include "store/write_log/write_log.h"

#define LOG_BLOCK_BYTES UINT64_C(4096)
#define LOG_SECTOR_BYTES UINT64_C(512)

enum {
    LOG_VERSION = 1,
    LOG_HEADER_COPIES = 2,
    LOG_NAME_BYTES = 344,
    LOG_MAX_ENTRIES = 128,
    LOG_SECTORS_PER_BLOCK = 8,
    LOG_WITNESSES = 3,
};

/*
 * A *witness* is a page of the first member where partition tables and superblocks are, so that nearly any other writer
 * of the disk would change one. The header has a hash of each of its sectors, as the member durably holds them.
 */
extern const uint64_t log_witness_pages[LOG_WITNESSES];

struct log_header {
    uint32_t version, member_count;
    uint64_t run;
    uint64_t tail; /* the position of the first record to replay */
    uint64_t ring_blocks;
    uint64_t reach_blocks;    /* no record ends further than this after the tail */
    uint64_t identity;        /* a hash of the disk's whole name */
    uint32_t known_witnesses; /* a bit for each whose hashes are valid */
    uint32_t witness_hashes[LOG_WITNESSES][LOG_SECTORS_PER_BLOCK];
    char name[LOG_NAME_BYTES]; /* the start of that name, for messages; terminated */
};

enum log_header_status { LOG_HEADER_VALID, LOG_HEADER_ABSENT, LOG_HEADER_NEWER, LOG_HEADER_DAMAGED };

void log_encode_header(void *block, const struct log_header *header);
enum log_header_status log_decode_header(const void *block, struct log_header *header);

/* Where a position lies in the fast store. */
static inline uint64_t log_offset_of(const struct log_header *header, uint64_t position)
{
    return (LOG_HEADER_COPIES + position % header->ring_blocks) * LOG_BLOCK_BYTES;
}

/* The data block of a zero or a trim is all zeroes. */
enum log_kind { LOG_WRITE = 1, LOG_ZERO, LOG_ZERO_ALLOCATED, LOG_TRIM };

/* A change to one page of a member. */
struct log_entry {
    uint64_t page;
    uint64_t checksum; /* of its data block */
    uint16_t length;   /* in bytes; less than a block only where the member ends */
    uint8_t member;
    uint8_t kind;
};

struct log_record {
    uint64_t flushed; /* every record before this position was durable when this one was made */
    uint32_t entry_count;
    struct log_entry entries[LOG_MAX_ENTRIES];
};

void log_encode_record(void *block, const struct log_record *record, uint64_t run, uint64_t position);

/* Returns false unless the block starts a record that this run made for this position. It does not check the data. */
bool log_decode_record(const void *block, struct log_record *record, const struct log_header *header,
                       uint64_t position);

uint64_t log_checksum(const void *block);
uint64_t log_identity_of(const char *name);
void log_hash_sectors(const void *block, uint32_t hashes[LOG_SECTORS_PER_BLOCK]);

/* The index of the witness that this page is, or LOG_WITNESSES if it is none. */
unsigned log_witness_of(unsigned member, uint64_t page);

/* A number that orders pages by member, and then by offset. */
static inline uint64_t log_key(unsigned member, uint64_t page)
{
    return (uint64_t)member << 56 | page;
}

/* An entry, and the position of its data. */
struct log_change {
    uint64_t position;
    struct log_entry entry;
};

/* Sorts changes by their keys, and those to one page from the oldest to the newest. */
void log_sort_changes(struct log_change *changes, size_t count);
