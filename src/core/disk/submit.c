/* Running a request: it is checked, and then handed to its kind a slice at a time. */
#include "core/disk/state.h"

#include <errno.h>

static bool changes_data(const struct disk_request *request)
{
    return request->op == DISK_WRITE || request->op == DISK_ZERO || request->op == DISK_TRIM;
}

static bool is_flush(const struct disk_request *request)
{
    return request->op == DISK_FLUSH || request->op == DISK_SYNC || request->flags & DISK_FUA;
}

static bool needs_durability(const struct disk *disk, const struct disk_request *request)
{
    if (!disk_has_store(disk) || disk->config.spill)
        return false;
    if (request->op == DISK_SYNC)
        return true;
    if (disk->config.durability == DURABILITY_THROUGH)
        return changes_data(request);
    return is_flush(request) && !disk->writeback.epochs;
}

/* The last step of a write, zero, trim, flush or sync. */
static enum step await_durability(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (disk->writeback.epochs && is_flush(request))
        epochs_note_flush(disk->writeback.epochs, now_ns);
    if (!needs_durability(disk, request))
        return STEP_ENDED;
    /* With nothing to write no store is sent a flush, which is how a deleted file would have come to light. */
    if (writeback_oldest_ns(&disk->writeback) == NEVER_NS)
        return disk_has_deleted_store(disk) ? request_fail(request, STORE_DELETED) : STEP_ENDED;
    request->progress.ticket_ns = writeback_stamp(&disk->writeback, now_ns);
    return request_park(disk, request, WAIT_DURABLE);
}

static enum step run_slice(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (disk->is_retired)
        return request_fail(request, -ESHUTDOWN);
    if (changes_data(request) && disk->holds_writes)
        return request_park(disk, request, WAIT_RELEASE);
    enum step step = STEP_ENDED;
    switch (request->op) {
    case DISK_READ:
    case DISK_PREFETCH:
        return read_step(disk, request, now_ns);
    case DISK_EXTENTS:
        return extents_step(disk, request, now_ns);
    case DISK_WRITE:
        step = write_step(disk, request, now_ns);
        break;
    case DISK_ZERO:
    case DISK_TRIM:
        step = zero_step(disk, request, now_ns);
        break;
    case DISK_FLUSH:
    case DISK_SYNC:
        break;
    }
    return step == STEP_ENDED && !request->error ? await_durability(disk, request, now_ns) : step;
}

void request_resume(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    enum step step = run_slice(disk, request, now_ns);
    if (step == STEP_AGAIN)
        request_park(disk, request, WAIT_TURN);
    else if (step == STEP_ENDED)
        request_end(disk, request, request->error);
}

static int validate(const struct disk *disk, const struct disk_request *request)
{
    if (disk->is_retired)
        return -ESHUTDOWN;
    if (request->op == DISK_FLUSH || request->op == DISK_SYNC)
        return 0;
    if (changes_data(request) && disk->config.read_only)
        return -EROFS;
    uint64_t size = disk_size(disk);
    return request->offset > size || request->length > size - request->offset ? -EINVAL : 0;
}

static bool run_until_parked(struct disk *disk, struct disk_request *request)
{
    bool is_bulk = request->flags & DISK_BULK;
    if (request->op == DISK_READ && !is_bulk && !pageout_orders_uses(&disk->cache.pageout)) {
        read_unlocked(disk, request);
        if (request_is_through(request))
            return true;
    }
    enum step step;
    do {
        disk_lock(disk);
        uint64_t now_ns = disk_now_ns(disk);
        if (!request->progress.began_ns)
            request->progress.began_ns = now_ns;
        step = run_slice(disk, request, now_ns);
        if (step == STEP_AGAIN && is_bulk)
            step = request_park(disk, request, WAIT_TURN);
        disk_unlock(disk);
    } while (step == STEP_AGAIN);
    return step == STEP_ENDED;
}

bool disk_submit(struct disk *disk, struct disk_request *request)
{
    request->progress = (struct disk_progress){0};
    request->extent_count = 0;
    request->error = validate(disk, request);
    if (request->error)
        return true;
    enum latency_kind kind = request_latency_kind(request);
    struct latency_sample sample =
        kind == LATENCY_KINDS ? (struct latency_sample){0} : latency_draw(&disk->latency, kind);
    uint64_t began_ns = sample.weight ? disk_now_ns(disk) : 0;
    if (sample.weight && kind == LATENCY_READ)
        disk_age_hits(disk, began_ns);
    bool has_ended = run_until_parked(disk, request);
    if (has_ended && sample.weight)
        latency_record_sample(&disk->latency, sample, began_ns, disk_now_ns(disk));
    return has_ended;
}
