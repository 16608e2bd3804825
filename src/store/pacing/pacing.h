/*
 * Pacing is what any writer to a store needs: what its writes cost and how much to send at once (the pacer), when to
 * retry and when to give up (health), and a queue that lets operations be chosen under a lock and submitted outside it.
 *
 * Nothing here starts a thread, reads a clock or takes a lock. The owner passes the time, and makes one call at a time.
 * The owner embeds these structs, and leaves their fields to the functions unless a struct says otherwise.
 */
#pragma once

#include "store/store.h"

/*
 * For how long a write keeps a busy store from other work. Latency, which overlaps between writes, is no part of it.
 * Each term is 0 until it has been measured.
 */
struct store_cost {
    double request_ns; /* for each request, however short */
    double byte_ns;
    double seek_ns; /* for each write that does not start where the one before it ended */
};

/* What a store did in some time, which counts only while writes were in flight. */
struct work_sample {
    uint64_t bytes, busy_ns;
    uint32_t writes, seeks, reads;
    bool was_full; /* a write had to wait, so the store had all the work that it may have */
};

/* What the pacer has learnt of its store's cost. cost.c explains how. */
struct cost_model {
    uint64_t bandwidth; /* in bytes a second, if requests and seeks were free */
    double request_ns, seek_ns;
    /* What scattered writes have lately come to, for each seek. seek_ns is what the other costs leave of that time. */
    struct work_per_seek {
        double busy_ns, bytes, requests;
    } scattered;
    double reads_per_write;    /* lately; at most 1 */
    double doubted_request_ns; /* what the last trial found, if the next has still to confirm it */
    bool has_request_cost;
    uint64_t next_trial_ns, rate_at_trial;
    struct work_sample latest;
};

/*
 * The pacer decides how long each write to one store may be, and how many bytes may be in flight.
 *
 *   throughput |      .-----------      latency |          /
 *              |    /                           |        /
 *              |  /                             |------'
 *              +------+--------> in flight      +------+--------> in flight
 *           bandwidth x latency                bandwidth x latency
 *
 * Below the knee the store idles; above it writes only queue, in front of any read. So the window is a small multiple
 * of the measured product. While the window is the limit, the measured bandwidth grows with it, which finds the knee.
 *
 * Writes are made just so long that the cost of a request is a small part of theirs, as a read may wait behind one.
 *
 * The latency is measured by a *probe*: a small write that is in flight alone. A pacer starts zeroed.
 */
struct pacer {
    uint64_t bytes_per_second, latency_ns; /* 0 until measured */
    struct cost_model cost;
    uint64_t longest_write_bytes; /* see pacer_limit_writes */
    uint64_t in_flight_bytes;
    uint32_t in_flight_writes;
    uint64_t last_latency_ns, last_write_bytes;
    uint64_t jitter_ns; /* the mean change in latency from one write to the next */
    double slack;       /* the share by which the window is widened, because latency varies */

    uint64_t latency_expires_ns, readers_until_ns;
    uint64_t doubted_latency_ns;    /* what the last probe found, if the next has still to confirm it */
    uint64_t peak_bytes_per_second; /* since the last probe */
    bool probing;                   /* a probe is in flight */

    uint64_t rate_allows_ns; /* under a cap on the rate, when the next write may go */

    struct work_sample sample; /* the one being taken */
    uint64_t busy_from_ns;
    uint32_t sample_unqueued_writes;
    uint32_t seeks_in_flight;

    uint64_t trial_bytes, trial_expires_ns; /* while the sample is a trial, the length of its writes; otherwise 0 */
    uint32_t writes_to_skip;                /* in flight since before a trial began or ended, so in no sample */
};

/* Lets writes be up to this long, if the store's cost calls for it. Without this call they are at most 1 MiB. */
void pacer_limit_writes(struct pacer *pacer, uint64_t longest_bytes);

/* The most bytes that may be in flight now. */
uint64_t pacer_window_bytes(const struct pacer *pacer, uint64_t now_ns);

/* How large the next write may be, or 0 if it must wait. Ask only when there is one to send. */
uint64_t pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns);

/* After a refusal: when to ask again even if no write has completed, or NEVER_NS. */
uint64_t pacer_admits_at_ns(const struct pacer *pacer, uint64_t now_ns);

/* Report each write twice, with the same length: when it is sent, and when it has completed. */
void pacer_sent(struct pacer *pacer, uint64_t bytes, uint64_t now_ns);
void pacer_completed(struct pacer *pacer, uint64_t bytes, bool succeeded, uint64_t sent_ns, uint64_t now_ns);

/* Says that the write just sent does not start where the one before it ended. */
void pacer_saw_seek(struct pacer *pacer);

/* Counts a write against a cap of max_rate bytes a second, which moves pacer_rate_allows_ns on. */
void pacer_charge(struct pacer *pacer, uint64_t bytes, uint64_t max_rate, uint64_t now_ns);

/* Says that a read has gone to the store. For a while the window is narrower, so that reads wait behind less. */
void pacer_saw_read(struct pacer *pacer, uint64_t now_ns);

/* Says that a write has to wait for a limit of the owner's, such as its number of buffers, and not for the window. */
void pacer_saw_backlog(struct pacer *pacer);

struct store_cost pacer_cost(const struct pacer *pacer);

/* How long the store should take for these bytes, if they lie in so many runs. It is 0 until that has been measured. */
uint64_t pacer_forecast_ns(const struct pacer *pacer, uint64_t bytes, uint64_t runs, uint64_t now_ns);

/* The rate that writes have lately reached, and the time of a lone one. Both are 0 until they have been measured. */
static inline uint64_t pacer_bytes_per_second(const struct pacer *pacer)
{
    return pacer->bytes_per_second;
}

static inline uint64_t pacer_latency_ns(const struct pacer *pacer)
{
    return pacer->latency_ns;
}

static inline uint64_t pacer_in_flight_bytes(const struct pacer *pacer)
{
    return pacer->in_flight_bytes;
}

static inline uint32_t pacer_in_flight_writes(const struct pacer *pacer)
{
    return pacer->in_flight_writes;
}

/* When the writes that were charged so far are paid for, so that the next may go. */
static inline uint64_t pacer_rate_allows_ns(const struct pacer *pacer)
{
    return pacer->rate_allows_ns;
}

/* The longest delay for one piece of work, in case its cost is far too high. The limit still holds writers back. */
#define THROTTLE_MAX_DELAY_NS (50 * MILLISECOND_NS)

/*
 * How long taking on work that costs a store cost_ns holds up the next writer, when `level` of it is already waiting.
 *
 *   delay |              /
 *         |            _/
 *         |_________.-'
 *         +---------+-----+--> level
 *               throttle limit
 *
 * Half way between the marks the delay is the work's cost, so writers settle there, at the store's speed.
 */
static inline uint64_t throttle_curve_ns(uint64_t level, uint64_t throttle, uint64_t limit, double cost_ns)
{
    if (level <= throttle)
        return 0;
    double above = (double)(level - throttle);
    double below = (double)(limit - MIN(level, limit) + 1);
    return (uint64_t)MIN(cost_ns * above / below, (double)THROTTLE_MAX_DELAY_NS);
}

/*
 * The store queue stands between an owner that has a lock and stores that belong to one thread. Operations are chosen
 * under the lock, on any thread, but submitted without it, on the stores' thread. They complete without the lock, and
 * wait here to be finished under it.
 */
struct store_queue {
    struct store_io_queue chosen;    /* under the lock */
    struct store_io_queue completed; /* only the stores' thread touches it */
    void (*wake)(void *context);
    void *context;
};

/* One operation. The owner sets `finish`, perhaps `prepare`, and all of `io` but its `done`. It may read the rest. */
struct queued_io {
    struct store_io io;
    struct store *store;
    struct store_queue *queue;
    uint64_t sent_ns;
    uint64_t waiting_since_ns; /* its timeout counts from here: sent_ns, or when its store last reported pressure */
    /* Runs without the lock, just before the submission. An error becomes that of the operation, which is not sent. */
    int (*prepare)(struct queued_io *io);
    void (*finish)(struct queued_io *io, uint64_t now_ns);
};

/* `wake` is called when an operation has completed, and asks for store_queue_finish_completed soon. */
void store_queue_init(struct store_queue *queue, void (*wake)(void *context), void *context);

/* Under the lock, on any thread: adds an operation to the chosen ones. */
void store_queue_send(struct store_queue *queue, struct queued_io *io, struct store *store, uint64_t now_ns);

/*
 * A round on the stores' thread calls these three under the lock, and then store_queue_submit without it. The first
 * dates the chosen operations to now: they have not reached their stores yet, and that wait was not the stores' fault.
 */
void store_queue_restart_clocks(struct store_queue *queue, uint64_t now_ns);
void store_queue_finish_completed(struct store_queue *queue, uint64_t now_ns);
void store_queue_take_chosen(struct store_queue *queue, struct store_io_queue *batch);
void store_queue_submit(struct store_io_queue *batch);

/*
 * Returns when to look again at an operation in flight. If that is not after now_ns, the operation is overdue. While
 * its store is full or slow on purpose (rule 7 of store.h) the timeout starts afresh, so it does not become overdue.
 */
uint64_t queued_io_watch(struct queued_io *io, uint64_t timeout_ns, uint64_t now_ns);

/* Of two operations in flight, the one that will be overdue first. `one` may be NULL, and wins a tie. */
struct queued_io *queued_io_longer_waiting(struct queued_io *one, struct queued_io *other, uint64_t now_ns);

/* The longest pause between attempts on a failing store, and between looks at one that may report pressure. */
static inline uint64_t store_retry_period_ns(uint64_t timeout_ns)
{
    return clamp(timeout_ns / 8, MILLISECOND_NS, SECOND_NS);
}

/* Health says whether a store takes writes, when to try it again, and when to stop waiting for it. */

/* The owner fills this in. Any number of `struct health` may share one. */
struct health_config {
    uint64_t timeout_ns; /* how long a store may fail or hang before `timed_out` is called */
    /* The store has begun to fail with this negative errno, or (0) has recovered. */
    void (*changed)(void *context, const struct store *store, int error);
    /* Whoever waits for the store now should get this error. It is called again for as long as the trouble lasts. */
    void (*timed_out)(void *context, int error);
    void *context;
};

struct health {
    const struct health_config *config;
    int error;
    uint64_t failing_since_ns, retry_ns, backoff_ns, next_timeout_ns;
    uint64_t failures;
};

/* `config` outlives the health. */
void health_init(struct health *health, const struct health_config *config);

/* Counts a failed operation, and sets the time of the next attempt. */
void health_fail(struct health *health, const struct store *store, int error, uint64_t now_ns);

/* Only the owner knows when all that a failure undid has been made good. It then calls this. */
void health_recover(struct health *health, const struct store *store);

/*
 * Notices a store that has stopped answering, given the operation that has waited longest for it. That operation may
 * yet succeed, so nothing has to be done again, but nobody waits for it any longer. Returns when to look again.
 */
uint64_t health_watch(struct health *health, struct queued_io *oldest, uint64_t now_ns);

/* The latest error, from the first failure until health_recover; otherwise 0. */
static inline int health_error(const struct health *health)
{
    return health->error;
}

/* The owner sends no new attempt before this time. */
static inline uint64_t health_retry_ns(const struct health *health)
{
    return health->retry_ns;
}

/* For how long the store has been failing, or 0. */
uint64_t health_failing_ns(const struct health *health, uint64_t now_ns);

/* How many operations have ever failed. */
uint64_t health_failures(const struct health *health);

/* Whether the error says that the store has no room, and cannot make any by itself. */
static inline bool error_means_full(int error)
{
    return error == -ENOSPC || error == -EDQUOT;
}
