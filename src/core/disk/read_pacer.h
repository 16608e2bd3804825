/*
 * The read pacer makes reads that nobody waits for yield to those that somebody does. It is private to the disk, which
 * has one for each store. It starts zeroed.
 *
 * A store cannot be asked to let one read overtake another, so the only way to keep a miss quick is to keep the store's
 * queue short. The pacer measures how long a read takes at the idle store, and how much of the store's time a byte
 * costs. While clients miss, it allows only as many bytes in flight as the store gets through in about that latency.
 * The pacer of write-back cannot tell either figure, since a disk that is only read never writes.
 */
#pragma once

#include "base/base.h"

enum fill_purpose {
    FILL_DEMAND,        /* a request waits for it */
    FILL_AHEAD,         /* a stream is about to want it */
    FILL_FAR_AHEAD,     /* a stream will want it after that; it yields to the misses of other readers */
    FILL_BACKGROUND,    /* for a request with DISK_BACKGROUND; it yields to all of the above */
    FILL_FOR_WRITEBACK, /* it completes a frame that was written in part */
};

struct read_pacer {
    uint64_t in_flight_bytes;
    uint32_t background_reads;           /* in flight */
    uint64_t latency_ns;                 /* of a miss at the idle store, seek included; 0 until measured */
    double sample_bytes, sample_busy_ns; /* fading sums over the reads that nobody waited for */
    uint64_t end_offset;                 /* of the latest read that was sent */
    uint64_t completed_ns;               /* of the latest read */
    uint64_t clients_until_ns;           /* until then, background reads yield */
    uint64_t misses_until_ns;            /* and until then, read-ahead does */
};

/* What the pacer needs to know again when a read completes. */
struct paced_read {
    enum fill_purpose purpose;
    uint64_t offset, bytes;
    bool is_alone, follows_on; /* read_pacer_sent sets these: the store was idle; the last read ended at `offset` */
};

/* How large a read for this purpose may be now: 0 if it must wait for another to complete, and at most most_bytes. */
uint64_t read_pacer_admit_bytes(const struct read_pacer *pacer, enum fill_purpose purpose, uint64_t most_bytes,
                                uint64_t now_ns);

/* How far a stream must be read ahead to keep the store busy. More would only be wasted when the stream ends. */
uint64_t read_pacer_stream_bytes(const struct read_pacer *pacer);

void read_pacer_sent(struct read_pacer *pacer, struct paced_read *read, uint64_t now_ns);
void read_pacer_completed(struct read_pacer *pacer, const struct paced_read *read, bool succeeded, uint64_t sent_ns,
                          uint64_t now_ns);

/* Says that a read which belongs to no stream has missed. */
void read_pacer_saw_lone_miss(struct read_pacer *pacer, uint64_t now_ns);
