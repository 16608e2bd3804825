/*
 * Which pages to read before they are asked for.
 *
 * It hears only of reads that miss or that reach a marked page (the first of each piece read ahead), so a hit costs it
 * nothing. A read that carries on from an earlier one makes a stream, whose window doubles each time it is heard of.
 * A read that follows nothing is only remembered.
 */
#pragma once

#include "core/cache/cache.h"

enum { READAHEAD_STREAMS = 32 };

struct stream {
    struct span last; /* pages */
    uint64_t ahead_end, heard_at;
    uint32_t window_pages;
};

struct readahead {
    struct stream streams[READAHEAD_STREAMS];
    uint64_t events;
};

/* Returns the stream that the read carries on, or NULL. */
struct stream *readahead_observe(struct readahead *readahead, struct span pages, uint32_t memory_frames);

/* What the stream should read next; the caller sets ahead_end to how far it got. */
struct span readahead_wanted(const struct stream *stream, uint64_t disk_pages);
