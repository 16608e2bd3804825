/*
 * A layer that shows a store which is only read, the *base*, with changes laid over it.
 *
 * A *map* says of each 4 KiB page whether it is the base's, is zeroes, or has been written. Written pages lie in a
 * second store, the spill file, at their own offsets. Without a spill file the layer takes zeroes and trims but no
 * writes, and the disk above it keeps its written pages in RAM.
 *
 * The map is in a memfd, so it outlives a worker. It changes only after the spill file has the bytes, and before the
 * operation is completed. A worker that dies in between has not been told of the change, so the next one sends it
 * again. Nothing here outlives a reboot.
 *
 * A trim with `reverts` set covers the whole store. It forgets every change, so that the base shows again.
 */
#pragma once

#include "base/base.h"
#include "store/store.h"

/* Returns the memfd of a map in which every page is the base's, or a negative errno. */
int overlay_create_map(uint64_t size_bytes, struct failure *failure);

/* The most memory that the map of a store of this size can take. */
uint64_t overlay_map_bytes(uint64_t size_bytes);

struct overlay_config {
    struct store *base;
    struct store *spill; /* NULL for none; otherwise at least as large as the base */
    int map_fd;          /* from overlay_create_map; it stays the caller's */
    uint64_t size_bytes; /* as given to overlay_create_map */

    /* These do what loop_post and loop_cancel do, on the stores' thread. */
    void (*post)(void *context, struct loop_task *task);
    void (*cancel)(void *context, struct loop_task *task);
    /* Optional: called before each write to the map, which is where the simulator kills the worker. */
    void (*before_map_store)(void *context);
    void *context;
};

/* Takes over the base and the spill file, and closes them even if it fails. */
int overlay_open(const struct overlay_config *config, struct store **store, struct failure *failure);
