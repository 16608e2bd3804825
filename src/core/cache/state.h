/* One disk's frames. Everything here needs the disk's lock; README.md has the rules. */
#pragma once

#include "core/arena/arena.h"
#include "core/cache/budget.h"
#include "core/cache/index.h"
#include "core/cache/occupancy.h"
#include "core/cache/pageout.h"
#include "core/cache/pool.h"
#include "core/cache/ranges.h"

struct cache {
    union {
        struct cache_head head;
        struct arena arena;
    };
    struct index index;
    struct occupancy occupancy;
    struct pool pool;
    struct ranges ranges;
    struct pageout pageout;
    struct account account;

    uint32_t pinned_frames;
    uint32_t inherited_frames; /* pinned until an earlier worker's writes are known to be over */
};

void cache_close(struct cache *cache);
void cache_set_flag(struct cache *cache, uint32_t frame, uint8_t flag, bool on);

static inline struct frame_use *cache_use(const struct cache *cache, uint32_t frame)
{
    return &cache->head.uses[frame];
}
