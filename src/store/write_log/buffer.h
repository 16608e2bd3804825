/*
 * The buffer holds a log's live records in RAM, as the very bytes that go to the fast store, with an index of the
 * newest change to each page. Its blocks are a ring too, which may be shorter than the log's.
 *
 *   tail        stored            flushed     sealed      head
 *    |  in the    |  durable in     |  on its   |  the open |
 *    |  members   |  the log alone  |  way      |  record   |
 *
 * Every position but the head lies between two records, only grows, and outlives the worker.
 */
#pragma once

#include "store/write_log/format.h"

/* The start of the memfd. A worker may die between any two stores to it, so each field makes sense on its own. */
struct buffer_state {
    uint64_t magic, version;
    struct log_header header; /* its witnesses are those of `stored`, and its tail is not kept up to date */
    _Atomic uint64_t tail;    /* no replay will apply a record before this */
    _Atomic uint64_t stored, flushed, sealed;
    _Atomic uint32_t guarded_witnesses; /* a bit for each that a header on the fast store may call known */
    atomic_int log_error;               /* not 0 once the log has been given up */
    atomic_bool are_marks_cleared;
};

/* What the worker knows about one block. */
struct buffer_slot {
    struct log_change change; /* the entry's kind is 0 in the first block of a record */
    uint64_t successor;       /* the position of the next change to the same page, or 0 */
    uint32_t next;            /* the next slot in its chain of the index, plus one; or 0 */
    uint32_t record_blocks;   /* in the first block of a sealed record */
};

struct buffer {
    struct buffer_state *state;
    char *blocks;
    uint64_t capacity_blocks, head;
    struct buffer_slot *slots;
    uint32_t *chains; /* the first slot of each, plus one; there are as many chains as blocks */
    _Atomic uint64_t held_pages[LAYOUT_MAX_MEMBERS]; /* how many of each member's pages the index has */
};

/* Returns a memfd for an empty run that starts at this header, or a negative errno. */
int buffer_create(const struct log_header *header);

/* `buffer` is zeroed. Returns 0 or a negative errno. Close it either way. */
int buffer_open(struct buffer *buffer, int fd, bool wired);
void buffer_close(struct buffer *buffer);

static inline char *buffer_block(const struct buffer *buffer, uint64_t position)
{
    return buffer->blocks + position % buffer->capacity_blocks * LOG_BLOCK_BYTES;
}

static inline struct buffer_slot *buffer_slot(const struct buffer *buffer, uint64_t position)
{
    return &buffer->slots[position % buffer->capacity_blocks];
}

/* The position after the sealed record that starts here. */
static inline uint64_t buffer_record_end(const struct buffer *buffer, uint64_t position)
{
    return position + buffer_slot(buffer, position)->record_blocks;
}

static inline uint64_t buffer_used_blocks(const struct buffer *buffer)
{
    return buffer->head - buffer->state->tail;
}

/* Whether one more change fits, with the first block of a new record. */
static inline bool buffer_has_room(const struct buffer *buffer)
{
    return buffer_used_blocks(buffer) + 2 <= buffer->capacity_blocks;
}

/* Adds a change to the open record, and seals that if it is full. NULL data is zeroes. It sets the checksum itself. */
void buffer_append(struct buffer *buffer, struct log_entry entry, const void *data);

/* Ends the open record, if there is one. */
void buffer_seal(struct buffer *buffer);

/* Moves the tail, and forgets the changes before it. */
void buffer_retire(struct buffer *buffer, uint64_t tail);

/* The newest change to a page, or NULL. */
const struct log_change *buffer_find(const struct buffer *buffer, unsigned member, uint64_t page);

/* What the index has of a range of pages. */
struct buffer_overlap {
    uint64_t first_page;   /* the lowest that it has, or the end of the range */
    uint64_t end_position; /* once the tail is here it will have none; 0 if it has none now */
};

struct buffer_overlap buffer_find_overlap(const struct buffer *buffer, unsigned member, uint64_t first_page,
                                          uint64_t end_page);
