/*
 * A plain leaf store, which takes time, has a volatile write cache, and never fails. fault_layer.h adds the faults.
 *
 * Transfers, seeks and slow zeroes queue, and latencies overlap. An operation takes effect at one moment between its
 * submission and its completion. The model outlives store_close, so that the next worker can use it.
 */
#pragma once

#include "core/arena/arena.h"
#include "islands.h"
#include "medium.h"
#include "traffic.h"

enum trim_effect { TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES };

struct store_limits {
    uint64_t request_ns;            /* the least that any operation occupies the store: a limit on requests a second */
    uint64_t seek_ns;               /* added for an operation that does not start where the last one ended */
    uint64_t zero_bytes_per_second; /* for a zero that makes no hole; 0 takes no time */
};

struct store_settings {
    uint64_t size_bytes; /* packed, if there are islands */
    struct islands islands;
    uint32_t block_bytes, max_io_bytes;
    uint64_t bytes_per_second, latency_ns;
    uint64_t jitter_ns; /* added latency, which reorders operations */
    struct store_limits limits;
    unsigned refused_ops; /* bits by store_op: these answer -EOPNOTSUPP */
    bool zeroes_cheaply, starts_blank;
    enum trim_effect trim_effect;
    uint64_t log_room_bytes; /* for the fault layer above the store */
};

struct model_store {
    struct store store;
    struct world *world;
    struct store_settings settings;
    struct medium medium;
    char name[16];
    struct traffic traffic;

    uint64_t busy_until_ns, head_offset;
    uint64_t slowest_page_ns; /* under any earlier settings */
    uint64_t last_barrier;
    TAILQ_HEAD(, operation) orphans;
};

void model_store_init(struct model_store *model, struct world *world, const struct store_settings *settings,
                      const char *name);
void model_store_destroy(struct model_store *model);

/* The new bytes are random. The layers above learn of them when they are next opened. */
void model_store_grow(struct model_store *model, uint64_t added_bytes);

/* Takes on the speeds and the refusals of `settings`, at any time. */
void model_store_change(struct model_store *model, const struct store_settings *settings);

/* While the store is closed, also takes on what it tells its next user: block size, longest write and cheap zeroes. */
void model_store_replace(struct model_store *model, const struct store_settings *settings);

/* The worker has died: what it has in flight may yet take effect, through the arena. Call it before store_close. */
void model_store_orphan(struct model_store *model, const struct arena *arena);

/* Each orphan takes effect or vanishes. */
void model_store_land_orphans(struct model_store *model);

/* Call it once the store is closed. */
void model_store_cut_power(struct model_store *model);

/* The longest that a healthy store with nothing else to do takes, or ever took, over one page. */
uint64_t model_store_page_ns(const struct model_store *model);

/* For the fault layer. */

/* NULL if the store is of another kind. */
struct model_store *model_store_of(struct store *store);

bool model_store_refuses(const struct model_store *model, enum store_op op);
uint64_t model_store_draw_latency_ns(struct model_store *model);

/* How many pages of zeroes a change would fill. For one that makes a hole, it is minus the pages that it would free. */
int64_t model_store_pages_needed(const struct model_store *model, const struct store_io *io);

/* Returns a number that stands for all the changes that have ended so far. */
uint64_t model_store_barrier(struct model_store *model);

/* Keeps, drops or tears each unflushed change from before the barrier, as a reset of a drive would. */
void model_store_lose(struct model_store *model, uint64_t barrier);
