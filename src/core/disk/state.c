/* A disk's lock, and what is read or set in one step. */
#include "core/disk/state.h"

void disk_lock(struct disk *disk)
{
    pthread_mutex_lock(&disk->lock);
}

void disk_unlock(struct disk *disk)
{
    bool wakes = (disk->wants_poll || disk->writeback.wants_poll) && !disk->poll_is_requested;
    if (wakes)
        disk->poll_is_requested = true;
    pthread_mutex_unlock(&disk->lock);
    if (wakes)
        disk->config.host->wake(disk->config.host);
}

void disk_age_hits(struct disk *disk, uint64_t now_ns)
{
    if (!hits_period_has_ended(&disk->hits, now_ns))
        return;
    disk_lock(disk);
    hits_settle(&disk->hits, now_ns);
    disk_unlock(disk);
}

bool disk_has_deleted_store(const struct disk *disk)
{
    for (unsigned member = 0; member < disk->config.store_count; member++)
        if (store_is_deleted(disk->config.stores[member]))
            return true;
    return false;
}

uint64_t disk_size(const struct disk *disk)
{
    return disk->cache.arena.size_bytes;
}

bool disk_is_read_only(const struct disk *disk)
{
    return disk->config.read_only;
}

void disk_hold_writes(struct disk *disk, bool hold)
{
    disk_lock(disk);
    disk->holds_writes = hold;
    disk->wants_poll = true;
    disk_unlock(disk);
}
