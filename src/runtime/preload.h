/* --preload: reads a disk into its cache from the start, in the background, until memory is full. */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"

struct preload {
    struct loop *loop;
    struct disk *disk;
    struct loop_task step;
    struct disk_request request;

    /* Any thread may read these. It has ended once the first two are equal, or there is an error. */
    _Atomic uint64_t loaded_bytes, goal_bytes;
    atomic_int error;
};

/* On the disk's home thread, whose loop this is. `preload` is zeroed. It ends with the loop, if not before. */
void preload_start(struct preload *preload, struct loop *loop, struct disk *disk, uint64_t most_bytes);
