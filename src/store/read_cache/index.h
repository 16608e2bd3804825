/*
 * The index says which page each *slot* of the SSD holds, and chooses what enters the cache and what leaves it.
 *
 * Slots are filled in order, a segment at a time. A segment starts in a *buffer* in RAM, and goes to the SSD when it
 * is full. Every fill has a *position*, which only grows, and a segment's *generation* is the position of its first.
 */
#pragma once

#include "store/read_cache/read_cache.h"

#define CACHE_PAGE_BYTES (4 * KIB)
#define NO_SLOT UINT32_MAX
#define NO_POSITION UINT64_MAX

/* The buffers absorb a burst of fills. While all of them wait for the SSD, further fills are dropped. */
enum { INDEX_BUFFERS = 16 };

enum { KEY_PAGE_BITS = 48 };

/* A key names a page of a member. It is never 0. */
static inline uint64_t key_of(unsigned member, uint64_t page)
{
    return (uint64_t)(member + 1) << KEY_PAGE_BITS | page;
}

static inline unsigned key_member(uint64_t key)
{
    return (unsigned)(key >> KEY_PAGE_BITS) - 1;
}

static inline uint64_t key_page(uint64_t key)
{
    return key % (UINT64_C(1) << KEY_PAGE_BITS);
}

struct slot {
    uint64_t key; /* 0 if the slot holds nothing */
    uint32_t checksum;
    uint32_t next; /* in the hash chain, as a slot's number plus 1 */
};

struct segment {
    uint64_t generation;
    uint32_t hits; /* halved whenever an eviction passes it over */
    uint16_t live_count;
    uint16_t buffer; /* its buffer's number plus 1, or 0 once it is on the SSD */
};

enum buffer_state { BUFFER_FREE, BUFFER_FILLING, BUFFER_FULL };

struct buffer {
    enum buffer_state state;
    uint32_t segment;
    uint32_t page_count;
};

/* Where things are on the SSD. saved.c works it out. */
struct ssd_geometry {
    uint64_t ssd_bytes, data_offset;
    uint32_t segment_pages, segment_count;
};

/* The start of the memfd. */
struct index_header {
    char magic[8];
    uint32_t version;
    bool is_saved;
    bool is_changing; /* if a worker dies now, the next one must rebuild all that follows from the slots */
    struct ssd_geometry geometry;
    uint64_t save_id; /* random, and different for each save */

    uint64_t next_position;
    uint64_t unconfirmed_from[LAYOUT_MAX_MEMBERS]; /* a member's fills from this position on; or NO_POSITION */
    _Atomic uint64_t live_count;                   /* any thread may read it */
    uint32_t touched_count;                        /* the segments from this one on have never been used */
    uint32_t spare_count, spare_cursor, eviction_cursor;
    uint32_t filling;  /* the number plus 1 of the buffer that is being filled, or 0 */
    bool is_selective; /* that buffer's segment was evicted to make room, so it takes only pages that have a ghost */
    struct buffer buffers[INDEX_BUFFERS];
};

/* One process's mapping of the memfd. */
struct index {
    struct index_header *header;
    struct ssd_geometry geometry;
    uint64_t mapped_bytes, bucket_count, ghost_set_count;
    char *buffer_bytes;
    struct segment *segments;
    struct slot *slots;
    uint64_t *ghost_sets;
    uint32_t *buckets;
    uint8_t *is_spare; /* by segment */
};

/* The size of the memfd, and the memfd itself or a negative errno. */
uint64_t index_bytes(struct ssd_geometry geometry);
int index_create(struct ssd_geometry geometry, uint64_t run_id);

/* Maps the index, and mends what a dead worker left half done. Returns 0 or a negative errno. */
int index_map(struct index *index, int fd);
void index_unmap(struct index *index);

static inline uint64_t index_segment_bytes(const struct index *index)
{
    return index->geometry.segment_pages * CACHE_PAGE_BYTES;
}

static inline struct segment *index_segment_of(const struct index *index, uint32_t slot)
{
    return &index->segments[slot / index->geometry.segment_pages];
}

static inline uint64_t index_slot_offset(const struct index *index, uint32_t slot)
{
    return index->geometry.data_offset + slot * CACHE_PAGE_BYTES;
}

static inline uint64_t index_segment_offset(const struct index *index, uint32_t segment)
{
    return index->geometry.data_offset + segment * index_segment_bytes(index);
}

static inline char *index_buffer_bytes(const struct index *index, unsigned buffer)
{
    return index->buffer_bytes + buffer * index_segment_bytes(index);
}

/* Returns NO_SLOT if the page is not cached. */
uint32_t index_find(const struct index *index, uint64_t key);

/* The slot's page if it is still in a buffer, and otherwise NULL. */
const char *index_buffered_page(const struct index *index, uint32_t slot);

/* Whether these are the bytes that were put in a slot which holds a page. */
bool index_verifies(const struct index *index, uint32_t slot, const void *page);

void index_note_hit(struct index *index, uint32_t slot);

/*
 * Offers a page that is not cached. Returns where to copy its bytes, after which index_commit must follow at once; or
 * NULL if the cache does not want it.
 */
char *index_admit(struct index *index, uint64_t key);
void index_commit(struct index *index, uint64_t key);

/* Frees a buffer. If its segment did not reach the SSD, the pages are dropped. */
void index_release_buffer(struct index *index, unsigned buffer, bool is_written);

/* Drops one page, and leaves a ghost so that it is admitted again. */
void index_drop(struct index *index, uint32_t slot);

/* Drops a page if it is cached, as index_drop does. */
void index_drop_key(struct index *index, uint64_t key);

/* Drops the keys from `start` up to `end`. */
void index_drop_range(struct index *index, uint64_t start, uint64_t end);

void index_drop_unconfirmed(struct index *index, unsigned member);

/*
 * Puts the next saved segment back into a new index. Its slots can then be verified, but not found until
 * index_end_restoring keeps all the segments, or none.
 */
void index_restore(struct index *index, struct segment saved, const struct slot *slots);
void index_end_restoring(struct index *index, bool keeps);
