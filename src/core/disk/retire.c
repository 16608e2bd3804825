/* Ending a disk while the threads that use it run on. */
#include "core/cache/cache.h"
#include "core/disk/state.h"

#include <errno.h>

void disk_retire(struct disk *disk)
{
    struct request_queue ended = TAILQ_HEAD_INITIALIZER(ended);
    disk_lock(disk);
    disk->is_retired = true;
    for (int wait = 0; wait < WAIT_KINDS; wait++)
        request_end_all(disk, &disk->waiting[wait], -ESHUTDOWN);
    for (uint64_t rest = disk->fills.busy; rest; rest &= rest - 1)
        request_end_all(disk, &disk->fills.slots[__builtin_ctzll(rest)].waiters, -ESHUTDOWN);
    for (struct extent_query *query = disk->queries; query < disk->queries + EXTENT_QUERIES; query++) {
        if (query->request)
            request_end(disk, query->request, -ESHUTDOWN);
        query->request = NULL;
    }
    TAILQ_CONCAT(&ended, &disk->ended, progress.link);
    budget_leave(&disk->cache.account);
    budget_forget_disk(disk->config.budget);
    disk_unlock(disk);

    for (struct disk_request *request; (request = request_pop(&ended));)
        request->done(request);
}

bool disk_is_retired(const struct disk *disk)
{
    return disk->is_retired;
}
