#pragma once

#include <stdbool.h>
#include <stdint.h>
#include "store/store.h"
#include <errno.h>

/*
 * How many bytes may be in flight to one device.
 *
 *   throughput |      .-----------      latency |          /
 *              |    /                           |        /
 *              |  /                             |------'
 *              +------+--------> in flight      +------+--------> in flight
 *           bandwidth x latency                bandwidth x latency
 *
 * Below the knee the device idles; above it writes only queue, in front of any read. So the window is a small multiple
 * of the measured product. While the window is the limit, the measured bandwidth grows with it, which finds the knee.
 */

struct pacer {
    uint64_t bytes_per_second, latency_ns; /* 0 until measured */
    uint64_t in_flight_bytes;
    uint32_t in_flight_writes;
    uint64_t last_latency_ns, jitter_ns; /* the mean change in latency from one write to the next */
    double slack;                        /* the share by which the window is widened, because latency varies */

    uint64_t latency_expires_ns, readers_until_ns;
    uint64_t doubted_latency_ns;    /* what the last probe found, if the next has still to confirm it */
    uint64_t peak_bytes_per_second; /* since the last probe */
    bool probing;                   /* a write is in flight alone, to measure the latency afresh */

    uint64_t rate_allows_ns; /* under --max-rate, when the next write may go */

    /* The bandwidth sample being taken. It counts only time with writes in flight. */
    uint64_t sample_bytes, sample_busy_ns, busy_from_ns;
    uint32_t sample_unqueued_writes;
    bool sample_was_full;
};

uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns);

/* How large the next write may be, or 0 if it must wait. Ask only when there is one to send. */
uint64_t pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns);

void pacer_sent(struct pacer *pacer, uint64_t bytes, uint64_t now_ns);
void pacer_completed(struct pacer *pacer, uint64_t bytes, bool succeeded, uint64_t sent_ns, uint64_t now_ns);
void pacer_charge(struct pacer *pacer, uint64_t bytes, uint64_t max_rate, uint64_t now_ns);
void pacer_saw_read(struct pacer *pacer, uint64_t now_ns);

/* Whether a store takes writes, when to try it again, and when to stop waiting for it. */

struct writeback;

struct health {
    int error; /* from the first failure until health_recover */
    uint64_t failing_since_ns, retry_ns, backoff_ns, next_verdict_ns;
    uint64_t errors;
};

static inline bool error_means_full(int error)
{
    return error == -ENOSPC || error == -EDQUOT;
}

/* Sets the time of the next attempt, and write-back's verdict once the store has failed for too long. */
void health_fail(struct health *health, struct writeback *writeback, const struct store *store, int error,
                 uint64_t now_ns);

void health_recover(struct health *health, const struct writeback *writeback, const struct store *store);

/*
 * Given when the oldest operation in flight was sent, notices a store that has stopped answering. The operation may yet
 * succeed, so nothing is redone; but nobody waits for it any longer. Returns when to look again.
 */
uint64_t health_watch(struct health *health, struct writeback *writeback, const struct store *store, uint64_t sent_ns,
                      uint64_t now_ns);

/*
 * Between a disk and its stores. Operations are chosen under the disk's lock, on any thread, but submitted without it,
 * on the home thread; and they complete without it, but are finished under it.
 */

struct store_queue {
    struct store_io_queue chosen;    /* under the lock */
    struct store_io_queue completed; /* the home thread's */
    void (*wake)(void *context);
    void *context;
};

struct queued_io {
    struct store_io io;
    struct store *store;
    struct store_queue *store_queue;
    uint64_t sent_ns;
    /* Optional: runs without the lock, just before the submission. An error is the operation's, which is not sent. */
    int (*prepare)(struct queued_io *io);
    void (*finish)(struct queued_io *io, uint64_t now_ns);
};

void store_queue_init(struct store_queue *store_queue, void (*wake)(void *context), void *context);

/* Under the lock. The caller has set `finish`, and all of `io` but its `done`. */
void store_queue_send(struct store_queue *store_queue, struct queued_io *io, struct store *store, uint64_t now_ns);

/* What was chosen since the last round reaches its store only now, and the wait was not the store's fault. */
void store_queue_restart_clocks(struct store_queue *store_queue, uint64_t now_ns);

/* Under the lock, on the home thread. */
void store_queue_finish_completed(struct store_queue *store_queue, uint64_t now_ns);
void store_queue_take_chosen(struct store_queue *store_queue, struct store_io_queue *batch);

/* Without the lock, on the home thread. */
void store_queue_submit(struct store_io_queue *batch);
