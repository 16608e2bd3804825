/* What the disk does for readers in other processes. Nothing that they write is trusted. */
#include "core/arena/arena.h"
#include "core/disk/state.h"

/* The lock is held for this many words of a map at a time. */
enum { FOLD_SLICE_WORDS = 64 };

static void fold_word(struct cache *cache, uint64_t word)
{
    for (uint32_t bits = (uint32_t)word; bits; bits &= bits - 1) {
        uint64_t frame = (word >> 32) * REFERENCE_GROUP_FRAMES + (unsigned)__builtin_ctz(bits);
        if (frame < cache->pool.touched && !bitset_has(&cache->pool.holes, (uint32_t)frame) &&
            !bitset_has(&cache->pool.spare, (uint32_t)frame))
            pageout_touch(cache_use(cache, (uint32_t)frame));
    }
}

static void fold_slice(struct disk *disk, _Atomic uint64_t *words)
{
    /* The client's memory may have to be paged in, so it is never touched under the lock. */
    uint64_t taken[FOLD_SLICE_WORDS];
    unsigned count = 0;
    for (unsigned at = 0; at < FOLD_SLICE_WORDS; at++) {
        taken[count] = atomic_load_explicit(&words[at], memory_order_relaxed);
        if (taken[count]) {
            atomic_store_explicit(&words[at], 0, memory_order_relaxed);
            count++;
        }
    }
    if (!count)
        return;
    disk_lock(disk);
    for (unsigned at = 0; at < count; at++)
        fold_word(&disk->cache, taken[at]);
    disk_unlock(disk);
}

void disk_fold_references(struct disk *disk, struct reference_map *map)
{
    uint64_t hit_bytes = atomic_exchange_explicit(&map->hit_bytes, 0, memory_order_relaxed);
    disk_age_hits(disk, disk_now_ns(disk));
    hits_add_from_ram(&disk->hits, hit_bytes);
    if (atomic_exchange_explicit(&map->has_bits, 0, memory_order_relaxed) && disk_has_store(disk))
        for (unsigned at = 0; at < REFERENCE_WORDS; at += FOLD_SLICE_WORDS)
            fold_slice(disk, &map->words[at]);
    atomic_fetch_add_explicit(&map->round, 1, memory_order_relaxed);
}

void disk_sweep_holes(struct disk *disk)
{
    disk_lock(disk);
    /* A retired disk's descriptor has been closed, and its number may be another file's. */
    if (!disk->is_retired && pool_suspect_strays(&disk->cache.pool)) {
        disk->cache.index.buckets_touched = disk->cache.arena.max_buckets;
        disk_release_soon(disk, disk_now_ns(disk));
    }
    disk_unlock(disk);
}
