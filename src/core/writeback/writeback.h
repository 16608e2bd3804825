/* One disk's write-back: from a dirty frame or range record to a durable one. Everything here needs the disk's lock. */
#pragma once

#include "core/writeback/epochs.h"
#include "core/writeback/pipeline.h"
#include "core/writeback/throttle.h"

/* Stands in for a store's rate until it has been measured. */
#define WRITEBACK_GUESSED_RATE (100 * MIB)

struct writeback_config {
    const struct layout *layout;
    struct store *const *stores;
    uint64_t delay_ns, store_timeout_ns, max_rate;
    bool spills;
    struct store *journal; /* makes durability deferred */
    uint64_t run_id;

    /* Reads in the frame's invalid sectors, without which it cannot be written; or does nothing, to be asked again. */
    void (*complete_frame)(void *context, uint32_t frame, uint64_t now_ns);
    void (*health_changed)(void *context, const struct store *store, int error);
    int (*before_commit)(void *context); /* without the lock; an error counts as a failure of the journal */
    void *context;
};

struct writeback {
    struct writeback_config config;
    struct cache *cache;
    struct store_queue *store_queue;
    struct device *devices;
    unsigned device_count;
    struct epochs *epochs; /* NULL unless durability is deferred */

    uint32_t dirty_frames;
    uint64_t last_stamp_ns;
    uint64_t barrier_ns; /* since a failure, every flush waits for all that is stamped up to here */
    uint64_t first_ticket_ns, last_ticket_ns; /* of the flushes that wait, or 0 */
    uint64_t aged_through_ns;
    bool draining;
    bool wants_poll; /* a writer has given the flusher something new to consider */

    struct dirty_marks marks;
    uint64_t drain_bytes_per_second, writers_resume_ns;

    int verdict; /* set when a store has failed for too long: the error for whoever waits now */
};

/* Takes on whatever the cache holds that is not durable. `writeback` is zeroed. Returns 0 or -ENOMEM. */
int writeback_open(struct writeback *writeback, const struct writeback_config *config, struct cache *cache,
                   struct store_queue *store_queue, uint64_t now_ns);
void writeback_close(struct writeback *writeback);

/* A time later than every earlier stamp. As a flush's ticket, it covers all writes so far. */
static inline uint64_t writeback_stamp(struct writeback *writeback, uint64_t now_ns)
{
    return writeback->last_stamp_ns = MAX(now_ns, writeback->last_stamp_ns + 1);
}

/* Where the frame's page lies in the stores. */
static inline struct place writeback_place_of(const struct writeback *writeback, uint32_t frame)
{
    return layout_locate(writeback->config.layout, cache_tag(writeback->cache, frame).page * FRAME_BYTES);
}

static inline struct device *writeback_device_of(const struct writeback *writeback, uint32_t frame)
{
    return &writeback->devices[writeback_place_of(writeback, frame).member];
}

/* The longest pause between attempts on a failing store. */
static inline uint64_t writeback_retry_period_ns(const struct writeback *writeback)
{
    return clamp(writeback->config.store_timeout_ns / 8, MILLISECOND_NS, SECOND_NS);
}

/* False only while the open epoch is as large as the journal, which no writer may pass. */
bool writeback_has_room(const struct writeback *writeback);

/* When a writer may dirty another frame: a time, or NEVER_NS until some have been cleaned. */
uint64_t writeback_admits_at_ns(const struct writeback *writeback, uint64_t now_ns);

/* Whether a deferred disk is so far behind that even a write to a frame that is already dirty must wait. */
static inline bool writeback_is_late(const struct writeback *writeback, uint64_t now_ns)
{
    return writeback->epochs && epochs_are_late(writeback->epochs, now_ns);
}

/* Whether a zero or a trim may add a record now. If not, a later poll will find that it may. */
bool writeback_admits_range(const struct writeback *writeback, enum range_kind kind, uint64_t now_ns);

/* When to wake a writer that waits for that: a little later, so that it then dirties many frames without waiting. */
uint64_t writeback_wakes_writers_at_ns(const struct writeback *writeback, uint64_t now_ns);

/* The live frame has been written to. */
void writeback_dirtied(struct writeback *writeback, uint32_t frame, uint64_t now_ns);

/* The copy takes over from the original, which is about to be dropped. Call writeback_dirtied on the copy next. */
void writeback_replaced(struct writeback *writeback, uint32_t original, uint32_t copy);

/* The frame leaves the pipeline. Returns the stamp that its successor must inherit, or NEVER_NS. */
uint64_t writeback_forget(struct writeback *writeback, uint32_t frame);

/*
 * A range record has been published, over frames whose oldest stamp was inherited_ns. Unless `replaced` is NO_RANGE, it
 * covers that record of the open epoch, which is dropped.
 */
void writeback_range_added(struct writeback *writeback, uint32_t slot, uint32_t replaced, uint64_t inherited_ns,
                           uint64_t now_ns);

/* The oldest stamp that the stores do not hold durably, or NEVER_NS. */
uint64_t writeback_oldest_in_stores_ns(const struct writeback *writeback);

/* The same, but counting the journal until it is retired. */
uint64_t writeback_oldest_ns(const struct writeback *writeback);

/* Every flush whose ticket is below this has been honoured. */
uint64_t writeback_durable_before_ns(const struct writeback *writeback);

/* The rate of background writing to the pacer's store: measured or else the guess, and capped. */
uint64_t writeback_rate_of(const struct writeback *writeback, const struct pacer *pacer, uint64_t guess);

/* Whether any store, or the journal, is failing or has stopped answering. */
bool writeback_is_failing(const struct writeback *writeback);

/* Whether the verdict is only that stores have no room for data, so that they are still sent zeroes and trims. */
bool writeback_is_only_full(const struct writeback *writeback);

/* Sets the marks for the memory that the disk may use now. */
void writeback_set_memory(struct writeback *writeback, uint32_t memory_frames);

/* Starts or stops draining as the unsent data crosses a mark. */
void writeback_check_marks(struct writeback *writeback);

/* What parked requests are waiting for. */
struct writeback_demand {
    uint64_t first_ticket_ns, last_ticket_ns; /* of flushes, or 0 */
    bool lacks_room;
};

/* Sends what is due. Returns when to run again. */
uint64_t writeback_run(struct writeback *writeback, struct writeback_demand demand, uint64_t now_ns);

/* Returns NULL, or the rule that is broken. */
const char *writeback_check(const struct writeback *writeback);
