#include "runtime/preload.h"

#include "base/base.h"

/* Enough to keep a store busy; a client's read may have to wait behind this much. */
#define STEP_BYTES (2 * MIB)

static void step_ended(struct disk_request *request)
{
    struct preload *preload = CONTAINER_OF(request, struct preload, request);
    if (request->error) {
        preload->error = request->error;
        return;
    }
    preload->loaded_bytes += request->length;
    loop_post(preload->loop, &preload->step);
}

static void take_step(struct loop_task *task)
{
    struct preload *preload = CONTAINER_OF(task, struct preload, step);
    struct disk_stats stats;
    disk_get_stats(preload->disk, &stats);
    /* Only into free memory: what clients have brought in is worth more than a guess. */
    uint64_t free_bytes = stats.available_bytes - MIN(stats.available_bytes, stats.resident_bytes);
    uint64_t offset = preload->loaded_bytes, wanted_bytes = preload->goal_bytes - offset;
    uint64_t length = MIN(wanted_bytes, MIN(STEP_BYTES, free_bytes));
    if (length == 0) {
        preload->goal_bytes = offset;
        return;
    }
    preload->request =
        (struct disk_request){.op = DISK_PREFETCH, .offset = offset, .length = length, .done = step_ended};
    if (disk_submit(preload->disk, &preload->request))
        step_ended(&preload->request);
}

void preload_start(struct preload *preload, struct loop *loop, struct disk *disk, uint64_t most_bytes)
{
    preload->loop = loop;
    preload->disk = disk;
    preload->step.run = take_step;
    preload->goal_bytes = MIN(disk_size(disk), most_bytes);
    loop_post(loop, &preload->step);
}
