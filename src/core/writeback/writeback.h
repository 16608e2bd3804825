/*
 * Write-back takes one disk's dirty frames and range records, and makes them durable in its stores. It also says when
 * writers must wait for that.
 *
 * Each change gets a *stamp*: the time, made unique. A flush takes a stamp too, as its *ticket*, and is honoured once
 * everything with an earlier stamp is durable. A *member* is one of the disk's stores, by its index in the layout.
 *
 * Everything here needs the disk's lock. Operations go to the disk's store queue, so no call reaches a store directly.
 */
#pragma once

#include "core/cache/cache.h"
#include "store/pacing/pacing.h"

struct writeback;

enum { NO_RANGE = RANGE_SLOTS };

/* All that it points to outlives the write-back. */
struct writeback_config {
    struct cache *cache;
    struct store_queue *store_queue;
    const struct layout *layout;
    struct store *const *stores;
    uint64_t delay_ns, store_timeout_ns, max_rate;

    /* These are as in `struct disk_policy`. A disk that writes lazily has one store. */
    bool store_is_read_only, flushes_are_free, writes_lazily, holds_changes, orders_writes;
    bool compresses;
    struct store *journal; /* with orders_writes */
    uint64_t run_id;       /* with orders_writes: random, and new for each worker */

    /* Write-back sets this flag when writeback_run has something new to do. The owner clears it. */
    bool *wants_poll;
    /* Asks for a frame's invalid sectors to be read, as it cannot be written without them. It may be asked again. */
    void (*complete_frame)(void *context, uint32_t frame, uint64_t now_ns);
    void (*health_changed)(void *context, const struct store *store, int error);
    int (*before_commit)(void *context); /* called without the lock; an error counts as a failure of the journal */
    void *context;
};

/* Takes on whatever the cache holds that is not durable. Returns 0 or -ENOMEM. Close `*result` either way. */
int writeback_open(const struct writeback_config *config, struct writeback **result, uint64_t now_ns);

/* Writes nothing. `writeback` may be NULL. */
void writeback_close(struct writeback *writeback);

/* Replaces these three values of the configuration. */
void writeback_retune(struct writeback *writeback, uint64_t delay_ns, uint64_t max_rate, uint64_t store_timeout_ns);

/* ---- Admitting writers ---- */

/* Sets the limits on dirty data for the memory that the disk may use now. Returns how many frames may be dirty. */
uint32_t writeback_set_memory(struct writeback *writeback, uint32_t memory_frames);

/* Whether the next writeback_set_memory has the flusher start when only a quarter of the limit is unsent. */
void writeback_set_early(struct writeback *writeback, bool starts_early);

/* With holds_changes: how many frames may be dirty on a disk of this size, in this much memory. */
uint32_t writeback_holding_limit(uint64_t size_bytes, uint32_t memory_frames);

/* Whether as many frames are dirty as may be. With holds_changes, only a zero or a trim changes that. */
bool writeback_is_at_limit(const struct writeback *writeback);

/* False only while the open epoch is as large as the journal. No writer may pass that limit. */
bool writeback_has_room(const struct writeback *writeback);

/* When a writer may dirty another frame: a time, or NEVER_NS until some have been cleaned. */
uint64_t writeback_admits_at_ns(const struct writeback *writeback, uint64_t now_ns);

/* When to wake a writer that waits for that. It is a little later, so that the writer then dirties many frames. */
uint64_t writeback_wakes_writers_at_ns(const struct writeback *writeback, uint64_t now_ns);

/*
 * With orders_writes: whether the disk is so far behind that even a write to a frame that is dirty already must wait.
 */
bool writeback_is_late(const struct writeback *writeback, uint64_t now_ns);

/* With writes_lazily: whether the store is healthy and is cleaning frames, or about to, so that one is worth a wait. */
bool writeback_is_cleaning(const struct writeback *writeback);

/* Whether a zero or a trim may add a record now. If not, a later poll will find that it may. */
bool writeback_admits_range(const struct writeback *writeback, enum range_kind kind, uint64_t now_ns);

/* The most pages that a new record of this kind may cover. */
uint64_t writeback_range_limit_pages(const struct writeback *writeback, enum range_kind kind);

/* ---- Reporting changes ---- */

/* Says that the live frame has been written to. */
void writeback_dirtied(struct writeback *writeback, uint32_t frame, uint64_t now_ns);

/*
 * If both of these are true, a write to the frame's dirty sectors need not be reported. They only read, so they need no
 * lock as long as nothing changes write-back meanwhile.
 */
bool writeback_takes_overwrites(const struct writeback *writeback);
bool writeback_may_overwrite(const struct writeback *writeback, uint32_t frame);

/* Says that the copy takes over from the original, which is about to be dropped. Call writeback_dirtied on it next. */
void writeback_replaced(struct writeback *writeback, uint32_t original, uint32_t copy);

/* Takes the frame out of its pipeline. Returns the stamp that whatever replaces it must inherit, or NEVER_NS. */
uint64_t writeback_forget(struct writeback *writeback, uint32_t frame);

/*
 * Says that a range record has been published, over frames whose oldest stamp was inherited_ns. Unless `replaced` is
 * NO_RANGE, the new record covers the open epoch's record in that slot, which is dropped.
 */
void writeback_range_added(struct writeback *writeback, uint32_t slot, uint32_t replaced, uint64_t inherited_ns,
                           uint64_t now_ns);

/* ---- Flushes and drains ---- */

/*
 * With orders_writes: says that a client has flushed, so that no later write may survive a crash without the earlier.
 */
void writeback_note_flush(struct writeback *writeback, uint64_t now_ns);

/*
 * Says that a client has sent a flush that waits for the stores. While such flushes are frequent, little stays dirty.
 */
void writeback_saw_client_flush(struct writeback *writeback, uint64_t now_ns);

/* A ticket for a flush or a drain. It is later than every stamp so far. */
uint64_t writeback_take_ticket(struct writeback *writeback, uint64_t now_ns);

/* The oldest stamp that is not yet durable in the stores and retired from the journal, or NEVER_NS. */
uint64_t writeback_oldest_ns(const struct writeback *writeback);

/* Every flush whose ticket is below this has been honoured. */
uint64_t writeback_durable_before_ns(const struct writeback *writeback);

/*
 * For a drain ticket below this, all that was durable when it was taken has gone all the way down (rule 6 of store.h).
 * It is NEVER_NS if no store needs a drain.
 */
uint64_t writeback_drained_before_ns(const struct writeback *writeback);

/* ---- The disk's reads, which go to the same stores ---- */

/* Says that a client's read has been sent to the member, so that writes should leave room for reads. */
void writeback_saw_read(struct writeback *writeback, unsigned member, uint64_t now_ns);

/* Says that a read which complete_frame asked for has failed, so that the frame cannot be written yet. */
void writeback_read_failed(struct writeback *writeback, unsigned member, int error, uint64_t now_ns);

/*
 * Says that a read is overdue. Write-back may need that very page, or its buffer, so it times out too if it has work.
 */
void writeback_read_timed_out(struct writeback *writeback, unsigned member);

bool writeback_member_is_failing(const struct writeback *writeback, unsigned member);

/* ---- Running ---- */

/* What parked requests are waiting for. A ticket is 0 if there is no such request. */
struct writeback_demand {
    uint64_t first_ticket_ns, last_ticket_ns; /* of flushes */
    uint64_t drain_ticket_ns;                 /* of the latest drain */
    bool lacks_room;
};

/* Sends what is due. Returns when to run again. */
uint64_t writeback_run(struct writeback *writeback, struct writeback_demand demand, uint64_t now_ns);

/*
 * Call it after each run. Returns true if the stores have only now begun to fail, which frees writers that were held
 * back only to bound the lag. They should have a round before any timeout is taken.
 */
bool writeback_review_lag(struct writeback *writeback, uint64_t now_ns);

struct writeback_timeout {
    int error;         /* for all who wait for write-back now; 0 unless a store has failed for too long */
    bool is_only_full; /* the stores only lack room for data, so zeroes and trims are still sent, and may wait on */
};

/* Returns a timeout once. While a store goes on failing, new ones follow. */
struct writeback_timeout writeback_take_timeout(struct writeback *writeback);

/* ---- Looking on ---- */

uint32_t writeback_dirty_frames(const struct writeback *writeback);

/* How fast dirty data should become durable, in bytes a second. */
uint64_t writeback_drain_rate(const struct writeback *writeback);

/* The levels of dirty data that write-back steers by. */
struct dirty_marks {
    uint32_t low_frames, high_frames; /* of unsent data: the flusher starts at the high mark and stops at the low one */
    uint32_t throttle_frames, limit_frames; /* of all dirty data: writers slow down at one, and wait at the other */
    uint32_t flush_frames;                  /* this much written data is worth a store flush */
};

/* The writes to one member, or to the journal. */
struct writeback_store_stats {
    uint64_t in_flight_bytes, window_bytes, bytes_per_second, latency_ns;
    uint64_t written_bytes, writes, flushes, errors;
    int error;
    uint64_t failing_ns;
};

struct writeback_stats {
    struct dirty_marks marks;
    uint64_t writing_ns; /* how long the stores should take for the dirty frames; NEVER_NS until it is measured */
    uint64_t zeroing_ns; /* how long the stores should take for the range records that they still lack */
    uint64_t oldest_in_stores_ns; /* the oldest stamp that the stores do not hold durably, or NEVER_NS */
    uint64_t oldest_unsafe_ns;    /* when the first write that a power cut would lose was made, or NEVER_NS */
    uint64_t unjournaled_frames;  /* at most this many must go to the journal before they go to their place */
    struct writeback_store_stats journal;
};

struct writeback_stats writeback_get_stats(const struct writeback *writeback, uint64_t now_ns);
struct writeback_store_stats writeback_member_stats(const struct writeback *writeback, unsigned member,
                                                    uint64_t now_ns);

/* For tests: checks write-back's structures against each other and the cache. Returns NULL, or the broken rule. */
const char *writeback_check(const struct writeback *writeback);
