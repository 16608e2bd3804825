/* How much memory a disk may use, and giving back the rest. */
#include "core/disk/state.h"

/* Free frames are kept this long in case they are wanted again, and so that one round gives many back. */
#define RELEASE_DELAY_NS (100 * MILLISECOND_NS)
/* How often a disk that owes memory to the budget, and cannot yet pay, looks again. */
#define REPAY_PERIOD_NS (20 * MILLISECOND_NS)

void disk_release_soon(struct disk *disk, uint64_t now_ns)
{
    if (disk->release_ns != NEVER_NS)
        return;
    disk->release_ns = now_ns + RELEASE_DELAY_NS;
    disk->wants_poll = true;
}

uint32_t disk_review_memory(struct disk *disk, uint64_t now_ns)
{
    struct writeback *writeback = &disk->writeback;
    struct allowance allowance =
        budget_review(&disk->cache.account, writeback->dirty_frames, writeback->drain_bytes_per_second, now_ns);
    disk->reach_frames = allowance.reach_frames;
    if (!disk_has_store(disk))
        return allowance.keep_frames;
    writeback_set_memory(writeback, MIN(allowance.reach_frames, allowance.share_frames));
    /* Memory goes back no faster than the dirty limit falls, or writers and readers would run out of frames. */
    uint32_t needed_frames = writeback->marks.limit_frames + writeback->marks.limit_frames / 32;
    return MAX(allowance.keep_frames, MIN(needed_frames, disk->cache.account.granted));
}

uint64_t disk_manage_memory(struct disk *disk, uint64_t now_ns)
{
    uint32_t keep_frames = disk_review_memory(disk, now_ns);
    bool owes = disk_has_store(disk) && !disk->config.wired && keep_frames < disk->cache.account.granted;
    if (!owes && now_ns < disk->release_ns)
        return NEVER_NS;
    if (cache_shrink(&disk->cache, keep_frames))
        return now_ns;
    disk->release_ns = NEVER_NS;
    return owes && keep_frames < disk->cache.account.granted ? now_ns + REPAY_PERIOD_NS : NEVER_NS;
}
