#include "core/disk/readahead.h"

enum {
    FIRST_WINDOW_PAGES = 16,
    /* Enough for a gigabyte a second at two milliseconds. More would delay other reads, and waste more at the end. */
    MAX_WINDOW_PAGES = 512,
    /* All windows together are at most this fraction of the memory, so that they fit in the inactive queue. */
    MEMORY_DIVISOR = 16,
    /* A stream counts as running if it was heard of within this many reads. */
    RUNNING_EVENTS = 4 * READAHEAD_STREAMS,
    /* A stream keeps its place against random reads for this many of them. */
    STREAM_LIFE_EVENTS = 1024,
};

static uint64_t worth_keeping(const struct stream *stream)
{
    return stream->heard_at + (stream->window_pages ? STREAM_LIFE_EVENTS : 0);
}

static uint32_t largest_window_pages(const struct readahead *readahead, uint32_t memory_frames)
{
    uint32_t running = 0;
    for (const struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++)
        running += stream->window_pages && stream->heard_at + RUNNING_EVENTS > readahead->events;
    return MIN(MAX_WINDOW_PAGES, memory_frames / MEMORY_DIVISOR / MAX(2, running));
}

struct stream *readahead_observe(struct readahead *readahead, struct span pages, uint32_t memory_frames)
{
    struct stream *spare = readahead->streams;
    readahead->events++;
    for (struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++) {
        if (stream->heard_at && pages.start >= stream->last.start && pages.start <= stream->ahead_end) {
            stream->heard_at = readahead->events;
            if (pages.end <= stream->last.end)
                return NULL;
            uint64_t wanted = MAX(FIRST_WINDOW_PAGES, 2 * MAX(stream->window_pages, pages.end - pages.start));
            stream->window_pages = (uint32_t)MIN(wanted, largest_window_pages(readahead, memory_frames));
            stream->last = pages;
            stream->ahead_end = MAX(stream->ahead_end, pages.end);
            return stream;
        }
        if (worth_keeping(stream) < worth_keeping(spare))
            spare = stream;
    }
    *spare = (struct stream){.last = pages, .ahead_end = pages.end, .heard_at = readahead->events};
    return NULL;
}

struct span readahead_wanted(const struct stream *stream, uint64_t disk_pages)
{
    return (struct span){stream->ahead_end, MIN(stream->last.end + stream->window_pages, disk_pages)};
}
