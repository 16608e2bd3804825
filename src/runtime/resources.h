/* What holds a disk's bytes: its arena, and its claims on its stores. It outlasts any one engine. */
#pragma once

#include "base/base.h"
#include "config/config.h"
#include "runtime/journaling.h"
#include "store/contents/contents.h"
#include "store/lazy/lazy.h"

/* A disk's stores, or its file of --spill, and then its journal. */
struct disk_thread_shapes {
    struct store_shape all[LAYOUT_MAX_MEMBERS + 1];
};

struct resources {
    const struct disk_settings *settings;
    bool inherited; /* an earlier worker has served from it */
    struct disk_thread_shapes *shapes;
    int arena_fd;
    int spill_fd; /* meaningful once there is an arena; negative without --spill */
    struct source sources[LAYOUT_MAX_MEMBERS];
    uint64_t stripe_bytes; /* 0 with fewer than two stores */
    unsigned claim_count;  /* after a failure, also the index of the store that was refused */
    struct journaling journaling;
    struct signature contents; /* what the disk held at the start; examined only for a mount, or to choose the sector */
    uint32_t sector_bytes;     /* the logical sector to show: 512 to 4096. The disk takes any alignment regardless. */
};

/*
 * Returns -EBUSY if somebody else has a store, and -EINVAL if a store contradicts the settings. Whatever it returns,
 * call backing_release.
 */
int resources_take(struct resources *resources, const struct disk_settings *settings, uint64_t budget_bytes,
                   struct failure *failure);

int resources_open_store(const struct resources *resources, unsigned index, struct loop *loop, struct store **store,
                         struct failure *failure);

/* `undo` also removes the files that backing_take created, for a start that failed. */
void resources_release(struct resources *resources, bool undo);
