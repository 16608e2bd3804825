/*
 * Reading from the stores. A fill marks the frames that it is for, reads into a buffer of its own, and then copies only
 * the sectors that are still invalid into the frames that still bear its mark. So a write never waits for it, a zero
 * cancels it by dropping the frame, and a dead worker's late read lands nowhere.
 */
#pragma once

#include "core/cache/cache.h"
#include "core/disk/disk.h"
#include "store/pacing/pacing.h"

enum {
    FILL_SLOTS = 64,
    FILL_PAGES = 32, /* with the slots, this makes the buffers 8 MiB at most */
};

TAILQ_HEAD(request_queue, disk_request);

enum fill_purpose { FILL_DEMAND, FILL_AHEAD, FILL_FOR_WRITEBACK };

struct fill {
    struct queued_io queued_io;
    struct disk *disk;
    struct iovec buffer;
    struct span pages;
    unsigned member;
    enum fill_purpose purpose;
    struct request_queue waiters;
};

struct read_record {
    uint64_t reads, bytes, errors;
    int error; /* of the latest read */
    uint64_t failing_since_ns, failed_ns;
};

struct fills {
    char *buffers;
    uint64_t busy; /* a bit for each slot */
    uint32_t frames;
    uint64_t next_verdict_ns;
    struct fill slots[FILL_SLOTS];
    struct read_record members[LAYOUT_MAX_MEMBERS];
};

int fills_open(struct fills *fills);
void fills_close(struct fills *fills);

/* Starts fills for the pages that need one, as far as slots and frames allow. Returns the page that it reached. */
uint64_t fill_pages(struct disk *disk, struct span pages, enum fill_purpose purpose, uint64_t now_ns);

/* Starts a fill for a dirty frame, if it has none and a slot is free. */
void fill_for_writeback(struct disk *disk, uint32_t frame, uint64_t now_ns);

/* Fails the requests that wait on a store that has stopped answering. Returns when to look again. */
uint64_t fills_watch(struct disk *disk, uint64_t now_ns);

/*
 * Which pages to read before they are asked for.
 *
 * It hears only of reads that miss or that reach a marked page (the first of each piece read ahead), so a hit costs it
 * nothing. A read that carries on from an earlier one makes a stream, whose window doubles each time it is heard of.
 * A read that follows nothing is only remembered.
 */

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
