/*
 * Between a disk and its stores. Operations are chosen under the disk's lock, on any thread, but submitted without it,
 * on the home thread; and they complete without it, but are finished under it.
 */
#pragma once

#include "store/store.h"

struct port {
    struct store_io_queue chosen;    /* under the lock */
    struct store_io_queue completed; /* the home thread's */
    void (*wake)(void *context);
    void *context;
};

struct port_io {
    struct store_io io;
    struct store *store;
    struct port *port;
    uint64_t sent_ns;
    /* Optional: runs without the lock, just before the submission. An error is the operation's, which is not sent. */
    int (*prepare)(struct port_io *io);
    void (*finish)(struct port_io *io, uint64_t now_ns);
};

void port_init(struct port *port, void (*wake)(void *context), void *context);

/* Under the lock. The caller has set `finish`, and all of `io` but its `done`. */
void port_send(struct port *port, struct port_io *io, struct store *store, uint64_t now_ns);

/* What was chosen since the last round reaches its store only now, and the wait was not the store's fault. */
void port_restart_clocks(struct port *port, uint64_t now_ns);

/* Under the lock, on the home thread. */
void port_finish_completed(struct port *port, uint64_t now_ns);
void port_take_chosen(struct port *port, struct store_io_queue *batch);

/* Without the lock, on the home thread. */
void port_submit(struct store_io_queue *batch);
