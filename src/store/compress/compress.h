/*
 * A store that keeps its pages compressed in RAM, and may move those that do not fit to a spill file.
 *
 * Neighbouring pages are compressed together, as a *unit*. What comes of one unit is a *record*, which has a checksum.
 * Records lie in the *heap*: a memfd that outlives a worker. A worker may die at any step, and each unit is then as it
 * was before its last change or after it. Nothing here outlives a reboot, so a flush has nothing to do.
 *
 * The store starts as zeroes, and a trim is a zero. A page whose record fails its checksum reads as -EIO until it is
 * written again. Zeroes, trims and reads never need room. docs/internals/compression.md has the whole design.
 */
#pragma once

#include "base/base.h"
#include "store/store.h"

enum compression { COMPRESSION_NONE, COMPRESSION_LZ4, COMPRESSION_ZSTD, COMPRESSION_KINDS };

/* As --compress spells it. */
const char *compression_name(enum compression compression);

#define COMPRESS_UNIT_BYTES (32 * KIB)

/* The most that the store's own buffers and the compressor's tables take, beside the heap. */
#define COMPRESS_BUFFER_BYTES (5 * MIB)

/* Returns the memfd of an empty heap that can grow to ceiling_bytes, or a negative errno. */
int compress_create_heap(uint64_t ceiling_bytes, struct failure *failure);

/* The most RAM that a store of this size can hold, whatever its data. */
uint64_t compress_most_bytes(uint64_t size_bytes);

/* How much more data such a store can take in this much more RAM, even if it is scattered and does not compress. */
uint64_t compress_data_that_fits(uint64_t size_bytes, uint64_t room_bytes);

/* The size of the sparse spill file that a store of this size needs. */
uint64_t compress_spill_bytes(uint64_t size_bytes);

struct compress_layer;

/*
 * The store shares one amount of RAM with the cache above it, and this is how each learns of the other. Its owner keeps
 * it for longer than both. Any thread may use the fields that have comments.
 */
struct compress_gauge {
    /* The cache sets this. At the limit the store spills, or else fails a write that needs room with -ENOSPC. */
    _Atomic uint64_t limit_bytes;

    _Atomic uint64_t held_bytes;         /* all the RAM of the heap, with its map */
    _Atomic uint64_t data_bytes;         /* what the records in RAM expand to */
    _Atomic uint64_t spilled_bytes;      /* the room that records take in the spill file */
    _Atomic uint64_t spilled_data_bytes; /* what those expand to */
    _Atomic uint64_t checksum_errors;    /* since the gauge was made */

    struct compress_layer *_Atomic layer;
};

/* Until the store is open, only held_bytes is known. */
void compress_gauge_init(struct compress_gauge *gauge, int heap_fd);

/* Whether the store is open and has data for the page at this offset. For any thread. */
bool compress_holds(const struct compress_gauge *gauge, uint64_t offset);

/* On the store's thread: says that the limit has fallen, so that an idle store spills what no longer fits. */
void compress_review_limit(const struct compress_gauge *gauge);

struct compress_config {
    enum compression compression; /* the same each time that a heap is opened */
    int heap_fd;                  /* from compress_create_heap; it stays the caller's */
    uint64_t size_bytes;
    struct store *spill; /* NULL for none; otherwise of compress_spill_bytes at least */
    struct compress_gauge *gauge;

    /* These do what loop_post and loop_cancel do, on the store's thread. */
    void (*post)(void *context, struct loop_task *task);
    void (*cancel)(void *context, struct loop_task *task);
    /* Optional: called before each change to the heap, which is where the simulator kills the worker. */
    void (*before_heap_store)(void *context);
    void *context;
};

/*
 * Takes over the spill file, and closes it even if it fails. `store` is set before the first change to the heap, and is
 * NULL after a failure.
 */
int compress_open(const struct compress_config *config, struct store **store, struct failure *failure);
