/*
 * A layer that stands for a store which is not open yet. A new worker serves what is in memory at once, and opens
 * the real stores afterwards, however long that takes. Until then this layer shows the shape that the first worker
 * found, and its fence holds all I/O back. From then on it passes everything to the real store.
 */
#pragma once

#include "base/base.h"
#include "store/store.h"

#include <limits.h>

/* What a disk needs to know of a store. It is in memory that outlasts the worker, so it has no pointer. */
struct store_shape {
    char name[PATH_MAX], method[64];
    uint64_t size_bytes;
    uint32_t block_bytes, max_io_bytes;
    bool zeroes_cheaply, needs_drain;
};

void store_shape_record(struct store_shape *shape, const struct store *store);

/* Why a store cannot be used yet. */
struct store_trouble {
    int error; /* a negative errno, or 0 for no trouble */
    uint64_t since_ns;
    struct failure failure;
};

struct lazy_store;

/* Returns NULL if memory is short. The shape outlives the layer. */
struct lazy_store *lazy_store_create(const struct store_shape *shape);

/* store_close closes only the real store, so that other threads may still ask for trouble. This frees the layer. */
void lazy_store_free(struct lazy_store *lazy);

struct store *lazy_store_as_store(struct lazy_store *lazy);
bool lazy_store_is_open(const struct lazy_store *lazy);

/*
 * These two go around each try to open the real store, on the store's own thread. With no error, `real` is taken over,
 * or closed if it no longer has the shape. Returns 0 if the store is now open.
 */
void lazy_store_begin_opening(struct lazy_store *lazy);
int lazy_store_end_opening(struct lazy_store *lazy, struct store *real, int error, const struct failure *failure);

/*
 * Any thread may ask this of any kind of store, but only a lazy one has trouble. Trouble is an opening that failed
 * or hangs, or a fence that fails.
 */
struct store_trouble lazy_store_trouble(const struct store *store);
