/*
 * From page to frame: a chained hash table in the arena. It grows and shrinks one bucket at a time (linear hashing),
 * so its size follows the data and no request pays for a rehash. Searches need no lock; changes need the disk's.
 */
#pragma once

#include "core/arena/arena_inner.h"

/* How far a search without the lock follows a chain before it gives up. */
enum { INDEX_MAX_PROBES = 32 };

static inline uint64_t reverse_bits(uint64_t word)
{
    word = (word & UINT64_C(0x5555555555555555)) << 1 | (word >> 1 & UINT64_C(0x5555555555555555));
    word = (word & UINT64_C(0x3333333333333333)) << 2 | (word >> 2 & UINT64_C(0x3333333333333333));
    word = (word & UINT64_C(0x0f0f0f0f0f0f0f0f)) << 4 | (word >> 4 & UINT64_C(0x0f0f0f0f0f0f0f0f));
    return __builtin_bswap64(word);
}

/*
 * Each bit of the hash depends only on that bit of the page and the ones above it. So strides scatter, yet a dense run
 * of pages has no collisions at any table size, and neighbours share a cache line of buckets.
 */
static inline uint32_t index_bucket(uint64_t page, uint32_t bucket_count)
{
    uint64_t mixed = reverse_bits(page) >> 24;
    mixed *= UINT64_C(0x9e3779b97f4a7c15);
    mixed ^= mixed * UINT64_C(0xbf58476d1ce4e5b8);
    uint32_t mask = UINT32_MAX >> __builtin_clz(bucket_count);
    uint32_t bucket = (uint32_t)reverse_bits(mixed << 24) & mask;
    return bucket < bucket_count ? bucket : bucket & mask >> 1;
}

static inline uint32_t index_bucket_now(const struct arena *arena, uint64_t page)
{
    uint32_t count = atomic_load_explicit(&arena->header->bucket_count, memory_order_relaxed);
    return index_bucket(page, (uint32_t)clamp(count, INDEX_MIN_BUCKETS, arena->max_buckets));
}

static inline const _Atomic uint32_t *index_head(const struct arena *arena, uint64_t page)
{
    return &arena->buckets[index_bucket_now(arena, page)];
}

/* The chain that holds the page's frames, among others. Both return NO_FRAME at its end. */
static inline uint32_t index_first(const struct arena *arena, uint64_t page)
{
    return atomic_load_explicit(index_head(arena, page), memory_order_relaxed) - 1;
}

static inline uint32_t index_next(const struct arena *arena, uint32_t frame)
{
    return atomic_load_explicit(&arena->descriptors[frame].next, memory_order_relaxed) - 1;
}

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
