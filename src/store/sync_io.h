/* Store operations that are waited for: reading labels and replaying journals, before a disk is served. */
#pragma once

#include "base/base.h"
#include "store/store_inner.h"

#include <stddef.h>

/* How often to ask a store's `fence`. */
#define STORE_FENCE_PERIOD_NS (5 * MILLISECOND_NS)

/* Waits for the store's fence, and gives up rather than hang. */
int store_await_fence(struct store *store, struct failure *failure);

/* Whatever delivers the stores' completions: an event loop, or the simulator. */
struct store_driver {
    /* Returns 0 once `stop` has been called, or an error once it has given up and closed the stores. */
    int (*run)(struct store_driver *driver);
    void (*stop)(struct store_driver *driver);
};

struct loop_driver {
    struct store_driver driver;
    struct loop *loop;
};

struct loop_driver loop_driver_of(struct loop *loop);

struct store_job {
    struct store *store;
    struct store_io io; /* the caller sets op, offset and length */
    void *buffer;       /* for a read or a write, aligned as the store needs */

    struct iovec segment;
    struct job_batch *batch;
};

/* Runs up to STORE_MAX_IN_FLIGHT jobs at once, and returns the first error once all have ended. */
int store_run_jobs(struct store_driver *driver, struct store_job *jobs, size_t count);

/* One operation. A read or a write may be longer than the store's max_io_bytes. */
int store_run(struct store_driver *driver, struct store *store, enum store_op op, uint64_t offset, uint64_t length,
              void *buffer);
