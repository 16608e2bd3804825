/* The disk thread's round: finish store operations, give back memory, resume requests, and send more. */
#include "core/disk/state.h"

/* How often a disk that owes memory to the budget, and cannot yet pay, looks again. */
#define REPAY_PERIOD_NS (20 * MILLISECOND_NS)

enum { LEAST_CLEAN_FRAMES = 2 };

uint32_t disk_review_memory(struct disk *disk, uint64_t now_ns)
{
    struct writeback *writeback = disk->writeback;
    bool is_dirty = writeback && writeback_dirty_frames(writeback);
    uint32_t most_frames = disk->config.policy.compresses ? compression_divide_memory(disk) : UINT32_MAX;
    struct allowance allowance =
        cache_review_budget(disk->cache, is_dirty, writeback ? writeback_drain_rate(writeback) : 0, now_ns);
    disk->available_frames = allowance.available_frames;
    if (!writeback)
        return allowance.keep_frames;
    /* Invariant 6: a disk on a slow store may dirty only its share, so it cannot tie up the memory of the others. */
    most_frames = MIN(most_frames, MIN(allowance.available_frames, allowance.share_frames));
    uint32_t limit_frames = writeback_set_memory(writeback, most_frames);
    /* Memory goes back no faster than the dirty limit falls, or writers and readers would run out of frames. */
    uint32_t needed_frames = limit_frames + limit_frames / 32;
    /* Writers may have outrun a fall of the budget. If their frames have nowhere to go, reads need some beside them. */
    if ((disk->config.policy.holds_changes || disk->config.policy.may_fill) &&
        writeback_dirty_frames(writeback) > limit_frames) {
        needed_frames = MAX(needed_frames, writeback_dirty_frames(writeback) + LEAST_CLEAN_FRAMES);
        cache_overdraw(disk->cache, needed_frames);
    }
    return MAX(allowance.keep_frames, MIN(needed_frames, cache_granted_frames(disk->cache)));
}

/*
 * Gives back memory that is owed to the budget, or is due for release. Returns when to do more, apart from release_ns.
 */
static uint64_t manage_memory(struct disk *disk, uint64_t now_ns)
{
    uint32_t keep_frames = disk_review_memory(disk, now_ns);
    bool owes = disk_has_store(disk) && keep_frames < cache_granted_frames(disk->cache);
    if (!owes && now_ns < disk->release_ns)
        return NEVER_NS;
    if (cache_shrink(disk->cache, keep_frames))
        return now_ns;
    disk->release_ns = NEVER_NS;
    return owes && keep_frames < cache_granted_frames(disk->cache) ? now_ns + REPAY_PERIOD_NS : NEVER_NS;
}

static void resume_all(struct disk *disk, enum wait wait, uint64_t now_ns)
{
    struct request_queue batch = TAILQ_HEAD_INITIALIZER(batch);
    TAILQ_CONCAT(&batch, &disk->waiting[wait], progress.link);
    for (struct disk_request *request; (request = request_pop(&batch));) {
        if (wait == WAIT_RETRY && now_ns < request->progress.retry_ns)
            request_park(disk, request, wait);
        else
            request_resume(disk, request, now_ns);
    }
}

static void resume_throttled(struct disk *disk, uint64_t now_ns)
{
    struct request_queue *queue = &disk->waiting[WAIT_THROTTLE];
    while (!TAILQ_EMPTY(queue) && writeback_admits_at_ns(disk->writeback, now_ns) <= now_ns) {
        struct disk_request *request = request_pop(queue);
        disk->admitted = request;
        request_resume(disk, request, now_ns);
        disk->admitted = NULL;
    }
}

/* If a store has failed for too long, gives its error to every request that depends on write-back. */
static void deliver_timeout(struct disk *disk)
{
    struct writeback_timeout timeout = writeback_take_timeout(disk->writeback);
    if (!timeout.error)
        return;
    if (!timeout.is_only_full)
        request_end_all(disk, &disk->waiting[WAIT_RECORD], timeout.error);
    request_end_all(disk, &disk->waiting[WAIT_DURABLE], timeout.error);
    request_end_all(disk, &disk->waiting[WAIT_DRAINED], timeout.error);
    request_end_all(disk, &disk->waiting[WAIT_THROTTLE], timeout.error);
    request_end_all(disk, &disk->waiting[WAIT_ROOM], timeout.error);
    if (!timeout.is_only_full)
        request_end_all(disk, &disk->waiting[WAIT_RESET], timeout.error);
    /* With no fill under way, these lack a frame and not a slot, and only write-back could free one. */
    if (!disk->fills.busy)
        request_end_all(disk, &disk->waiting[WAIT_FILLER], timeout.error);
}

static uint64_t last_ticket_ns(const struct request_queue *queue)
{
    return TAILQ_EMPTY(queue) ? 0 : TAILQ_LAST(queue, request_queue)->progress.ticket_ns;
}

static uint64_t run_stores(struct disk *disk, uint64_t now_ns)
{
    const struct request_queue *flushes = &disk->waiting[WAIT_DURABLE], *drains = &disk->waiting[WAIT_DRAINED];
    struct writeback_demand demand = {
        .first_ticket_ns = TAILQ_EMPTY(flushes) ? 0 : TAILQ_FIRST(flushes)->progress.ticket_ns,
        .last_ticket_ns = last_ticket_ns(flushes),
        .drain_ticket_ns = last_ticket_ns(drains),
        .lacks_room = !TAILQ_EMPTY(&disk->waiting[WAIT_ROOM]) || !TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]) ||
                      !TAILQ_EMPTY(&disk->waiting[WAIT_RECORD]) ||
                      (!TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]) && !disk->fills.busy),
    };
    uint64_t write_ns = writeback_run(disk->writeback, demand, now_ns);
    request_settle_tickets(disk, now_ns);
    uint64_t fill_ns = fills_watch(disk, now_ns), query_ns = extents_watch(disk, now_ns);
    if (writeback_review_lag(disk->writeback, now_ns))
        return now_ns;
    deliver_timeout(disk);
    /* A sync may have begun or ceased to wait for a drain since write-back ran. */
    if (last_ticket_ns(drains) != demand.drain_ticket_ns)
        return now_ns;
    return MIN(write_ns, MIN(fill_ns, query_ns));
}

/* When time alone will let a parked request go on. */
static uint64_t next_resume_ns(const struct disk *disk, uint64_t now_ns)
{
    if (!TAILQ_EMPTY(&disk->waiting[WAIT_TURN]) || cache_scan_was_cut_short(disk->cache))
        return now_ns;
    /* An epoch may have ended since the zeroes had their turn in this round, and then nothing else would wake them. */
    const struct disk_request *request;
    TAILQ_FOREACH (request, &disk->waiting[WAIT_RECORD], progress.link)
        if (zero_may_go_on(disk, request, now_ns))
            return now_ns;
    uint64_t next_ns =
        TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]) ? NEVER_NS : writeback_wakes_writers_at_ns(disk->writeback, now_ns);
    TAILQ_FOREACH (request, &disk->waiting[WAIT_RETRY], progress.link)
        next_ns = MIN(next_ns, request->progress.retry_ns);
    return MAX(next_ns, now_ns);
}

static uint64_t run_round(struct disk *disk, uint64_t now_ns)
{
    cache_release_inherited(disk->cache);
    cache_forget_short_scan(disk->cache);
    store_queue_restart_clocks(&disk->store_queue, now_ns);
    store_queue_finish_completed(&disk->store_queue, now_ns);
    uint64_t aging_ns = disk->config.policy.compresses ? compression_age_frames(disk, now_ns) : NEVER_NS;
    uint64_t memory_ns = manage_memory(disk, now_ns);
    if (disk->config.outer_limit && outer_limit_give_back(disk))
        memory_ns = now_ns;
    /* Reads go first. Requests that have waited for a frame go before those that have not yet asked for one. */
    static const enum wait order[] = {WAIT_FILLER, WAIT_RETRY, WAIT_QUERY, WAIT_ROOM,
                                      WAIT_RECORD, WAIT_TURN,  WAIT_LULL};
    for (size_t at = 0; at < COUNT_OF(order); at++)
        resume_all(disk, order[at], now_ns);
    if (!disk_is_resetting(disk))
        resume_all(disk, WAIT_RESET, now_ns);
    if (!disk->holds_writes)
        resume_all(disk, WAIT_RELEASE, now_ns);
    resume_throttled(disk, now_ns);
    request_settle_tickets(disk, now_ns);

    uint64_t store_ns = disk_has_store(disk) ? run_stores(disk, now_ns) : NEVER_NS;
    uint64_t reset_ns = reset_run(disk, now_ns);
    uint64_t resume_ns = MIN(next_resume_ns(disk, now_ns), reset_ns);
    if (disk->config.policy.may_fill)
        disk->compression.fill_ratio = compression_fill_ratio(disk);
    return MIN(MIN(MIN(memory_ns, aging_ns), disk->release_ns), MIN(store_ns, resume_ns));
}

uint64_t disk_poll(struct disk *disk)
{
    struct store_io_queue batch;
    struct request_queue ended = TAILQ_HEAD_INITIALIZER(ended);

    disk_lock(disk);
    uint64_t next_ns = run_round(disk, disk_now_ns(disk));
    store_queue_take_chosen(&disk->store_queue, &batch);
    TAILQ_CONCAT(&ended, &disk->ended, progress.link);
    disk->wants_poll = disk->poll_is_requested = false;
    disk_unlock(disk);

    store_queue_submit(&batch);
    for (struct disk_request *request; (request = request_pop(&ended));)
        request->done(request);
    return next_ns;
}
