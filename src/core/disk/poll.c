/* The home thread's round: finish store operations, resume requests, send more, and say when to come back. */
#include "core/disk/state.h"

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
    while (!TAILQ_EMPTY(queue) && writeback_admits_at_ns(&disk->writeback, now_ns) <= now_ns) {
        struct disk_request *request = request_pop(queue);
        disk->admitted = request;
        request_resume(disk, request, now_ns);
        disk->admitted = NULL;
    }
}

static void end_durable(struct disk *disk)
{
    struct request_queue *queue = &disk->waiting[WAIT_DURABLE];
    uint64_t before_ns = TAILQ_EMPTY(queue) ? 0 : writeback_durable_before_ns(&disk->writeback);
    if (TAILQ_EMPTY(queue) || TAILQ_FIRST(queue)->progress.ticket_ns >= before_ns)
        return;
    /* A member that had nothing to write was sent no flush. */
    int error = disk_has_deleted_store(disk) ? STORE_DELETED : 0;
    while (!TAILQ_EMPTY(queue) && TAILQ_FIRST(queue)->progress.ticket_ns < before_ns)
        request_end(disk, request_pop(queue), error);
}

/* A store has failed for too long: all who depend on write-back get its error. */
static void deliver_verdict(struct disk *disk)
{
    int error = disk->writeback.verdict;
    if (!error)
        return;
    if (!writeback_is_only_full(&disk->writeback))
        request_end_all(disk, &disk->waiting[WAIT_RECORD], error);
    disk->writeback.verdict = 0;
    request_end_all(disk, &disk->waiting[WAIT_DURABLE], error);
    request_end_all(disk, &disk->waiting[WAIT_THROTTLE], error);
    request_end_all(disk, &disk->waiting[WAIT_ROOM], error);
    if (!disk->fills.busy)
        request_end_all(disk, &disk->waiting[WAIT_FILLER], error);
}

static uint64_t run_stores(struct disk *disk, uint64_t now_ns)
{
    const struct request_queue *flushes = &disk->waiting[WAIT_DURABLE];
    struct writeback_demand demand = {
        .first_ticket_ns = TAILQ_EMPTY(flushes) ? 0 : TAILQ_FIRST(flushes)->progress.ticket_ns,
        .last_ticket_ns = TAILQ_EMPTY(flushes) ? 0 : TAILQ_LAST(flushes, request_queue)->progress.ticket_ns,
        .lacks_room = !TAILQ_EMPTY(&disk->waiting[WAIT_ROOM]) || !TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]) ||
                      !TAILQ_EMPTY(&disk->waiting[WAIT_RECORD]) ||
                      (!TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]) && !disk->fills.busy),
    };
    uint64_t write_ns = writeback_run(&disk->writeback, demand, now_ns);
    end_durable(disk);
    uint64_t fill_ns = fills_watch(disk, now_ns), query_ns = extents_watch(disk, now_ns);
    /* Writers who were held back only to keep up with a healthy store get a round to go on before any verdict. */
    if (disk->writeback.epochs && epochs_review_lag(disk->writeback.epochs, now_ns))
        return now_ns;
    deliver_verdict(disk);
    return MIN(write_ns, MIN(fill_ns, query_ns));
}

static uint64_t next_resume_ns(const struct disk *disk, uint64_t now_ns)
{
    if (!TAILQ_EMPTY(&disk->waiting[WAIT_TURN]) || disk->cache.pageout.was_cut_short)
        return now_ns;
    /* An epoch may have ended since these had their turn in this round. */
    const struct disk_request *request;
    TAILQ_FOREACH (request, &disk->waiting[WAIT_RECORD], progress.link)
        if (zero_may_go_on(disk, request, now_ns))
            return now_ns;
    uint64_t next_ns =
        TAILQ_EMPTY(&disk->waiting[WAIT_THROTTLE]) ? NEVER_NS : writeback_wakes_writers_at_ns(&disk->writeback, now_ns);
    TAILQ_FOREACH (request, &disk->waiting[WAIT_RETRY], progress.link)
        next_ns = MIN(next_ns, request->progress.retry_ns);
    return MAX(next_ns, now_ns);
}

static uint64_t run_round(struct disk *disk, uint64_t now_ns)
{
    cache_release_inherited(&disk->cache);
    disk->cache.pageout.was_cut_short = false;
    store_queue_restart_clocks(&disk->store_queue, now_ns);
    store_queue_finish_completed(&disk->store_queue, now_ns);
    uint64_t memory_ns = disk_manage_memory(disk, now_ns);
    /* Reads come first, and those who have waited for a frame before those who have not yet asked for one. */
    static const enum wait order[] = {WAIT_FILLER, WAIT_RETRY, WAIT_QUERY, WAIT_ROOM, WAIT_RECORD, WAIT_TURN};
    for (size_t at = 0; at < COUNT_OF(order); at++)
        resume_all(disk, order[at], now_ns);
    if (!disk->holds_writes)
        resume_all(disk, WAIT_RELEASE, now_ns);
    resume_throttled(disk, now_ns);
    end_durable(disk);

    uint64_t store_ns = disk_has_store(disk) ? run_stores(disk, now_ns) : NEVER_NS;
    uint64_t resume_ns = next_resume_ns(disk, now_ns);
    return MIN(MIN(memory_ns, disk->release_ns), MIN(store_ns, resume_ns));
}

uint64_t disk_poll(struct disk *disk)
{
    struct store_io_queue batch;
    struct request_queue ended = TAILQ_HEAD_INITIALIZER(ended);

    disk_lock(disk);
    uint64_t next_ns = run_round(disk, disk_now_ns(disk));
    store_queue_take_chosen(&disk->store_queue, &batch);
    TAILQ_CONCAT(&ended, &disk->ended, progress.link);
    disk->wants_poll = disk->writeback.wants_poll = disk->poll_is_requested = false;
    disk_unlock(disk);

    store_queue_submit(&batch);
    for (struct disk_request *request; (request = request_pop(&ended));)
        request->done(request);
    return next_ns;
}

/* How much memory a disk may use, and giving back the rest. */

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
