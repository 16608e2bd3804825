/*
 * The inside of the layer, for the files of this folder. Each calls only those below it:
 *
 *   layer.c        the public calls, and the store that stands for each member
 *   requests.c     what becomes of each operation of the layer's caller
 *   checkpoint.c   writing records out to the members, and flushing those
 *   writer.c       writing records and headers to the fast store, and giving that up
 *   buffer.c       the records in RAM
 *
 * The numbered rules are those of docs/internals/write-log.md.
 */
#pragma once

#include "store/pacing/pacing.h"
#include "store/write_log/buffer.h"

enum {
    WRITER_WRITES = 16,    /* in flight to the fast store */
    MEMBER_TRANSFERS = 32, /* of a checkpoint, in flight to one member */
    /* The caller's operations that may be passed down to a member, beside those and one flush. */
    MEMBER_PASSES = STORE_MAX_IN_FLIGHT - MEMBER_TRANSFERS - 1,
};

/* An operation that the layer sends to a store of its own accord. */
struct own_io {
    struct store_io io;
    bool is_busy;
    uint64_t sent_ns;
};

/* ---- writer.c ---- */

struct log_write {
    struct own_io own;
    struct write_log *log;
    struct iovec segment;
    uint64_t record_end; /* if it is the last part of a record, the position after that; else 0 */
};

/* Each copy of the header is written and flushed in turn, so that one is always intact. */
enum header_step { HEADER_IDLE, HEADER_WRITING, HEADER_WRITTEN, HEADER_FLUSHING };

struct writer {
    struct store *store; /* NULL if it could not be opened */
    bool is_fenced;
    uint64_t fence_began_ns;

    /* Blocks before `sent` have been submitted, and whole records before `written` have completed. */
    uint64_t sent, written;
    uint64_t record_end;                    /* of the record that is being sent */
    struct log_write writes[WRITER_WRITES]; /* a ring, in the order of their positions */
    unsigned first_write, write_count;

    struct own_io flush;
    uint64_t flush_position;

    struct log_write header_write;
    char *header_block;
    enum header_step header_step;
    unsigned header_copy;
    uint64_t header_tail;
    uint32_t header_witnesses;

    /* These are for a log that has been given up. */
    uint64_t retry_ns;
    bool has_cleared_marks; /* so the members may get the records that it never flushed */
    bool is_emptied;        /* its header says that it holds nothing */

    _Atomic uint64_t written_bytes, errors;
};

/* ---- checkpoint.c ---- */

struct transfer {
    struct own_io own;
    struct member *member;
    struct iovec segments[STORE_MAX_SEGMENTS];
};

/* A *checkpoint* makes the oldest records durable in the members, so that the tail can move past them. */
struct checkpoint {
    bool is_running;
    int error; /* it will end as a failure once its transfers have */
    uint64_t end, began_ns;
    struct log_change *changes; /* those to write, sorted */
    size_t change_count;

    uint64_t goal,
        awaited_goal;        /* checkpoints follow each other until `stored` is here; a request waits for the second */
    uint64_t aging_since_ns; /* when the oldest change after the goal came, or NEVER_NS */
    uint64_t retry_ns;
    double block_cost_ns; /* how long checkpoints have lately taken for each block */
};

/* ---- requests.c ---- */

struct request {
    struct store_io *io;
    struct member *member;
    TAILQ_ENTRY(request) link;
    struct own_io passed; /* what went down to the member in its place */
    int error;

    /*
     * For a flush, the head when it came. For a change that skips the log, where the tail must first be. For a read
     * that needs the buffer, where the tail must stay until it ends.
     */
    uint64_t position;
    uint64_t changes;     /* for a flush, the member's count when it came */
    bool has_asked_drain; /* of the member */
    uint64_t logged_bytes;
    int segment; /* where its data was last reached, and how many bytes come before that segment */
    uint64_t segment_start;
};

TAILQ_HEAD(request_list, request);

/* ---- The whole ---- */

/* What has gone to a member, and how it is doing. Any thread may read these. */
struct member_totals {
    _Atomic uint64_t reads, read_bytes, writes, written_bytes, flushes;
    _Atomic uint64_t errors, bytes_per_second, latency_ns; /* of checkpoints */
    _Atomic uint64_t failing_since_ns;
    atomic_int error;
};

struct member {
    struct store store;
    struct store *below; /* NULL unless it is attached */
    struct write_log *log;
    unsigned index;
    bool is_fenced;

    /* Changes that skipped the log are counted as they complete. */
    uint64_t changes;
    uint64_t covered_changes; /* by the caller's flushes so far */
    uint64_t wanted_changes;  /* by those that wait */
    uint64_t settled_changes; /* these are durable, or their loss has been noted */
    int owed_error;           /* for the caller's next flush */
    bool wants_drain;

    /* A checkpoint's transfers are counted in the same way. */
    uint64_t transfers_ended, settled_transfers;
    size_t next_change, end_change; /* its part of the checkpoint's changes */
    unsigned transfers_busy;
    bool refuses_zeroes;
    uint64_t last_write_end;
    struct pacer pacer;
    struct health health;

    struct own_io flush;
    uint64_t flush_changes, flush_transfers; /* what it covers */

    unsigned pass_count, requests_used;
    struct request_list spare;
    struct member_totals totals;
    struct request requests[STORE_MAX_IN_FLIGHT];
    struct transfer transfers[MEMBER_TRANSFERS];
};

struct write_log {
    struct write_log_host *host;
    const char *name;
    struct write_log_tuning tuning;
    struct health_config health_config;
    struct buffer buffer;
    struct writer writer;
    struct checkpoint checkpoint;

    struct request_list waiting, passed; /* each in the order of arrival */
    int wait_error;        /* why the tail could not move just now; each request that waits for that gets it */
    uint64_t quiet_ns;     /* from when changes that no flush waits for may skip the log */
    uint64_t throttled_ns; /* the end of the throttle's delays so far */

    _Atomic enum store_pressure pressure;
    _Atomic uint64_t used_bytes, logged_bytes, skipped_bytes;

    unsigned member_count;
    struct member *members;
};

static inline uint64_t log_now_ns(const struct write_log *log)
{
    return log->host->now_ns(log->host);
}

static inline void log_wake(const struct write_log *log)
{
    log->host->wake(log->host);
}

static inline void own_io_send(struct own_io *own, struct store *store, struct store_io io, uint64_t now_ns)
{
    ASSERT(!own->is_busy);
    *own = (struct own_io){io, true, now_ns};
    store_submit(store, &own->io);
}

/* The earlier of that time, and when the operation was sent if it is in flight. */
static inline uint64_t own_io_earlier_ns(const struct own_io *own, uint64_t time_ns)
{
    return own->is_busy ? MIN(own->sent_ns, time_ns) : time_ns;
}

static inline void member_count_operation(struct member *member, const struct store_io *io)
{
    struct member_totals *totals = &member->totals;
    uint64_t bytes = io->error ? 0 : io->length;
    if (io->op == STORE_READ) {
        totals->reads++;
        totals->read_bytes += bytes;
    } else if (io->op == STORE_WRITE) {
        totals->writes++;
        totals->written_bytes += bytes;
    } else if (io->op == STORE_FLUSH) {
        totals->flushes++;
    }
}

/* What the waiting and passed requests need of the writer and of checkpoints. A position is UINT64_MAX for none. */
struct log_demand {
    uint64_t first_flush, first_drain; /* the lowest positions of those that wait */
    uint64_t tail_limit;               /* the tail must not pass this, for the sake of a read */
    enum store_pressure pressure;
    uint64_t next_ns; /* when time alone will let a request go on */
};

/* ---- writer.c ---- */

/* Returns 0 or -ENOMEM. The buffer is open. */
int writer_open(struct write_log *log);
void writer_close(struct write_log *log);

/* Gives the log up for the rest of the run. */
void writer_fail(struct write_log *log, int error);

/* Sends records and flushes, and moves the tail. Returns when to run again. */
uint64_t writer_run(struct write_log *log, const struct log_demand *demand, uint64_t now_ns);

/* ---- checkpoint.c ---- */

/* Returns 0 or -ENOMEM. The buffer is open. */
int checkpoint_open(struct write_log *log);
void checkpoint_close(struct write_log *log);

/* Says that a request waits until the members hold all before this position. */
void checkpoint_await(struct write_log *log, uint64_t position);

/* Begins, continues and ends checkpoints, and flushes the members. Returns when to run again. */
uint64_t checkpoint_run(struct write_log *log, const struct log_demand *demand, uint64_t now_ns);

/* How long the members take to free one block of the buffer. */
double checkpoint_block_cost_ns(const struct write_log *log, uint64_t now_ns);

/* Whether a member fails or seems to hang, so that waiting for the tail is no longer a wait on purpose. */
bool checkpoint_is_stuck(const struct write_log *log, uint64_t now_ns);

/* ---- requests.c ---- */

void requests_submit(struct member *member, struct store_io *io);

/* Takes each waiting request as far as it can go now, and moves those that have ended to `ended`. */
struct log_demand requests_run(struct write_log *log, struct request_list *ended, uint64_t now_ns);

/* Tells the caller of an ended request, which is on no list. */
void request_finish(struct request *request);
