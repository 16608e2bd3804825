/*
 * Read-ahead decides which pages to read before a client asks for them. It does no I/O, and is private to the disk.
 *
 * It is told only of reads that miss, or that reach a marked page (the first of each fill that read ahead), so a hit
 * costs it nothing. A read that carries on from an earlier one makes a *stream*. For each length, read-ahead counts how
 * many of the disk's recent streams got that far and how many of those went on. A stream is read ahead as far as nearly
 * all such streams went, so read-ahead shrinks where it would be wasted and grows where it would be used.
 */
#pragma once

#include "core/cache/cache.h"

enum {
    READAHEAD_STREAMS = 32,
    READAHEAD_MOST_BATCH_PAGES = 128,
    READAHEAD_LENGTHS = 28, /* two to each doubling: 2, 3, 4, 6, 8, 12 pages and so on */
};

/* A sequence of reads, each of which carries on from the one before. */
struct stream {
    uint64_t first_page;
    struct span last;    /* the pages of its latest read */
    uint64_t ahead_end;  /* the page up to which it has been read ahead */
    uint64_t began_at;   /* the count of events at its second read */
    uint64_t heard_at;   /* the count of events at its latest read; 0 for a free entry */
    uint32_t most_pages; /* the largest window that stays cached until it is read; 0 until a second read has come */
};

/* It starts zeroed. */
struct readahead {
    struct stream streams[READAHEAD_STREAMS];
    uint64_t events;       /* the reads that it has been told of */
    uint64_t lone_miss_at; /* that count at the latest miss that followed no other read */
    struct length_record {
        uint8_t reached, passed; /* the recent streams that got to this length, and those that got to the next too */
    } lengths[READAHEAD_LENGTHS];
};

/*
 * The pages between this read and the last that was heard of in the stream which it would carry on. They may be none.
 */
struct span readahead_gap_before(const struct readahead *readahead, struct span pages);

/*
 * Tells read-ahead of a read. `is_absent` says that the read has met a page that is neither cached nor on its way.
 * Returns the stream that the read belongs to, or NULL if it follows no other read.
 */
struct stream *readahead_observe(struct readahead *readahead, struct span pages, bool is_absent);

/*
 * The pages that the stream should read next, which may be none. The caller sets ahead_end to how far it got.
 * `enough_pages` is the window that keeps the stores busy.
 */
struct span readahead_wanted(const struct readahead *readahead, const struct stream *stream, uint32_t memory_frames,
                             uint64_t enough_pages);

/* Whether other readers have missed since the stream began, so that it may have to yield to them. */
static inline bool readahead_has_rivals(const struct readahead *readahead, const struct stream *stream)
{
    return readahead->lone_miss_at > stream->began_at;
}
