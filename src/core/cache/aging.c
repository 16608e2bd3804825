/* Finds the frames that nobody has used for a while, for a disk whose store holds them in less memory. */
#include "core/cache/state.h"

void cache_begin_aging(struct cache *cache)
{
    /* Otherwise a page that alone is used, over and over, would be counted once and then seem idle. */
    atomic_store_explicit(&cache->head.last_touched_page, UINT64_MAX, memory_order_relaxed);
}

bool cache_age(struct cache *cache, uint32_t frame)
{
    /* The record of a free frame may have no memory behind it. */
    if (bitset_has(&cache->free_frames.holes, frame) || !cache_use(cache, frame)->queue)
        return false;
    struct frame_use *use = cache_use(cache, frame);
    if (atomic_load_explicit(&use->references, memory_order_relaxed)) {
        atomic_store_explicit(&use->references, 0, memory_order_relaxed);
        use->idle_passes = 0;
    } else if (use->idle_passes < CACHE_IDLE_PASSES) {
        use->idle_passes++;
    }
    if (use->idle_passes < CACHE_IDLE_PASSES)
        return false;
    if (use->stage)
        pageout_launder(&cache->pageout, frame);
    return !use->stage && !frame_use_is_busy(use);
}
