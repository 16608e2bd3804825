#pragma once

#include "core/arena/arena.h"

struct index {
    const struct arena *arena;
    uint32_t entries, buckets_touched;
};

void index_reset(struct index *index, const struct arena *arena);

/* The frame's tag names its page, in both. */
void index_insert(struct index *index, uint32_t frame);
void index_remove(struct index *index, uint32_t frame);

/* Returns the memory of buckets that the table has shrunk out of. */
void index_release(struct index *index);
