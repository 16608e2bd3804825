/* Write-back's structures, checked against each other and the cache. */
#include "core/writeback/writeback.h"

static const char *check_list(const struct writeback *writeback, const struct frame_list *list, enum stage stage)
{
    if (!frame_list_is_sound(list))
        return "the write-back lists are sound";
    uint64_t stamp_ns = 0;
    for (uint32_t frame = list->first; frame != NO_FRAME; frame = frame_list_next(list, frame)) {
        const struct frame_use *use = cache_use(writeback->cache, frame);
        if (use->stage != stage)
            return "a frame is on the list of its stage";
        if (stage == STAGE_UNSENT && use->dirtied_ns < stamp_ns)
            return "unsent frames are in the order of their stamps";
        stamp_ns = use->dirtied_ns;
    }
    return NULL;
}

static const char *check_device(const struct writeback *writeback, const struct device *device)
{
    const char *broken = check_list(writeback, &device->unsent, STAGE_UNSENT);
    broken = broken ? broken : check_list(writeback, &device->written, STAGE_WRITTEN);
    broken = broken ? broken : check_list(writeback, &device->flushing, STAGE_FLUSHING);
    broken = broken ? broken : check_list(writeback, &device->suspect, STAGE_SUSPECT);
    if (broken)
        return broken;
    if ((device->written.count && device->written_oldest_ns == NEVER_NS) ||
        (device->flushing.count && device->flushing_oldest_ns == NEVER_NS))
        return "a stage that holds frames holds a stamp";
    for (uint32_t slot = 0; slot < RANGE_SLOTS; slot++)
        if ((device->ranges[slot].stage != STAGE_NONE) !=
            (ranges_record(&writeback->cache->ranges, slot)->members >> device->member & 1))
            return "a device has a part in each range record that names it";
    return NULL;
}

const char *writeback_check(const struct writeback *writeback)
{
    uint32_t staged = 0, dirty = 0;
    for (const struct device *device = writeback->devices; device < writeback->devices + writeback->device_count;
         device++) {
        const char *broken = check_device(writeback, device);
        if (broken)
            return broken;
        staged += device->unsent.count + device->writing_frames + device->written.count + device->flushing.count +
                  device->suspect.count;
    }
    const struct cache *cache = writeback->cache;
    for (uint32_t frame = 0; frame < cache->pool.touched; frame++) {
        bool is_dirty = cache_is_dirty(cache, frame);
        if (is_dirty != (cache_use(cache, frame)->stage != STAGE_NONE))
            return "dirty frames, and no others, are in the pipeline";
        dirty += is_dirty;
    }
    return staged == dirty && dirty == writeback->dirty_frames ? NULL : "the count of dirty frames is right";
}
