/*
 * Changes the index, which core/arena/arena.h describes and searches. Readers without the lock may be in a chain at any
 * time, so the index's version is odd during each change.
 */
#include "core/cache/state.h"

/* Two buckets for each entry keep chains short. It shrinks only at four, so a steady cache does not keep resizing. */
enum { GROW_TO_BUCKETS_PER_ENTRY = 2, SHRINK_TO_BUCKETS_PER_ENTRY = 4 };

static uint32_t get(const _Atomic uint32_t *link)
{
    return atomic_load_explicit(link, memory_order_relaxed);
}

static void put(_Atomic uint32_t *link, uint32_t value)
{
    atomic_store_explicit(link, value, memory_order_relaxed);
}

/* The fence keeps the changes to chains after the odd version, and the release keeps them before the even one. */
static void begin_change(const struct arena *arena)
{
    _Atomic uint64_t *version = &arena->header->index_version;
    atomic_store_explicit(version, atomic_load_explicit(version, memory_order_relaxed) | 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

static void end_change(const struct arena *arena)
{
    _Atomic uint64_t *version = &arena->header->index_version;
    atomic_store_explicit(version, atomic_load_explicit(version, memory_order_relaxed) + 1, memory_order_release);
}

static _Atomic uint32_t *bucket_of(const struct arena *arena, uint32_t frame)
{
    return &arena->buckets[index_bucket(arena_tag(arena, frame).page, get(&arena->header->bucket_count))];
}

static void push(const struct arena *arena, uint32_t frame)
{
    _Atomic uint32_t *bucket = bucket_of(arena, frame);
    put(&arena->descriptors[frame].next, get(bucket));
    put(bucket, frame + 1);
}

/* Takes one bucket's chain and files it again in a table of the new size. */
static void resize(const struct arena *arena, uint32_t bucket, uint32_t bucket_count)
{
    uint32_t frame = get(&arena->buckets[bucket]) - 1;
    put(&arena->buckets[bucket], 0);
    put(&arena->header->bucket_count, bucket_count);
    while (frame != NO_FRAME) {
        uint32_t next = index_next(arena, frame);
        push(arena, frame);
        frame = next;
    }
}

void index_reset(struct index *index, const struct arena *arena)
{
    *index = (struct index){.arena = arena, .buckets_touched = arena->max_buckets};
    begin_change(arena);
    put(&arena->header->bucket_count, INDEX_MIN_BUCKETS);
    for (uint32_t bucket = 0; bucket < INDEX_MIN_BUCKETS; bucket++)
        put(&arena->buckets[bucket], 0);
    end_change(arena);
}

void index_insert(struct index *index, uint32_t frame)
{
    const struct arena *arena = index->arena;
    begin_change(arena);
    index->entries++;
    uint32_t count = get(&arena->header->bucket_count);
    for (; count < (uint64_t)index->entries * GROW_TO_BUCKETS_PER_ENTRY; count++) {
        put(&arena->buckets[count], 0);
        resize(arena, count & UINT32_MAX >> 1 >> __builtin_clz(count), count + 1);
    }
    index->buckets_touched = MAX(index->buckets_touched, count);
    push(arena, frame);
    end_change(arena);
}

void index_remove(struct index *index, uint32_t frame)
{
    const struct arena *arena = index->arena;
    begin_change(arena);
    _Atomic uint32_t *link = bucket_of(arena, frame);
    while (get(link) != frame + 1)
        link = &arena->descriptors[get(link) - 1].next;
    put(link, get(&arena->descriptors[frame].next));

    ASSERT(index->entries);
    index->entries--;
    uint64_t most = MAX(INDEX_MIN_BUCKETS, (uint64_t)index->entries * SHRINK_TO_BUCKETS_PER_ENTRY);
    for (uint32_t count = get(&arena->header->bucket_count); count > most; count--)
        resize(arena, count - 1, count - 1);
    end_change(arena);
}

void index_release(struct index *index)
{
    const uint32_t per_page = FRAME_BYTES / sizeof(uint32_t);
    uint32_t count = get(&index->arena->header->bucket_count);
    uint64_t keep = round_up(count, per_page), end = round_up(index->buckets_touched, per_page);
    if (keep < end)
        arena_punch(index->arena, (const void *)&index->arena->buckets[keep], (end - keep) * sizeof(uint32_t));
    index->buckets_touched = count;
}
