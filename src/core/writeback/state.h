/*
 * The inside of write-back, for the files of this folder. Each calls only those below it:
 *
 *   writeback.c, inspect.c the public calls
 *   flusher.c              what each pipeline sends next
 *   epochs.c               the order of writes under deferred durability
 *   journal_writer.c       committing one epoch to the journal
 *   pipeline.c             one store's way from unsent to durable
 *   backlog.c              how long the unsent frames will take, and keeping that short for flushes
 *   zeroing.c, lag.c       forecasts of how long the stores will take
 *   throttle.c             the marks, and the curve that slows writers
 */
#pragma once

#include "core/writeback/epochs.h"
#include "core/writeback/pipeline.h"
#include "core/writeback/throttle.h"

/* Stands in for a store's rate until it has been measured. */
#define WRITEBACK_GUESSED_RATE (100 * MIB)

/* Clients' flushes that have followed each other closely. It is over at ends_ns, unless another comes first. */
struct flush_series {
    uint64_t began_ns, ends_ns;
    bool is_frequent;
};

struct writeback {
    struct writeback_config config;
    struct cache *cache; /* the same as config.cache */
    struct health_config health_config;
    struct pipeline *pipelines; /* one for each member */
    unsigned pipeline_count;
    struct epochs *epochs; /* NULL unless writes are ordered */

    uint32_t dirty_frames;
    uint64_t last_stamp_ns;
    uint64_t barrier_ns; /* since a failure, every flush waits for all that is stamped up to here */
    uint64_t first_ticket_ns, last_ticket_ns; /* of the flushes that wait, or 0 */
    uint64_t drain_ticket_ns;                 /* of the latest drain that waits, or 0 */
    uint64_t aged_through_ns;                 /* frames that are stamped up to here are due because of their age */
    bool is_lowering; /* the unsent data has reached a high mark, and is not yet down to the low ones */
    struct flush_series flush_series;

    bool starts_early; /* see writeback_set_early */
    struct dirty_marks marks;
    uint64_t drain_bytes_per_second;
    uint64_t writers_resume_ns; /* the end of the throttle's delays so far */

    int timeout_error; /* set when a store has failed for too long, until writeback_take_timeout */
};

/* A time later than every earlier stamp. */
static inline uint64_t writeback_stamp(struct writeback *writeback, uint64_t now_ns)
{
    return writeback->last_stamp_ns = MAX(now_ns, writeback->last_stamp_ns + 1);
}

/* Whether clients flush so often that the backlog is kept short. */
static inline bool backlog_is_bounded(const struct writeback *writeback, uint64_t now_ns)
{
    return writeback->flush_series.is_frequent && now_ns < writeback->flush_series.ends_ns;
}

/* Where the frame's page lies in the stores. */
static inline struct place writeback_place_of(const struct writeback *writeback, uint32_t frame)
{
    return layout_locate(writeback->config.layout, cache_tag(writeback->cache, frame).page * FRAME_BYTES);
}

static inline struct pipeline *writeback_pipeline_of(const struct writeback *writeback, uint32_t frame)
{
    return &writeback->pipelines[writeback_place_of(writeback, frame).member];
}

/* The rate of background writing to the pacer's store: the measured one or else the guess, but within --max-rate. */
static inline uint64_t writeback_rate_of(const struct writeback *writeback, const struct pacer *pacer, uint64_t guess)
{
    uint64_t rate = pacer_bytes_per_second(pacer) ? pacer_bytes_per_second(pacer) : guess;
    return writeback->config.max_rate ? MIN(rate, writeback->config.max_rate) : rate;
}

/* The stamp of the oldest frame that is waiting to be sent, or NEVER_NS. */
static inline uint64_t pipeline_oldest_unsent_ns(const struct pipeline *pipeline)
{
    return pipeline->unsent.count ? cache_stamp_ns(pipeline->writeback->cache, pipeline->unsent.first) : NEVER_NS;
}
