/* Following streams of reads, and learning how far they go. readahead.h has the idea. */
#include "core/disk/readahead.h"

enum {
    /* Enough for a gigabyte a second at two milliseconds. More would delay other reads, and waste more at the end. */
    MAX_WINDOW_PAGES = 512,
    /* A window is topped up by this much at a time, or by its own size, so that the store gets no tiny requests. */
    BATCH_PAGES = 32,
    /*
     * A long stream's batches grow to this fraction of what it has read, for stores that charge by the request. So
     * does its window, even beyond what seems useful, for stores that seek between streams or are unsteady.
     */
    LONG_DIVISOR = 32,
    /* All windows together are at most this fraction of the memory, so that they fit in the inactive queue. */
    MEMORY_DIVISOR = 16,
    /* A window is at most this many times what its stream has read. */
    MOST_GAIN = 2,
    /*
     * Whatever other streams did, a stream may risk this fraction of what it has read. So a long one always speeds up.
     */
    LEAST_GAIN_DIVISOR = 16,

    /* A length's counts are halved at this many streams. Fewer follow a change of workload sooner, but are noisier. */
    REMEMBERED_STREAMS = 64,
    /* Each length starts as if this many streams had passed it, so that a disk's first stream is read ahead at once. */
    ASSUMED_STREAMS = 2,

    /* A stream counts as running if it was heard of within this many reads. */
    RUNNING_EVENTS = 4 * READAHEAD_STREAMS,
    /* A stream keeps its entry through this many random reads. */
    STREAM_LIFE_EVENTS = 1024,
};

/* A page is read ahead if at least this share of comparable streams went on to use it. */
#define LEAST_CHANCE_OF_USE 0.9

/* ---- How far streams go ---- */

static uint64_t pages_of_length(unsigned length)
{
    return (uint64_t)(2 + length % 2) << length / 2;
}

/* The greatest of the counted lengths that the stream has reached. */
static unsigned length_of(const struct stream *stream)
{
    unsigned length = 0;
    while (length + 1 < READAHEAD_LENGTHS && pages_of_length(length + 1) <= stream->last.end - stream->first_page)
        length++;
    return length;
}

static void count_arrival(struct length_record *record)
{
    if (record->reached == REMEMBERED_STREAMS) {
        record->reached /= 2;
        record->passed /= 2;
    }
    record->reached++;
}

static void count_passage(struct length_record *record)
{
    if (record->passed < record->reached)
        record->passed++;
}

static bool is_running(const struct readahead *readahead, const struct stream *stream)
{
    return stream->most_pages && stream->heard_at + RUNNING_EVENTS > readahead->events;
}

/* The page up to which the stream is likely to go. */
static uint64_t likely_end(const struct readahead *readahead, const struct stream *stream)
{
    /* This stream, and those that run beside it, have been counted at lengths that they may be about to pass. */
    int undecided[READAHEAD_LENGTHS] = {0};
    for (const struct stream *other = readahead->streams; other < readahead->streams + READAHEAD_STREAMS; other++)
        if (is_running(readahead, other) && other->heard_at >= stream->began_at)
            undecided[length_of(other)]++;

    double chance = 1;
    for (unsigned length = length_of(stream); length < READAHEAD_LENGTHS; length++) {
        struct length_record record = readahead->lengths[length];
        int others = MAX(record.passed, record.reached - undecided[length]);
        chance *= (double)(record.passed + ASSUMED_STREAMS) / (others + ASSUMED_STREAMS);
        if (chance < LEAST_CHANCE_OF_USE)
            return MAX(stream->first_page + pages_of_length(length), stream->last.end);
    }
    return UINT64_MAX;
}

/* ---- Streams ---- */

static void advance(struct readahead *readahead, struct stream *stream, struct span pages, bool is_absent)
{
    bool is_new = !stream->most_pages;
    stream->most_pages = is_new ? MAX_WINDOW_PAGES : MIN(stream->most_pages + 1, MAX_WINDOW_PAGES);
    if (is_absent && pages.start >= stream->last.end && pages.end <= stream->ahead_end) {
        /* What was read ahead has been evicted unused, so the window is more than the cache keeps for this reader. */
        stream->most_pages = (uint32_t)MAX(1, (stream->ahead_end - stream->last.end) / 4);
        stream->ahead_end = pages.end;
    }

    unsigned length = length_of(stream);
    stream->last = pages;
    stream->ahead_end = MAX(stream->ahead_end, pages.end);
    unsigned new_length = length_of(stream);
    if (is_new) {
        stream->began_at = readahead->events;
        count_arrival(&readahead->lengths[new_length]);
        return;
    }
    for (; length < new_length; length++) {
        count_passage(&readahead->lengths[length]);
        count_arrival(&readahead->lengths[length + 1]);
    }
}

/* The entry with the lowest value is the one that a new stream takes. Streams that stayed short have earned little. */
static uint64_t worth_keeping(const struct stream *stream)
{
    uint64_t read_pages = stream->last.end - stream->first_page;
    return stream->heard_at + (stream->most_pages ? MIN(RUNNING_EVENTS + read_pages, STREAM_LIFE_EVENTS) : 0);
}

static bool is_within_reach(const struct stream *stream, struct span pages)
{
    return stream->heard_at && pages.start >= stream->last.start && pages.start <= stream->ahead_end;
}

struct span readahead_gap_before(const struct readahead *readahead, struct span pages)
{
    for (const struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++)
        if (is_within_reach(stream, pages))
            return (struct span){MIN(stream->last.end, pages.start), pages.start};
    return (struct span){pages.start, pages.start};
}

struct stream *readahead_observe(struct readahead *readahead, struct span pages, bool is_absent)
{
    struct stream *spare = readahead->streams;
    readahead->events++;
    for (struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++) {
        if (is_within_reach(stream, pages)) {
            stream->heard_at = readahead->events;
            if (pages.end > stream->last.end)
                advance(readahead, stream, pages, is_absent);
            return stream->most_pages ? stream : NULL;
        }
        if (worth_keeping(stream) < worth_keeping(spare))
            spare = stream;
    }
    *spare = (struct stream){
        .first_page = pages.start,
        .last = pages,
        .ahead_end = pages.end,
        .heard_at = readahead->events,
    };
    if (is_absent)
        readahead->lone_miss_at = readahead->events;
    return NULL;
}

static uint32_t share_of_memory_pages(const struct readahead *readahead, uint32_t memory_frames)
{
    uint32_t running = 0;
    for (const struct stream *stream = readahead->streams; stream < readahead->streams + READAHEAD_STREAMS; stream++)
        running += is_running(readahead, stream) && stream->ahead_end > stream->last.end;
    return memory_frames / MEMORY_DIVISOR / MAX(2, running);
}

/* A power of two, unless it is the whole window. Two batches fit in a window, so that the store always has one. */
static uint64_t batch_pages_for(uint64_t window_pages, uint64_t read_pages)
{
    uint64_t most_pages = MIN(MIN(window_pages / 2, read_pages / LONG_DIVISOR), READAHEAD_MOST_BATCH_PAGES);
    uint64_t pages = BATCH_PAGES;
    while (2 * pages <= most_pages)
        pages *= 2;
    return MIN(pages, window_pages);
}

struct span readahead_wanted(const struct readahead *readahead, const struct stream *stream, uint32_t memory_frames,
                             uint64_t enough_pages)
{
    uint64_t position = stream->last.end, read_pages = position - stream->first_page;
    uint64_t request_pages = position - stream->last.start;
    uint64_t least_pages = read_pages / LEAST_GAIN_DIVISOR;
    /* To read a part of the next request ahead would not spare that request its wait. */
    if (least_pages < MIN(request_pages, BATCH_PAGES))
        least_pages = 0;
    uint64_t likely_pages = likely_end(readahead, stream) - position;
    /* The window is topped up only once for each request or batch, so it needs that much to spare. */
    uint64_t useful_pages = MAX(enough_pages, BATCH_PAGES) + MAX(request_pages, BATCH_PAGES);
    useful_pages = MAX(useful_pages, read_pages / LONG_DIVISOR);
    uint64_t most_pages = MIN(stream->most_pages, share_of_memory_pages(readahead, memory_frames));
    uint64_t window_pages = MAX(least_pages, MIN(likely_pages, MOST_GAIN * read_pages));
    window_pages = MIN(window_pages, MIN(useful_pages, most_pages));

    struct span wanted = {stream->ahead_end, stream->ahead_end};
    if (position + window_pages <= wanted.start)
        return wanted;
    /* End at a whole batch, unless that would outgrow the memory or go far beyond where the stream may end. */
    uint64_t batch_pages = batch_pages_for(window_pages, read_pages);
    uint64_t end = round_up(position + window_pages, batch_pages);
    end = MIN(end, round_down(position + MAX(most_pages, 2 * batch_pages), batch_pages));
    end = MIN(end, position + MAX(likely_pages, 2 * least_pages));
    wanted.end = MAX(wanted.start, end);
    return wanted;
}
