/*
 * A read cache over model stores, with a model SSD, and the checks that go with it. The rig plays the disk above the
 * cache, the keeper that loads and saves it, and the power supply.
 *
 * Every read must return what its store holds, except where a change was in flight with it, or a flush that may fail.
 */
#pragma once

#include "fault_layer.h"
#include "store/read_cache/read_cache.h"

#define PAGE (4 * KIB)

enum { RIG_MAX_MEMBERS = 3, RIG_MAX_REQUESTS = 32, RIG_NO_CUT = -1 };

/* What the cache can be doing when the power fails. */
enum cache_step {
    STEP_LOAD_FLUSH_STORE,
    STEP_LOAD_READ_HEADER,
    STEP_LOAD_READ_STORE,
    STEP_LOAD_READ_INDEX,
    STEP_LOAD_WRITE_HEADER,
    STEP_LOAD_FLUSH,
    STEP_IDLE,
    STEP_READ_SSD,
    STEP_WRITE_SEGMENT,
    STEP_READ_STORE,
    STEP_CHANGE_STORE,
    STEP_FLUSH_STORE,
    STEP_SAVE_READ_STORE,
    STEP_SAVE_WRITE,
    STEP_SAVE_FLUSH,
    STEP_SAVE_WRITE_HEADER,
    STEP_SAVE_FLUSH_HEADER,
    STEP_COUNT,
};

struct cache_tally {
    uint64_t hit_pages, checked_pages, warm_starts, deaths, cuts[STEP_COUNT];
};

struct rig_store {
    struct model_store model;
    struct fault_layer faults;
};

struct rig_request {
    struct store_io io;
    struct cache_rig *rig;
    unsigned member;
    bool is_in_flight, is_unchecked;
    struct iovec segments[2];
};

struct cache_rig {
    /* The caller sets these before cache_rig_init. */
    struct store_settings store_settings, ssd_settings;
    unsigned member_count;
    uint32_t segment_pages;
    uint64_t timeout_ns;

    /* The caller may change these at any time. */
    struct read_cache_stores sync; /* its head_bytes and sample_pages */
    uint64_t stamp;
    int steps_before_cut;  /* the power fails in the load or save that runs out of these; or RIG_NO_CUT */
    bool flushes_may_fail; /* set it before a store's flushes are made to fail */

    struct world world;
    struct cache_tally tally;
    struct rig_store members[RIG_MAX_MEMBERS], ssd;
    int index_fd; /* negative while the server is down */
    struct read_cache *cache;
    struct store *tops[RIG_MAX_MEMBERS];
    int ssd_error; /* as last reported */

    struct read_cache_host host;
    struct event poll;
    struct rig_request requests[RIG_MAX_REQUESTS];
    unsigned in_flight_count;
    bool is_submitting, is_saving;
    enum cache_step last_step;
};

/* The world must have been initialised. */
void cache_rig_init(struct cache_rig *rig);
void cache_rig_destroy(struct cache_rig *rig);

/* Creates and loads an index, and returns what read_cache_load does. After a cut, the server is down again. */
int cache_rig_load(struct cache_rig *rig);

/* A worker opens the cache, and closes it at a stop or by dying. What it has in flight may yet take effect. */
void cache_rig_open(struct cache_rig *rig);
void cache_rig_close(struct cache_rig *rig);

/* Returns what read_cache_save does. */
int cache_rig_save(struct cache_rig *rig);

/* The keeper ends, and the index with it. */
void cache_rig_end(struct cache_rig *rig);

void cache_rig_cut_power(struct cache_rig *rig);

/* Leaves the closed index as a worker might that died while it changed it. */
void cache_rig_scramble_index(struct cache_rig *rig);

/* A write has random bytes. Returns NULL if too many requests are in flight, or if two changes would overlap. */
struct rig_request *cache_rig_submit(struct cache_rig *rig, unsigned member, enum store_op op, uint64_t offset,
                                     uint64_t length);

/* Runs one event. Returns false if none is due by then. */
bool cache_rig_step(struct cache_rig *rig, uint64_t limit_ns);
void cache_rig_run_for(struct cache_rig *rig, uint64_t duration_ns);
void cache_rig_finish_requests(struct cache_rig *rig);

struct tier_status cache_rig_status(const struct cache_rig *rig);

/* Overwrites a range with random bytes, durably and behind the cache's back. */
void rig_store_scribble(struct rig_store *store, uint64_t offset, uint64_t length);
