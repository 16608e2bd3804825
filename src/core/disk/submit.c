/* Running a request: it is checked, done a slice at a time, and then held until it is as durable as promised. */
#include "core/disk/state.h"

#include <errno.h>
#include <sched.h>

static bool changes_data(const struct disk_request *request)
{
    return request->op == DISK_WRITE || request->op == DISK_ZERO || request->op == DISK_TRIM;
}

static bool is_flush(const struct disk_request *request)
{
    return request->op == DISK_FLUSH || request->op == DISK_SYNC || request->flags & DISK_FUA;
}

/* ---- A change, a flush or a sync may wait for durability. A sync then waits for the stores to drain. ---- */

static bool needs_durability(const struct disk *disk, const struct disk_request *request)
{
    const struct disk_policy *policy = &disk->config.policy;
    if (!disk_has_store(disk) || policy->flushes_are_free)
        return false;
    if (request->op == DISK_SYNC)
        return true;
    if (policy->writes_through)
        return changes_data(request);
    return is_flush(request) && !policy->flush_does_not_wait;
}

static bool orders_later_writes(const struct disk *disk, const struct disk_request *request)
{
    return disk->config.policy.orders_writes && is_flush(request);
}

static bool needs_drain(const struct disk *disk, const struct disk_request *request)
{
    return request->op == DISK_SYNC && !disk->config.policy.store_is_read_only &&
           writeback_drained_before_ns(disk->writeback) != NEVER_NS;
}

/*
 * Once a store's file has been deleted, not even what was flushed to it is durable. A flush of that store would say so,
 * but a store that had nothing to write is sent none.
 */
static int check_for_deleted_store(const struct disk *disk)
{
    for (unsigned member = 0; member < disk->config.store_count; member++)
        if (store_is_deleted(disk->config.stores[member]))
            return STORE_DELETED;
    return 0;
}

static enum step take_ticket(struct disk *disk, struct disk_request *request, enum wait wait, uint64_t now_ns)
{
    request->progress.ticket_ns = writeback_take_ticket(disk->writeback, now_ns);
    return request_park(disk, request, wait);
}

static enum step await_durability(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (orders_later_writes(disk, request))
        writeback_note_flush(disk->writeback, now_ns);
    if (!needs_durability(disk, request))
        return STEP_ENDED;
    if (request->op != DISK_SYNC && !disk->config.policy.writes_through)
        writeback_saw_client_flush(disk->writeback, now_ns);
    if (writeback_oldest_ns(disk->writeback) != NEVER_NS)
        return take_ticket(disk, request, WAIT_DURABLE, now_ns);
    request->error = check_for_deleted_store(disk);
    return !request->error && needs_drain(disk, request) ? take_ticket(disk, request, WAIT_DRAINED, now_ns)
                                                         : STEP_ENDED;
}

static bool has_ticket_before(const struct request_queue *queue, uint64_t before_ns)
{
    return !TAILQ_EMPTY(queue) && TAILQ_FIRST(queue)->progress.ticket_ns < before_ns;
}

static void settle_flushes(struct disk *disk, uint64_t now_ns)
{
    struct request_queue *queue = &disk->waiting[WAIT_DURABLE];
    uint64_t before_ns = TAILQ_EMPTY(queue) ? 0 : writeback_durable_before_ns(disk->writeback);
    if (!has_ticket_before(queue, before_ns))
        return;
    int error = check_for_deleted_store(disk);
    while (has_ticket_before(queue, before_ns)) {
        struct disk_request *request = request_pop(queue);
        /* Invariant 3: nothing that was acknowledged before the flush began is still on its way. */
        ASSERT_SLOW(request->progress.ticket_ns < writeback_oldest_ns(disk->writeback));
        if (!error && needs_drain(disk, request))
            take_ticket(disk, request, WAIT_DRAINED, now_ns);
        else
            request_end(disk, request, error);
    }
}

void request_settle_tickets(struct disk *disk, uint64_t now_ns)
{
    settle_flushes(disk, now_ns);
    struct request_queue *drains = &disk->waiting[WAIT_DRAINED];
    uint64_t before_ns = TAILQ_EMPTY(drains) ? 0 : writeback_drained_before_ns(disk->writeback);
    while (has_ticket_before(drains, before_ns))
        request_end(disk, request_pop(drains), 0);
}

/* ---- Slices ---- */

/* A request that a reset has overtaken starts again, so that all of it comes after the reset. */
static void start_again(const struct disk *disk, struct disk_request *request)
{
    request->progress =
        (struct disk_progress){.began_ns = request->progress.began_ns, .resets = cache_resets(disk->cache)};
    request->extent_count = 0;
}

static enum step run_slice(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    if (disk->is_retired)
        return request_fail(request, -ESHUTDOWN);
    if (disk_is_resetting(disk))
        return request_park(disk, request, WAIT_RESET);
    if (request->op != DISK_RESET && request->progress.resets != cache_resets(disk->cache))
        start_again(disk, request);
    if (changes_data(request) && disk->holds_writes)
        return request_park(disk, request, WAIT_RELEASE);
    enum step step = STEP_ENDED;
    switch (request->op) {
    case DISK_READ:
    case DISK_PREFETCH:
        return read_step(disk, request, now_ns);
    case DISK_EXTENTS:
        return extents_step(disk, request, now_ns);
    case DISK_RESET:
        return reset_step(disk, request);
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
    request->progress.old_page_end = 0;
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
    if (request->op == DISK_RESET)
        return disk->config.policy.is_overlay ? 0 : -EOPNOTSUPP;
    if (changes_data(request) && disk->config.policy.export_is_read_only)
        return -EROFS;
    uint64_t size = cache_disk_bytes(disk->cache);
    return request->offset > size || request->length > size - request->offset ? -EINVAL : 0;
}

/* Runs a slice on the client's thread. */
static enum step run_callers_slice(struct disk *disk, struct disk_request *request)
{
    uint64_t now_ns = disk_now_ns(disk);
    if (!request->progress.began_ns)
        request->progress.began_ns = now_ns;
    return run_slice(disk, request, now_ns);
}

/* ---- Writes that copy without the lock. writers.h has the rules. ---- */

bool request_may_claim(const struct disk *disk, const struct disk_request *request)
{
    return request->op == DISK_WRITE && !(request->flags & DISK_BULK) && !needs_durability(disk, request) &&
           !orders_later_writes(disk, request);
}

static enum step step_after_overwrites(const struct disk_request *request)
{
    return request_is_through(request) ? STEP_ENDED : STEP_AGAIN;
}

/* Returns whether it claimed anything. If it did not, it holds no slot, and so may wait for the lock. */
static bool claim_unlocked(struct disk *disk, struct disk_request *request, struct claim *claim, unsigned slot)
{
    uint64_t done_bytes = request->progress.done_bytes;
    claim_init(claim);
    if (writers_enter(&disk->writers, claim, slot, request) && write_claim_overwrites(disk, request, claim)) {
        claim->slot->written_bytes += request->progress.done_bytes - done_bytes;
        return true;
    }
    claim_finish(&disk->writers, claim);
    return false;
}

enum step request_claim(struct disk *disk, struct disk_request *request, struct claim *claim, unsigned preferred_slot)
{
    struct writers *writers = &disk->writers;
    uint64_t done_bytes = request->progress.done_bytes;
    if (claim_unlocked(disk, request, claim, preferred_slot))
        return step_after_overwrites(request);

    enum step step;
    disk_lock_as_writer(disk);
    if (write_claim_overwrites(disk, request, claim)) {
        disk->written_bytes += request->progress.done_bytes - done_bytes;
        step = step_after_overwrites(request);
        writers_assign(writers, claim, preferred_slot);
        writers_admit(writers, claim);
    } else {
        writers_shut_out(writers);
        disk->claim = claim;
        step = run_callers_slice(disk, request);
        disk->claim = NULL;
        if (claim->run_count)
            writers_assign(writers, claim, preferred_slot);
    }
    disk_unlock(disk);
    return step;
}

static unsigned slot_of_this_core(void)
{
    return (unsigned)sched_getcpu() % WRITER_SLOTS;
}

/* Returns whether the write has ended. */
static bool write_until_parked(struct disk *disk, struct disk_request *request)
{
    enum step step;
    do {
        struct claim claim;
        step = request_claim(disk, request, &claim, slot_of_this_core());
        /* If the write has parked, the disk thread cannot end it before this, because it needs disk_lock. */
        claim_finish(&disk->writers, &claim);
    } while (step == STEP_AGAIN);
    return step == STEP_ENDED;
}

uint64_t disk_overwrite(struct disk *disk, const void *bytes, uint64_t length, uint64_t offset)
{
    const struct iovec segment = {(void *)bytes, (size_t)length};
    struct disk_request request = {DISK_WRITE, .offset = offset, .length = length, .segments = &segment,
                                   .progress.resets = cache_resets(disk->cache)};
    if (validate(disk, &request) || !request_may_claim(disk, &request))
        return 0;
    struct claim claim;
    while (!request_is_through(&request) && claim_unlocked(disk, &request, &claim, slot_of_this_core()))
        claim_finish(&disk->writers, &claim);
    return request.progress.done_bytes;
}

/* ---- Submitting ---- */

/* Returns whether the request has ended. */
static bool run_until_parked(struct disk *disk, struct disk_request *request)
{
    if (request_may_claim(disk, request))
        return write_until_parked(disk, request);
    bool is_bulk = request->flags & DISK_BULK;
    if (request->op == DISK_READ && !is_bulk && !cache_touch_needs_lock(disk->cache)) {
        read_unlocked(disk, request);
        if (request_is_through(request) && arena_resets_are_still(cache_arena(disk->cache), request->progress.resets))
            return true;
    }
    enum step step;
    do {
        disk_lock(disk);
        step = run_callers_slice(disk, request);
        if (step == STEP_AGAIN && is_bulk)
            step = request_park(disk, request, WAIT_TURN);
        disk_unlock(disk);
    } while (step == STEP_AGAIN);
    return step == STEP_ENDED;
}

bool disk_submit(struct disk *disk, struct disk_request *request)
{
    request->progress = (struct disk_progress){.resets = cache_resets(disk->cache)};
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
