/* Makes records with liblz4 or libzstd, and checks and expands them. */
#include "store/compress/record.h"

#include <lz4.h>
#include <xxhash.h>

enum {
    /* On units this small, level 1 is no quicker, and level 3 saves up to 4% more but takes a third longer. */
    ZSTD_LEVEL = 2,
    /* Pages are kept as they are unless compressing saves this part of them. Reading them is then only a copy. */
    LEAST_SAVING = 32,
};

const char *compression_name(enum compression compression)
{
    static const char *const names[COMPRESSION_KINDS] = {"off", "lz4", "zstd"};
    return names[compression];
}

bool codec_open(struct codec *codec, enum compression compression)
{
    codec->compression = compression;
    if (compression != COMPRESSION_ZSTD)
        return true;
    codec->compressor = ZSTD_createCCtx();
    codec->expander = ZSTD_createDCtx();
    return codec->compressor && codec->expander;
}

void codec_close(struct codec *codec)
{
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->expander);
}

static uint64_t checksum_of(const struct record *record, uint64_t unit)
{
    size_t bytes = sizeof *record - sizeof record->checksum + record->payload_bytes;
    return XXH3_64bits_withSeed((const char *)record + sizeof record->checksum, bytes, unit);
}

/* Returns 0 if the result would not fit. */
static size_t compress(struct codec *codec, char *to, size_t room, const char *from, size_t length)
{
    if (codec->compression == COMPRESSION_LZ4)
        return (size_t)LZ4_compress_default(from, to, (int)length, (int)room);
    size_t bytes = ZSTD_compressCCtx(codec->compressor, to, room, from, length, ZSTD_LEVEL);
    return ZSTD_isError(bytes) ? 0 : bytes;
}

void record_make(struct codec *codec, struct record *record, uint64_t unit, page_set pages, const char *bytes)
{
    ASSERT(pages);
    size_t length = (size_t)page_set_count(pages) * UNIT_PAGE_BYTES;
    size_t compressed = compress(codec, record->payload, length - length / LEAST_SAVING, bytes, length);
    if (!compressed)
        memcpy(record->payload, bytes, length);
    record->payload_bytes = (uint32_t)(compressed ? compressed : length);
    record->pages = pages;
    record->is_compressed = compressed > 0;
    record->unused = 0;
    record->checksum = checksum_of(record, unit);
}

const char *record_expand(struct codec *codec, const struct record *record, size_t most_payload_bytes, uint64_t unit,
                          page_set wanted)
{
    ASSERT(wanted);
    if (record->payload_bytes > most_payload_bytes || record->checksum != checksum_of(record, unit) ||
        wanted & ~record->pages)
        return NULL;
    if (!record->is_compressed)
        return record->payload;
    if (codec->compression == COMPRESSION_ZSTD) {
        size_t bytes = ZSTD_decompressDCtx(codec->expander, codec->expanded, sizeof codec->expanded, record->payload,
                                           record->payload_bytes);
        return bytes == record_page_offset(record, UNIT_PAGES) ? codec->expanded : NULL;
    }
    int needed = (int)record_page_offset(record, 32 - (unsigned)__builtin_clz(wanted));
    int bytes = LZ4_decompress_safe_partial(record->payload, codec->expanded, (int)record->payload_bytes, needed,
                                            sizeof codec->expanded);
    return bytes >= needed ? codec->expanded : NULL;
}
