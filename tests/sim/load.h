/* A client of a testbed's disk that keeps one request outstanding, and records how long each took. */
#pragma once

#include "testbed.h"

enum { LOAD_MAX_WAITS = 1 << 16 };

struct load {
    /* The caller sets these, and zeroes the rest. */
    struct bed_disk *disk;
    enum disk_op op;
    uint64_t request_bytes, start;
    uint64_t random_bytes; /* requests fall at random in this many bytes from `start`; 0 makes them sequential */
    uint64_t total_bytes;  /* 0 never ends */
    uint64_t pause_ns;     /* between requests, beyond the time that copying takes */
    unsigned flags;        /* of each request */
    bool commits;          /* each request is followed by a flush, and its wait is that of both */
    unsigned flush_period; /* a flush follows every so many requests, and must end at once; 0 is never */

    uint64_t done_bytes;
    bool is_over;

    struct event next;
    struct disk_request request;
    uint64_t sent_ns, window_began_ns, window_began_bytes;
    uint32_t wait_count;
    uint32_t *waits_us; /* the first LOAD_MAX_WAITS of the window */
};

void load_start(struct load *load);
/* Lets its request end, and frees it. */
void load_stop(struct load *load);

/* Starts the window of time that the two below describe. */
void load_begin_window(struct load *load);
double load_bytes_per_second(const struct load *load);
uint64_t load_wait_ns(struct load *load, double quantile);
