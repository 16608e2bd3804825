/*
 * What the SSD holds besides pages: a header, and the index as it was at the last clean stop. The saved index is a row
 * of *chunks*, each with a checksum of its own, so damage costs only the segments of one chunk.
 * docs/reference/formats.md has the bytes.
 */
#include "store/read_cache/ssd.h"

#include <endian.h>
#include <stdlib.h>
#include <xxhash.h>

#define BUFFER_BYTES MAX(READ_CACHE_HEAD_BYTES, READ_CACHE_SEGMENT_PAGES *CACHE_PAGE_BYTES)

enum { FORMAT_VERSION = 1 };

/* No run comes near this generation, so one that is higher could only make positions wrap around. */
#define MOST_GENERATION (UINT64_C(1) << 62)

struct written_header {
    char magic[8];
    uint32_t version, segment_pages;
    uint64_t ssd_bytes;
    uint32_t is_saved, segment_count;
    uint64_t save_id, stamp, heads_checksum;
    uint8_t unused[448];
    uint64_t checksum;
};
_Static_assert(sizeof(struct written_header) == 512, "the header is one sector, so that it cannot tear");

struct __attribute__((packed)) written_slot {
    uint64_t key;
    uint32_t checksum;
};

struct __attribute__((packed)) written_segment {
    uint64_t generation;
    uint32_t hits;
    struct written_slot slots[];
};

struct written_chunk {
    uint64_t checksum;
    char segments[];
};

/* One load or save. */
struct job {
    struct index index;
    struct read_cache_stores *stores;
    void *buffer; /* for a head or a chunk */
};

/* ---- Where things are ---- */

static uint64_t record_bytes(uint32_t segment_pages)
{
    return sizeof(struct written_segment) + segment_pages * sizeof(struct written_slot);
}

/* A chunk is as large as a segment, but only the pages that its records need are used. */
static uint32_t records_per_chunk(uint32_t segment_pages)
{
    uint64_t room_bytes = segment_pages * CACHE_PAGE_BYTES - sizeof(struct written_chunk);
    return (uint32_t)(room_bytes / record_bytes(segment_pages));
}

struct chunk_place {
    uint64_t offset, length;
    uint32_t record_count;
};

/* The chunk that starts with the record of segment `first`, in a table of `count` records. */
static struct chunk_place place_chunk(uint32_t segment_pages, uint32_t first, uint32_t count)
{
    uint32_t record_count = MIN(count - first, records_per_chunk(segment_pages));
    uint64_t number = first / records_per_chunk(segment_pages);
    return (struct chunk_place){
        .offset = CACHE_PAGE_BYTES + number * segment_pages * CACHE_PAGE_BYTES,
        .length = round_up(sizeof(struct written_chunk) + record_count * record_bytes(segment_pages), CACHE_PAGE_BYTES),
        .record_count = record_count,
    };
}

static struct ssd_geometry geometry_of(uint64_t ssd_bytes, uint32_t segment_pages)
{
    ASSERT(ssd_bytes <= READ_CACHE_MOST_BYTES && segment_pages > 0 && segment_pages <= READ_CACHE_SEGMENT_PAGES);
    uint64_t segment_bytes = segment_pages * CACHE_PAGE_BYTES;
    uint32_t most_count = (uint32_t)(ssd_bytes / segment_bytes);
    ASSERT(most_count >= 3);
    uint32_t first_of_last = (uint32_t)round_down(most_count - 1, records_per_chunk(segment_pages));
    struct chunk_place last = place_chunk(segment_pages, first_of_last, most_count);
    uint64_t data_offset = round_up(last.offset + last.length, segment_bytes);
    uint32_t segment_count = (uint32_t)((ssd_bytes - data_offset) / segment_bytes);
    return (struct ssd_geometry){ssd_bytes, data_offset, segment_pages, segment_count};
}

uint64_t read_cache_memory_bytes(uint64_t ssd_bytes)
{
    uint64_t usable_bytes = clamp(ssd_bytes, READ_CACHE_LEAST_BYTES, READ_CACHE_MOST_BYTES);
    return index_bytes(geometry_of(usable_bytes, READ_CACHE_SEGMENT_PAGES)) + SSD_TRANSFERS_BYTES;
}

int read_cache_create_index(uint64_t ssd_bytes, uint32_t segment_pages, uint64_t run_id)
{
    return index_create(geometry_of(ssd_bytes, segment_pages), run_id);
}

/* ---- What loading and saving share ---- */

static int begin_job(struct job *job, int index_fd, struct read_cache_stores *stores)
{
    ASSERT(stores->head_bytes > 0 && stores->head_bytes % CACHE_PAGE_BYTES == 0);
    job->stores = stores;
    int error = index_map(&job->index, index_fd);
    if (error)
        return error;
    job->buffer = aligned_alloc(CACHE_PAGE_BYTES, MAX(stores->head_bytes, index_segment_bytes(&job->index)));
    if (job->buffer)
        return 0;
    index_unmap(&job->index);
    return -ENOMEM;
}

static void end_job(struct job *job)
{
    index_unmap(&job->index);
    free(job->buffer);
}

static int transfer(struct job *job, unsigned store, enum store_op op, uint64_t offset, uint64_t length)
{
    return job->stores->run(job->stores, store, op, offset, length, job->buffer);
}

static int flush_ssd(struct job *job)
{
    return job->stores->run(job->stores, READ_CACHE_SSD, STORE_FLUSH, 0, 0, NULL);
}

static uint64_t header_checksum(const struct written_header *header)
{
    return htole64(XXH3_64bits(header, offsetof(struct written_header, checksum)));
}

/* Completes the header with the fields that are always the same, and makes it durable. */
static int write_header(struct job *job, struct written_header header)
{
    memcpy(header.magic, READ_CACHE_MAGIC, sizeof header.magic);
    header.version = htole32(FORMAT_VERSION);
    header.segment_pages = htole32(job->index.geometry.segment_pages);
    header.ssd_bytes = htole64(job->index.geometry.ssd_bytes);
    header.checksum = header_checksum(&header);
    memcpy(memset(job->buffer, 0, CACHE_PAGE_BYTES), &header, sizeof header);
    int error = transfer(job, READ_CACHE_SSD, STORE_WRITE, 0, CACHE_PAGE_BYTES);
    return error ? error : flush_ssd(job);
}

/* The seed ties a chunk to one save and one place. */
static uint64_t chunk_checksum(const struct written_chunk *chunk, struct chunk_place place, uint64_t save_id)
{
    return htole64(XXH3_64bits_withSeed(chunk->segments, place.length - sizeof *chunk, save_id + place.offset));
}

static struct written_segment *record_in(const struct job *job, uint32_t number)
{
    struct written_chunk *chunk = job->buffer;
    return (struct written_segment *)(chunk->segments + number * record_bytes(job->index.geometry.segment_pages));
}

static int sum_heads(struct job *job, uint64_t *checksum)
{
    *checksum = 0;
    for (unsigned member = 0; member < job->stores->member_count; member++) {
        uint64_t length = MIN(job->stores->member_bytes[member], job->stores->head_bytes);
        int error = transfer(job, member, STORE_READ, 0, length);
        if (error)
            return error;
        *checksum = XXH3_64bits_withSeed(job->buffer, length, *checksum);
    }
    return 0;
}

/* ---- Saving ---- */

static int write_buffers(struct job *job)
{
    struct index *index = &job->index;
    for (unsigned number = 0; number < INDEX_BUFFERS; number++) {
        const struct buffer *buffer = &index->header->buffers[number];
        if (buffer->state == BUFFER_FREE)
            continue;
        int error =
            job->stores->run(job->stores, READ_CACHE_SSD, STORE_WRITE, index_segment_offset(index, buffer->segment),
                             index_segment_bytes(index), index_buffer_bytes(index, number));
        if (error)
            return error;
        index_release_buffer(index, number, true);
    }
    return 0;
}

static void encode_segment(const struct index *index, uint32_t number, struct written_segment *record)
{
    const struct slot *slots = &index->slots[(uint64_t)number * index->geometry.segment_pages];
    record->generation = htole64(index->segments[number].generation);
    record->hits = htole32(index->segments[number].hits);
    for (uint32_t place = 0; place < index->geometry.segment_pages; place++)
        if (slots[place].key)
            record->slots[place] = (struct written_slot){htole64(slots[place].key), htole32(slots[place].checksum)};
}

static int write_chunks(struct job *job)
{
    const struct index *index = &job->index;
    struct written_chunk *chunk = job->buffer;
    for (uint32_t first = 0; first < index->header->touched_count;) {
        struct chunk_place place = place_chunk(index->geometry.segment_pages, first, index->header->touched_count);
        memset(chunk, 0, place.length);
        for (uint32_t i = 0; i < place.record_count; i++)
            encode_segment(index, first++, record_in(job, i));
        chunk->checksum = chunk_checksum(chunk, place, index->header->save_id);
        int error = transfer(job, READ_CACHE_SSD, STORE_WRITE, place.offset, place.length);
        if (error)
            return error;
    }
    return 0;
}

static int save(struct job *job, uint64_t stamp)
{
    struct index_header *header = job->index.header;
    header->save_id++;
    uint64_t heads_checksum;
    int error = sum_heads(job, &heads_checksum);
    if (!error)
        error = write_buffers(job);
    if (!error)
        error = write_chunks(job);
    if (!error)
        error = flush_ssd(job);
    if (!error)
        error = write_header(job, (struct written_header){
                                      .is_saved = htole32(1),
                                      .segment_count = htole32(header->touched_count),
                                      .save_id = htole64(header->save_id),
                                      .stamp = htole64(stamp),
                                      .heads_checksum = htole64(heads_checksum),
                                  });
    header->is_saved = !error;
    return error;
}

int read_cache_save(int index_fd, struct read_cache_stores *stores, uint64_t stamp)
{
    struct job job;
    int error = begin_job(&job, index_fd, stores);
    if (error)
        return error;
    error = save(&job, stamp);
    end_job(&job);
    return error;
}

/* ---- Loading ---- */

static bool is_in_stores(const struct read_cache_stores *stores, uint64_t key)
{
    unsigned member = key_member(key);
    return member < stores->member_count && key_page(key) < stores->member_bytes[member] / CACHE_PAGE_BYTES;
}

/* A record that is NULL stands for an empty segment. */
static void restore_segment(struct job *job, const struct written_segment *record)
{
    struct segment segment = {0};
    struct slot slots[READ_CACHE_SEGMENT_PAGES] = {0};
    if (record && le64toh(record->generation) <= MOST_GENERATION) {
        segment = (struct segment){.generation = le64toh(record->generation), .hits = le32toh(record->hits)};
        for (uint32_t place = 0; place < job->index.geometry.segment_pages; place++) {
            struct written_slot slot = record->slots[place];
            if (is_in_stores(job->stores, le64toh(slot.key)))
                slots[place] = (struct slot){.key = le64toh(slot.key), .checksum = le32toh(slot.checksum)};
        }
    }
    index_restore(&job->index, segment, slots);
}

static int read_chunks(struct job *job, const struct written_header *header)
{
    const struct written_chunk *chunk = job->buffer;
    uint32_t count = le32toh(header->segment_count);
    for (uint32_t first = 0; first < count;) {
        struct chunk_place place = place_chunk(job->index.geometry.segment_pages, first, count);
        int error = transfer(job, READ_CACHE_SSD, STORE_READ, place.offset, place.length);
        if (error)
            return error;
        bool is_whole = chunk->checksum == chunk_checksum(chunk, place, le64toh(header->save_id));
        for (uint32_t i = 0; i < place.record_count; i++)
            restore_segment(job, is_whole ? record_in(job, i) : NULL);
        first += place.record_count;
    }
    return 0;
}

/* Compares the first cached page in each of several equal parts of the index with its store. */
static int compare_sample(struct job *job)
{
    const struct index *index = &job->index;
    uint64_t slot_count = (uint64_t)index->header->touched_count * index->geometry.segment_pages;
    uint64_t part_count = job->stores->sample_pages;
    for (uint64_t part = 0; part < part_count; part++) {
        uint32_t slot = (uint32_t)(slot_count * part / part_count);
        uint64_t end = slot_count * (part + 1) / part_count;
        while (slot < end && !index->slots[slot].key)
            slot++;
        if (slot == end)
            continue;
        uint64_t key = index->slots[slot].key;
        int error = transfer(job, key_member(key), STORE_READ, key_page(key) * CACHE_PAGE_BYTES, CACHE_PAGE_BYTES);
        if (error)
            return error;
        if (!index_verifies(index, slot, job->buffer))
            return READ_CACHE_OUTDATED;
    }
    return READ_CACHE_WARM;
}

static enum read_cache_finding judge_header(const struct written_header *header, struct ssd_geometry geometry,
                                            uint64_t stamp)
{
    if (memcmp(header->magic, READ_CACHE_MAGIC, sizeof header->magic) != 0 ||
        le32toh(header->version) != FORMAT_VERSION || header->checksum != header_checksum(header) ||
        le32toh(header->segment_pages) != geometry.segment_pages || le64toh(header->ssd_bytes) != geometry.ssd_bytes ||
        le32toh(header->segment_count) > geometry.segment_count)
        return READ_CACHE_NEW;
    if (!header->is_saved)
        return READ_CACHE_UNSAVED;
    return stamp && le64toh(header->stamp) == stamp ? READ_CACHE_WARM : READ_CACHE_OUTDATED;
}

/* Rule 4. A server that crashed may have left changes in the stores which can be read, but are not durable. */
static int flush_members(struct job *job)
{
    int first_error = 0;
    for (unsigned member = 0; member < job->stores->member_count; member++) {
        first_error = first_error ?: job->stores->run(job->stores, member, STORE_FLUSH, 0, 0, NULL);
        if (first_error)
            job->index.header->unconfirmed_from[member] = 0;
    }
    return first_error;
}

static int load(struct job *job, uint64_t stamp)
{
    int error = flush_members(job);
    if (!error)
        error = transfer(job, READ_CACHE_SSD, STORE_READ, 0, CACHE_PAGE_BYTES);
    if (error)
        return error;
    const struct written_header header = *(struct written_header *)job->buffer;
    enum read_cache_finding finding = judge_header(&header, job->index.geometry, stamp);
    if (finding != READ_CACHE_WARM)
        return (int)finding;
    uint64_t heads_checksum;
    error = sum_heads(job, &heads_checksum);
    if (error)
        return error;
    if (heads_checksum != le64toh(header.heads_checksum))
        return READ_CACHE_OUTDATED;
    error = read_chunks(job, &header);
    return error ? error : compare_sample(job);
}

int read_cache_load(int index_fd, struct read_cache_stores *stores, uint64_t stamp)
{
    struct job job;
    int error = begin_job(&job, index_fd, stores);
    if (error)
        return error;
    int finding = load(&job, stamp);
    error = finding < 0 ? finding : write_header(&job, (struct written_header){0}); /* rule 6 */
    index_end_restoring(&job.index, !error && finding == READ_CACHE_WARM);
    end_job(&job);
    return error ? error : finding;
}
