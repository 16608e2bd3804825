/*
 * The inside of a compressed store. Each file calls only those below it:
 *
 *   layer.c       the store's calls
 *   operations.c  the work on reads, writes and erasures, a unit at a time
 *   spill.c       moving records from the heap to the spill file
 *   heap.c, record.c
 *
 * Each unit has a place of its own in the spill file. A change always puts the unit's new record in the heap, and that
 * place is written only while the map leads to the heap. So a write to the spill file that fails or is torn harms no
 * data.
 */
#pragma once

#include "store/compress/heap.h"

#include <limits.h>
#include <pthread.h>

/* The distance between the places of two units in the spill file. A record that did not compress fits. */
#define SPILL_PLACE_BYTES (COMPRESS_UNIT_BYTES + UNIT_PAGE_BYTES)
#define SPILL_BATCH_BYTES (2 * MIB)

enum {
    SPILL_BATCH_RECORDS = 128,
    /* Reads of the spill file that may be under way. With a batch, that is less than STORE_MAX_IN_FLIGHT. */
    LOAD_BUFFERS = 32,
    PEEK_HISTORY = 16384,
};

/* The work on one of the caller's operations. It has at most one operation of its own in flight at a time. */
struct operation {
    struct compress_layer *layer;
    struct store_io *io;
    uint64_t first_unit, next_unit, end_unit;
    uint64_t stale_first, stale_end; /* the units whose places in the spill file are to be trimmed at the end */
    bool has_begun;                  /* no other operation changes its units until it has ended */
    bool is_waiting;                 /* `below` is in flight */
    int error;
    struct store_io below;
    struct iovec loaded; /* the record of next_unit, from the spill file; NULL for none */
    TAILQ_ENTRY(operation) link;
};

struct spilled_record {
    struct compress_layer *layer;
    uint64_t unit;
    struct store_io write;
    struct iovec bytes;
};

/* Records go to the spill file in batches. Each is written, then all are flushed, and only then are slots freed. */
struct spilling {
    bool is_wanted, is_flushed;
    int error;     /* of a batch that made no room; it is for the writes that were waiting */
    uint64_t hand; /* the unit at which the next batch begins */
    unsigned count, in_flight;
    struct spilled_record records[SPILL_BATCH_RECORDS];
    struct store_io flush;
    char *buffer;
};

struct compress_layer {
    struct store store;
    struct compress_config config;
    char name[PATH_MAX];
    struct loop_task work;

    /* The store's thread holds the lock while it changes the heap, and other threads while they read it. */
    pthread_mutex_t lock;
    struct heap heap;

    /* These need the lock. */
    struct codec peek_codec;
    uint64_t last_peeked_page;
    uint32_t peeked[PEEK_HISTORY];

    /* The rest belongs to the store's thread. */
    struct codec codec;
    char gathered[COMPRESS_UNIT_BYTES]; /* the pages of the record that is being made */
    struct record *made;
    struct spilling spilling;
    char *load_buffers;
    uint64_t taken_load_buffers;
    unsigned begun_changes;
    TAILQ_HEAD(, operation) operations, free_operations; /* the first is in the order of submission */
    unsigned touched_count; /* the operations from here on have never been used, and so take no memory */
    struct operation all_operations[STORE_MAX_IN_FLIGHT];
};

static inline void layer_post_work(struct compress_layer *layer)
{
    layer->config.post(layer->config.context, &layer->work);
}

static inline void layer_set_entry(struct compress_layer *layer, uint64_t unit, union entry entry)
{
    pthread_mutex_lock(&layer->lock);
    heap_set(&layer->heap, unit, entry);
    pthread_mutex_unlock(&layer->lock);
}

/* ---- spill.c ---- */

/* Begins each turn. If the batch has been flushed, this frees its slots, or sets `error` for that one turn. */
void spill_end_batch(struct compress_layer *layer);

/* Starts a batch if one is wanted and the heap is near its limit. Returns whether a batch is under way. */
bool spill_run(struct compress_layer *layer);

/* Whether any of these units is in the batch. Such a unit must not change. */
bool spill_has_units(const struct compress_layer *layer, uint64_t first, uint64_t end);

/* ---- operations.c ---- */

void operations_add(struct compress_layer *layer, struct store_io *io);

/* Does about a millisecond's work, completes what has ended, and posts the layer's task again if more can be done. */
void operations_run(struct compress_layer *layer);
