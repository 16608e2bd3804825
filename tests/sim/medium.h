/* The bytes of a model store: what a read sees, what a power cut spares, and the writes between the two. */
#pragma once

#include "world.h"

enum { MEDIUM_SECTOR_BYTES = 512 };

#define NO_FLUSH UINT64_MAX

struct unflushed {
    uint64_t offset, length;
    uint64_t flush_number; /* the first flush that covers it; NO_FLUSH while the write is in flight */
    TAILQ_ENTRY(unflushed) link;
    uint8_t bytes[];
};

struct medium {
    struct world *world;
    uint64_t size_bytes;
    uint8_t *visible, *durable;
    TAILQ_HEAD(, unflushed) unflushed; /* oldest first */
};

/* Unless it is blank, it starts as a patchwork of data and zeroes. */
void medium_init(struct medium *medium, struct world *world, uint64_t size_bytes, bool blank);
void medium_destroy(struct medium *medium);

/* The new bytes are random. */
void medium_grow(struct medium *medium, uint64_t added_bytes);

/* Makes it all zeroes, like a new file. */
void medium_erase(struct medium *medium);

/* NULL bytes are zeroes. The result lives until a flush or a loss reaches the flush_number that the caller gives it. */
struct unflushed *medium_write(struct medium *medium, uint64_t offset, uint64_t length, const uint8_t *bytes);

void medium_flush(struct medium *medium, uint64_t flush_number);

/* Keeps, drops or tears each write that this flush would have covered. NO_FLUSH reaches those in flight too. */
void medium_lose(struct medium *medium, uint64_t flush_number);

/* How far, up to `length`, the sectors from `offset` are all zero or all not. */
uint64_t medium_run(const struct medium *medium, uint64_t offset, uint64_t length, bool *zero);
