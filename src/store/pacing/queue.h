/*
 * Between a disk and its stores. Operations are chosen under the disk's lock, on any thread, but submitted without it,
 * on the home thread; and they complete without it, but are finished under it.
 */
#pragma once

#include "store/store.h"

struct store_queue {
    struct store_io_queue chosen;    /* under the lock */
    struct store_io_queue completed; /* the home thread's */
    void (*wake)(void *context);
    void *context;
};

struct queued_io {
    struct store_io io;
    struct store *store;
    struct store_queue *store_queue;
    uint64_t sent_ns;
    /* Optional: runs without the lock, just before the submission. An error is the operation's, which is not sent. */
    int (*prepare)(struct queued_io *io);
    void (*finish)(struct queued_io *io, uint64_t now_ns);
};

void store_queue_init(struct store_queue *store_queue, void (*wake)(void *context), void *context);

/* Under the lock. The caller has set `finish`, and all of `io` but its `done`. */
void store_queue_send(struct store_queue *store_queue, struct queued_io *io, struct store *store, uint64_t now_ns);

/* What was chosen since the last round reaches its store only now, and the wait was not the store's fault. */
void store_queue_restart_clocks(struct store_queue *store_queue, uint64_t now_ns);

/* Under the lock, on the home thread. */
void store_queue_finish_completed(struct store_queue *store_queue, uint64_t now_ns);
void store_queue_take_chosen(struct store_queue *store_queue, struct store_io_queue *batch);

/* Without the lock, on the home thread. */
void store_queue_submit(struct store_io_queue *batch);
