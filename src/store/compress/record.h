/* A record: the pages of one unit that are not zeroes, compressed together, behind a header with their checksum. */
#pragma once

#include "store/compress/compress.h"

#include <zstd.h>

enum {
    UNIT_PAGE_BYTES = 4096,
    UNIT_PAGES = COMPRESS_UNIT_BYTES / UNIT_PAGE_BYTES,
};

/* A set of a unit's pages, with the first page in the lowest bit. */
typedef uint8_t page_set;
_Static_assert(UNIT_PAGES == 8, "a page_set has one bit for each page");

static inline unsigned page_set_count(page_set pages)
{
    return (unsigned)__builtin_popcount(pages);
}

struct record {
    uint64_t checksum; /* of the unit's number and of all that follows */
    uint32_t payload_bytes;
    page_set pages;
    uint8_t is_compressed; /* 0 if the pages are kept as they are, because compressing saved too little */
    uint16_t unused;
    char payload[];
};

#define RECORD_MOST_BYTES (sizeof(struct record) + COMPRESS_UNIT_BYTES)

/* Where one of the record's pages lies once it is expanded. */
static inline size_t record_page_offset(const struct record *record, unsigned page)
{
    return (size_t)page_set_count((page_set)(record->pages & ((1U << page) - 1))) * UNIT_PAGE_BYTES;
}

/* What one thread at a time needs in order to make records and expand them. */
struct codec {
    enum compression compression;
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *expander;
    char expanded[COMPRESS_UNIT_BYTES];
};

/* Returns false when out of memory. Close it either way. */
bool codec_open(struct codec *codec, enum compression compression);
void codec_close(struct codec *codec);

/* `bytes` has the pages of the set, one after another. The record has room for RECORD_MOST_BYTES. */
void record_make(struct codec *codec, struct record *record, uint64_t unit, page_set pages, const char *bytes);

/*
 * Returns the record's pages one after another, at least as far as the last of `wanted`. They are good until the codec
 * is next used or the record changes. Returns NULL if the record is damaged, or is not this unit's.
 */
const char *record_expand(struct codec *codec, const struct record *record, size_t most_payload_bytes, uint64_t unit,
                          page_set wanted);
