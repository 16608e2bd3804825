/*
 * Free frames, and the memory behind them. A free frame is either spare (it still has its memory) or a hole. The lowest
 * is handed out first, which keeps the data dense, so that descriptors can be given back along with their frames.
 */
#pragma once

#include "core/cache/bitset.h"
#include "core/cache/use.h"

struct pool {
    const struct arena *arena;
    struct frame_use *uses;
    struct bitset spare, holes;
    uint32_t touched; /* frames from here on are holes too */
    uint32_t used;
    uint32_t huge_pages_to_skip;
    bool wired;

    bool is_sweeping;
    uint32_t sweep_frame;  /* how far the sweep has come */
    int64_t surplus_bytes; /* the least that the arena has held beside its frames since the last sweep */
};

/* Every frame that the arena has ever touched starts out as used. */
int pool_open(struct pool *pool, const struct arena *arena, bool wired, struct failure *failure);
void pool_close(struct pool *pool);

/* How many frames the next pool_take would like to put memory behind. */
uint32_t pool_appetite(const struct pool *pool);

/* Returns NO_FRAME if that would put memory behind more than most_frames. */
uint32_t pool_take(struct pool *pool, uint32_t most_frames);
void pool_put(struct pool *pool, uint32_t frame);

/*
 * A reader without the lock may touch a hole, and that allocates it. If the arena has grown in a way that its frames do
 * not explain, this returns true, and pool_release goes on to punch every hole again.
 */
bool pool_suspect_strays(struct pool *pool);

/* Turns some spare frames into holes: a fraction of a millisecond's work. Returns whether any are left to do. */
bool pool_release(struct pool *pool);
