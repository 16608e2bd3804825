/* What page-out knows about how much a page is used, in a form that can outlast the cache. */
#include "core/cache/state.h"

enum heat cache_heat(const struct cache *cache, uint32_t frame)
{
    const struct frame_use *use = cache_use(cache, frame);
    uint8_t references = atomic_load_explicit(&use->references, memory_order_relaxed);
    /* A frame's count starts afresh when it joins the active queue. */
    if (use->queue == QUEUE_ACTIVE)
        return references ? HEAT_BUSY : HEAT_REUSED;
    return (enum heat)MIN(references, HEAT_BUSY);
}

void cache_promote(struct cache *cache, uint32_t frame)
{
    pageout_promote(&cache->pageout, frame);
}
