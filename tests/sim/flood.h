/* What a flood of sequential writes does to a store, and to those who share it. Tests and figures both use these. */
#pragma once

#include "load.h"

struct flood_result {
    double share, share_with_reads; /* of the model's bandwidth */
    uint64_t window_bytes, longest_write_ns;
    uint64_t write_bytes;                /* the mean length of the store's writes, without reads */
    uint64_t idle_read_ns, busy_read_ns; /* 99th percentiles */
};

struct flood_result flood_measure(struct store_timing model, uint64_t seed);

/* The share of its model's bandwidth that the disk's first store is given over the coming time. */
double flood_share_over(struct bed_disk *disk, uint64_t duration_ns);

/* A cloud disk's share while one ten times slower is flooded too. 0 gives each its own window. */
double flood_fast_share(uint64_t shared_window_bytes, uint64_t seed);

/*
 * A stream's share of a volume's bandwidth over some seconds, through a cache whose frames random reads have shuffled.
 */
double flood_volume_share(struct store_timing model, uint64_t seed);

struct credit_result {
    double share_before, share_after; /* of the bandwidth that the volume has at the time */
    uint64_t longest_write_ns;        /* a client's, across the change */
    double forecast_over_sync;        /* the time that the disk then expects a sync to take, over what it takes */
};

/* Floods a volume until its burst credit has run out, and for some seconds more. */
struct credit_result flood_past_credit(struct store_timing model, uint64_t seed);

struct commit_result {
    uint64_t longest_commit_ns;
    double share;           /* the stream's, of the bandwidth */
    uint64_t burst_wait_ns; /* for how long 64 MiB are held up that come a while after the last commit */
};

/* A client writes a page and flushes, with this pause between commits, beside a stream that has filled the cache. */
struct commit_result flood_beside_commits(struct store_timing model, struct disk_config config, uint64_t pause_ns,
                                          uint64_t seed);
