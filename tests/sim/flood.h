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
