/* Keeping a clone's changes within a limit that it shares with other processes, and its cache small beside them. */
#include "core/disk/state.h"

enum {
    /* How many frames are taken from the limit at a time. */
    BATCH_FRAMES = 64,
    /* The clone's source caches the same pages, so a clone keeps only enough for its reads to go ahead. */
    MOST_CLEAN_FRAMES = 2 * MIB / FRAME_BYTES,
    MEMORY_PER_CLEAN_FRAME = 8,
};

static void note_frames(struct disk *disk, uint32_t frames)
{
    disk->outer_frames = frames;
    disk->config.outer_limit->note_frames(disk->config.outer_limit, frames);
}

/* A disk that compresses keeps the data that is in use in clean frames too, so all of its memory counts. */
static uint32_t own_frames(const struct disk *disk)
{
    const struct compress_gauge *gauge = disk->config.gauge;
    return gauge ? cache_used_frames(disk->cache) + (uint32_t)(gauge->held_bytes / FRAME_BYTES)
                 : writeback_dirty_frames(disk->writeback);
}

uint64_t outer_limit_most_frames(struct disk *disk)
{
    return disk->outer_frames + disk->config.outer_limit->room_frames(disk->config.outer_limit);
}

bool outer_limit_admits_frame(struct disk *disk)
{
    struct outer_limit *limit = disk->config.outer_limit;
    uint32_t frames = own_frames(disk);
    if (!limit || frames < disk->outer_frames)
        return true;
    /* A new worker has yet to say what it holds. */
    note_frames(disk, frames);
    uint64_t room_frames = limit->room_frames(limit);
    note_frames(disk, frames + (uint32_t)MIN(room_frames, BATCH_FRAMES));
    return room_frames > 0;
}

bool outer_limit_give_back(struct disk *disk)
{
    uint32_t frames = own_frames(disk);
    if (disk->outer_frames < frames || disk->outer_frames > frames + BATCH_FRAMES)
        note_frames(disk, frames);
    if (disk->config.policy.compresses)
        return false;
    uint32_t clean_frames = MIN(MOST_CLEAN_FRAMES, cache_limit_frames(disk->cache) / MEMORY_PER_CLEAN_FRAME);
    uint32_t keep_frames = frames + disk->fills.frames + clean_frames;
    return cache_used_frames(disk->cache) > keep_frames && cache_shrink(disk->cache, keep_frames - clean_frames / 4);
}
