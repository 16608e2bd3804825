/*
 * A store that is as awkward as store/store.h allows, and that checks its caller's side of the contract.
 *
 * Transfers, seeks and slow zeroes queue, and latencies overlap. An operation takes effect at one moment between its
 * submission and its completion. The model outlives store_close, so that the next worker can use it.
 */
#pragma once

#include "core/arena/arena.h"
#include "islands.h"
#include "medium.h"
#include "store/store.h"

enum trim_effect { TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES };

enum { STORE_OP_COUNT = STORE_EXTENT + 1, EVERY_STORE_OP = (1 << STORE_OP_COUNT) - 1 };

struct store_limits {
    uint64_t request_ns;            /* the least that any operation occupies the device: a limit on requests a second */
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
};

struct store_fault {
    unsigned ops; /* bits by store_op */
    unsigned percent;
    int error;
    uint64_t until_ns;
    uint64_t bad_offset, bad_bytes; /* if there are any, only operations that touch these fail */
};

struct model_store {
    struct store store;
    struct world *world;
    struct store_settings settings;
    struct medium medium;
    char name[16];

    /* The caller may set these at any time. */
    struct store_fault fault;
    uint64_t hung_until_ns; /* nothing takes effect or completes before this */
    /* Until then the store is thin and nearly full: filling a page of zeroes takes a free page, and a hole frees one.
     */
    uint64_t full_until_ns, free_pages;
    bool may_submit;
    bool has_ended_flush; /* since the caller last cleared this */

    uint64_t submitted[STORE_OP_COUNT], written_bytes;
    enum store_op last_op;
    uint64_t trouble_began_ns, trouble_ended_ns; /* the latest spell of failures and hangs; 0 if there was none */

    uint64_t busy_until_ns, head_offset;
    uint64_t slowest_page_ns; /* under any earlier settings */
    uint64_t doomed_flush;    /* flushes up to this number cover writes that were lost */
    unsigned in_flight_count;
    TAILQ_HEAD(, operation) in_flight;
    TAILQ_HEAD(, operation) orphans;
};

/* Failures this close together are one spell: it leaves the caller time to back off and to catch up. */
#define TROUBLE_GAP_NS (5 * SECOND_NS)

void model_store_init(struct model_store *model, struct world *world, const struct store_settings *settings,
                      const char *name);
void model_store_destroy(struct model_store *model);

/* Call it while the store is closed. */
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
