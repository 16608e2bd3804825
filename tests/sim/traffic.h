/* The operations that a store is sent: counted, and checked against the caller's side of store/store.h. */
#pragma once

#include "store/store.h"
#include "world.h"

enum { STORE_OP_COUNT = STORE_EXTENT + 1, EVERY_STORE_OP = (1 << STORE_OP_COUNT) - 1 };

/* A store embeds one of these in its own record of each operation in flight. */
struct traffic_entry {
    struct store_io *io;
    struct store_io asked; /* as it was submitted */
    uint8_t *bytes;        /* a copy of a write's bytes, as they were submitted; the store frees it */
    TAILQ_ENTRY(traffic_entry) link;
};

struct traffic {
    struct world *world;
    const struct store *store;
    uint64_t submitted[STORE_OP_COUNT], written_bytes;
    enum store_op last_op;
    unsigned in_flight_count;
    TAILQ_HEAD(, traffic_entry) in_flight; /* oldest first */
};

void traffic_init(struct traffic *traffic, struct world *world, const struct store *store);

/* Checks and counts an operation that has just been submitted, and fills in its entry. */
void traffic_begin(struct traffic *traffic, struct traffic_entry *entry, struct store_io *io);

/* Checks that the caller has changed neither the operation nor its bytes. */
void traffic_check_unchanged(const struct traffic *traffic, const struct traffic_entry *entry);

void traffic_end(struct traffic *traffic, struct traffic_entry *entry);

/* Fails the run, naming the store and the operation, unless the condition holds. */
void traffic_require(const struct traffic *traffic, const struct store_io *io, bool condition, const char *complaint);

void traffic_trace(const struct traffic *traffic, const struct store_io *io, const char *what, int error);
