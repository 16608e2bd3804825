/*
 * The shipped layers between a host's disk and its model stores, in the order of store/stack/stack.h. This stands for
 * the keeper too: it holds what outlives a worker, and replays the write log before a start.
 */
#pragma once

#include "settings.h"
#include "store/read_cache/read_cache.h"
#include "store/write_log/write_log.h"

struct host;

/* A layer's call of loop_post. */
struct posted_task {
    struct event event;
    struct host *host;
    struct loop_task *task;
};

struct stacking {
    struct fault_layer *fast[FAST_STORE_KINDS]; /* NULL for those that the disk does not have */

    /* These last until the server ends, and are -1 when there is none. */
    int index_fd, buffer_fd, map_fd, heap_fd;

    /* These outlast a power cut. */
    uint64_t last_run, marked_run;
    bool has_log_failed; /* the user has been told so, and knows what to do about a refusal */
    uint64_t log_failed_ns;

    /* These belong to one worker. */
    struct store *tops[SIM_MAX_STORES]; /* what the disk is given */
    unsigned top_count;
    struct read_cache *cache;
    struct read_cache_host cache_host;
    struct write_log *log;
    struct write_log_host log_host;
    struct event cache_poll, log_poll;
    struct store *compressed;
    struct compress_gauge gauge;
    struct posted_task overlay_task, compress_task;
};

void stacking_init(struct host *host);

/* While no server runs: makes the members hold all that the write log does. Faults and cuts may interrupt it. */
void stacking_replay(struct host *host);

/* A server starts, after any replay, and ends. */
void stacking_start(struct host *host);
void stacking_end(struct host *host);

/* A worker opens the layers, finds that the last one's I/O has ended, and closes them wherever they are. */
void stacking_open(struct host *host);
void stacking_pass_fence(struct host *host);
void stacking_close(struct host *host);

/* The host has become larger. A compressed store and its spill file follow it. */
void stacking_grow(struct host *host);

/* The host's budget, delay, rate or timeout has changed. */
void stacking_retune(struct host *host);
