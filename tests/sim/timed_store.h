/* A store that takes a store's time but keeps no bytes, so it can be of any size. */
#pragma once

#include "store/store.h"
#include "world.h"

struct store_timing {
    const char *name;
    uint64_t bytes_per_second;
    uint64_t latency_ns;           /* overlaps between operations; a flush costs only this */
    uint64_t command_ns;           /* each transfer holds the store this much longer */
    uint64_t seek_ns;              /* and this much more, unless it starts where the last one ended */
    uint64_t jitter_ns;            /* up to this much is added to each latency */
    unsigned starved_flush_period; /* one flush in this many waits until no write is in flight, as behind an elevator */
    uint64_t zero_bytes_per_second; /* of zeroes and trims; 0 makes holes, in no time */
    bool refuses_zeroes;            /* so they must be written as data */
    uint64_t requests_per_second;   /* a transfer holds the store for at least one such turn, however short it is */

    /* Until it has been busy for burst_ns, the store has these limits instead, where they are not 0. */
    uint64_t burst_ns, burst_bytes_per_second, burst_requests_per_second;
};

#define USB_STICK ((struct store_timing){"USB stick", 10000000, 500 * MICROSECOND_NS, .command_ns = 300000})
#define SEEKING_DISK ((struct store_timing){"seeking disk", 150000000, 200 * MICROSECOND_NS, .seek_ns = 8000000})
#define CLOUD_DISK ((struct store_timing){"cloud disk", 100000000, .latency_ns = 2 * MILLISECOND_NS})
#define UNSTEADY_DISK ((struct store_timing){"unsteady disk", 100000000, MILLISECOND_NS, .jitter_ns = 4000000})
#define DISTANT_DISK ((struct store_timing){"distant disk", 50000000, .latency_ns = 30 * MILLISECOND_NS})
#define ELEVATOR_DISK \
    ((struct store_timing){"disk with an elevator", 100000000, 2 * MILLISECOND_NS, .starved_flush_period = 10})
#define CLOUD_VOLUME \
    ((struct store_timing){"volume of 500 requests a second", 200000000, MILLISECOND_NS, .command_ns = 2000000})
#define NVME_DISK ((struct store_timing){"NVMe", 2000000000, 80 * MICROSECOND_NS, .command_ns = 1000})
#define METERED_VOLUME(requests) \
    ((struct store_timing){"metered volume", 200000000, MILLISECOND_NS, .requests_per_second = (requests)})
/* Volumes whose burst credit runs out: one then allows fewer requests, and the other fewer bytes. */
#define REQUEST_CREDIT_VOLUME                                                                                 \
    ((struct store_timing){"volume that falls from 3000 to 250 requests a second", 200000000, MILLISECOND_NS, \
                           .requests_per_second = 250, .burst_ns = 3 * SECOND_NS, .burst_requests_per_second = 3000})
#define BYTE_CREDIT_VOLUME                                                                    \
    ((struct store_timing){"volume that falls from 250 to 40 MB/s", 40000000, MILLISECOND_NS, \
                           .requests_per_second = 500, .burst_ns = 3 * SECOND_NS,             \
                           .burst_bytes_per_second = 250000000})

struct store_counts {
    uint64_t reads, read_bytes, writes, written_bytes, flushes, drains, extent_queries;
    uint64_t backward_writes; /* that start before the end of the one before */
};

struct timed_store {
    struct store store;
    struct world *world;
    struct store_timing model;  /* the caller may change it at any time */
    struct store_counts counts; /* as submitted; the caller may clear them */
    bool is_full;               /* writes fail, and zeroes that keep their space; the caller may set it at any time */
    int drain_error;            /* what each drain gets; the caller may set it at any time, and store.needs_drain too */
    uint64_t writing_bytes;
    uint64_t credit_spent_ns; /* of the model's burst_ns; the caller may clear it, as a long rest would */
    uint64_t busy_until_ns, head, write_end;
    struct timed_operation {
        struct event event;
        struct timed_store *store;
        struct store_io *io;
    } operations[STORE_MAX_IN_FLIGHT];
};

void timed_store_init(struct timed_store *timed, struct world *world, struct store_timing model, uint64_t size_bytes);
