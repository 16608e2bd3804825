/* Opening and closing a disk. */
#include "base/base.h"
#include "core/disk/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "core/cache/cache.h"

static void wake(void *context)
{
    struct disk_host *host = ((struct disk *)context)->config.host;
    host->wake(host);
}

static void before_store(void *context)
{
    struct disk_host *host = ((struct disk *)context)->config.host;
    host->before_arena_store(host);
}

static int before_commit(void *context)
{
    struct disk_host *host = ((struct disk *)context)->config.host;
    return host->before_commit ? host->before_commit(host) : 0;
}

static void complete_frame(void *context, uint32_t frame, uint64_t now_ns)
{
    fill_for_writeback(context, frame, now_ns);
}

int disk_create_arena(const char *name, uint64_t size_bytes, uint64_t memory_bytes, struct failure *failure)
{
    if (!size_bytes || size_bytes > DISK_MAX_BYTES)
        return fail(failure, EINVAL, "the disk \"%s\" cannot be %s: a disk holds from 1 byte to %s", name,
                    units_format_size(size_bytes).text, units_format_size(DISK_MAX_BYTES).text);
    memory_bytes = clamp(memory_bytes, DISK_MIN_MEMORY_BYTES, DISK_MAX_MEMORY_BYTES);
    return arena_create(name, size_bytes, (uint32_t)divide_up(memory_bytes, FRAME_BYTES), failure);
}

bool disk_arena_needs_journal(int arena_fd)
{
    uint64_t is_needed = true;
    return pread(arena_fd, &is_needed, sizeof is_needed, offsetof(struct arena_header, journal_is_needed)) < 0 ||
           is_needed;
}

static int lay_out(struct disk *disk, struct failure *failure)
{
    layout_of_stores(&disk->layout, disk->config.stores, disk->config.store_count, disk->config.stripe_bytes);
    if (disk->layout.size_bytes == disk_size(disk))
        return 0;
    return fail(failure, EINVAL, "cannot open %s: it holds %ju bytes, but the disk was started with %ju",
                disk->config.stores[0]->name, (uintmax_t)disk->layout.size_bytes, (uintmax_t)disk_size(disk));
}

static int open_stores(struct disk *disk, struct failure *failure)
{
    const struct writeback_config config = {
        .layout = &disk->layout,
        .stores = disk->config.stores,
        .delay_ns = disk->config.delay_ns,
        .store_timeout_ns = disk->config.store_timeout_ns,
        .max_rate = disk->config.max_rate,
        .spills = disk->config.spill,
        .journal = disk->config.durability == DURABILITY_DEFERRED ? disk->config.journal : NULL,
        .run_id = disk->config.run_id,
        .complete_frame = complete_frame,
        .health_changed = disk_report_health,
        .before_commit = before_commit,
        .context = disk,
    };
    int error = writeback_open(&disk->writeback, &config, &disk->cache, &disk->store_queue, disk_now_ns(disk));
    error = error ? error : fills_open(&disk->fills);
    return error ? fail(failure, -error, "cannot allocate the disk's buffers: %s", strerror(-error)) : 0;
}

static int assemble(struct disk *disk, struct failure *failure)
{
    const struct disk_config *config = &disk->config;
    const struct cache_config cache_config = {
        .budget = config->budget,
        .layout = disk_has_store(disk) ? &disk->layout : NULL,
        .pageout = config->pageout,
        .wired = config->wired,
        .store_is_blank = config->spill,
        .wake = wake,
        .before_store = config->host->before_arena_store ? before_store : NULL,
        .context = disk,
    };
    int error = arena_map(&disk->cache.arena, config->arena_fd, true, failure);
    if (!error && disk_has_store(disk))
        error = lay_out(disk, failure);
    if (!error)
        error = cache_open(&disk->cache, &cache_config, failure);
    if (!error && disk_has_store(disk))
        error = open_stores(disk, failure);
    if (!error)
        disk_review_memory(disk, disk_now_ns(disk));
    return error;
}

int disk_open(const struct disk_config *config, struct disk **result, struct failure *failure)
{
    struct disk *disk = *result = aligned_alloc(_Alignof(struct disk), sizeof *disk);
    if (!disk)
        return fail_out_of_memory(failure);
    memset(disk, 0, sizeof *disk);
    disk->config = *config;
    const struct disk_policy *policy = &config->policy;
    disk->config.read_only |= policy->export_is_read_only;
    disk->config.spill |= policy->writes_lazily;
    if (policy->orders_writes || policy->writes_through)
        disk->config.durability = policy->orders_writes ? DURABILITY_DEFERRED : DURABILITY_THROUGH;
    /* It is held for microseconds, so spinning a little beats sleeping. */
    disk->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    disk->release_ns = NEVER_NS;
    store_queue_init(&disk->store_queue, wake, disk);
    TAILQ_INIT(&disk->ended);
    for (int wait = 0; wait < WAIT_KINDS; wait++)
        TAILQ_INIT(&disk->waiting[wait]);

    int error = assemble(disk, failure);
    if (error) {
        disk_close(disk);
        *result = NULL;
    }
    return error;
}

struct disk_policy disk_policy_for(struct disk_mode mode)
{
    ASSERT(!(mode.has_store && mode.spills));
    bool is_deferred = mode.durability == DURABILITY_DEFERRED && mode.has_store && !mode.read_only;
    return (struct disk_policy){
        .export_is_read_only = mode.read_only,
        .store_is_read_only = mode.read_only && mode.has_store,
        .store_starts_blank = mode.spills,
        .flushes_are_free = !mode.has_store,
        .writes_lazily = mode.spills,
        .writes_through = mode.durability == DURABILITY_THROUGH && mode.has_store,
        .orders_writes = is_deferred,
        .flush_does_not_wait = is_deferred,
    };
}

struct cache *disk_cache(struct disk *disk)
{
    return &disk->cache;
}

struct writeback *disk_writeback(struct disk *disk)
{
    return &disk->writeback;
}

void disk_close(struct disk *disk)
{
    fills_close(&disk->fills);
    writeback_close(&disk->writeback);
    cache_close(&disk->cache);
    free(disk);
}

/* Ending a disk while the threads that use it run on. */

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

/* Looking at a disk without changing it: statistics and checks. */

static struct device_stats writing_stats(const struct pacer *pacer, const struct health *health, uint64_t now_ns)
{
    return (struct device_stats){
        .in_flight_bytes = pacer->in_flight_bytes,
        .window_bytes = pacer_window_bytes(pacer, now_ns),
        .bytes_per_second = pacer->bytes_per_second,
        .latency_ns = pacer->latency_ns,
        .errors = health->errors,
        .error = health->error,
        .failing_ns = health->error ? now_ns - health->failing_since_ns : 0,
    };
}

static struct device_stats device_stats(const struct disk *disk, unsigned member, uint64_t now_ns)
{
    const struct device *device = &disk->writeback.devices[member];
    const struct read_record *reads = &disk->fills.members[member];
    const struct epochs *epochs = disk->writeback.epochs;
    bool hangs_on_witness =
        epochs && epochs->journal.witness_store == device->store && epochs->journal.witness_health.error;
    struct device_stats stats = writing_stats(&device->pacer, &device->health, now_ns);
    if (hangs_on_witness) {
        stats.error = epochs->journal.witness_health.error;
        stats.failing_ns = now_ns - epochs->journal.witness_health.failing_since_ns;
    }
    stats.writes = device->writes;
    stats.written_bytes = device->written_bytes;
    stats.flushes = device->flushes;
    stats.reads = reads->reads;
    stats.read_bytes = reads->bytes;
    stats.errors += reads->errors;
    if (!stats.error && reads->error) {
        stats.error = reads->error;
        stats.failing_ns = now_ns - reads->failing_since_ns;
    }
    return stats;
}

static void add_journal_stats(const struct epochs *epochs, struct disk_stats *stats, uint64_t now_ns)
{
    const struct journal *journal = &epochs->journal;
    stats->has_journal = true;
    stats->journal = writing_stats(&journal->pacer, &journal->health, now_ns);
    stats->journal.writes = journal->writes;
    stats->journal.written_bytes = journal->written_bytes;
    stats->journal.flushes = journal->flushes;
    stats->in_flight_bytes += stats->journal.in_flight_bytes;
    stats->unjournaled_bytes = MIN(epochs_unjournaled_frames(epochs) * FRAME_BYTES, stats->dirty_bytes);
    uint64_t unsafe_ns = epochs_oldest_unsafe_ns(epochs);
    stats->behind_ns = now_ns - MIN(now_ns, unsafe_ns);
}

static uint64_t zeroing_bytes(const struct disk *disk)
{
    const struct ranges *ranges = &disk->cache.ranges;
    uint64_t bytes = 0;
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
        bytes += MIN(record->end_page * FRAME_BYTES, disk_size(disk)) - record->first_page * FRAME_BYTES;
    }
    return bytes;
}

static uint64_t bytes_of(uint32_t frames)
{
    return (uint64_t)frames * FRAME_BYTES;
}

void disk_get_stats(struct disk *disk, struct disk_stats *stats)
{
    disk_lock(disk);
    const struct writeback *writeback = &disk->writeback;
    uint64_t now_ns = disk_now_ns(disk), oldest_ns = writeback_oldest_in_stores_ns(writeback);
    hits_settle(&disk->hits, now_ns);
    struct hit_counts recent = hits_recent(&disk->hits);
    *stats = (struct disk_stats){
        .size_bytes = disk_size(disk),
        .memory_bytes = bytes_of(disk->cache.account.most_frames),
        .resident_bytes = bytes_of(disk->cache.pool.used),
        .reach_bytes = bytes_of(disk->reach_frames),
        .dirty_low_bytes = bytes_of(writeback->marks.low_frames),
        .dirty_high_bytes = bytes_of(writeback->marks.high_frames),
        .dirty_throttle_bytes = bytes_of(writeback->marks.throttle_frames),
        .dirty_limit_bytes = bytes_of(writeback->marks.limit_frames),
        .hit_bytes = disk->hits.total.hit_bytes,
        .miss_bytes = disk->hits.total.miss_bytes,
        .recent_hit_bytes = recent.hit_bytes,
        .recent_miss_bytes = recent.miss_bytes,
        .written_bytes = disk->written_bytes,
        .device_count = writeback->device_count,
        .journal_store = disk->config.journal,
    };
    if (!disk->config.spill) {
        stats->dirty_bytes = bytes_of(writeback->dirty_frames);
        stats->zeroing_bytes = zeroing_bytes(disk);
        stats->zeroing_ns = zeroing_backlog_ns(writeback);
        stats->behind_ns = stats->oldest_dirty_ns = now_ns - MIN(now_ns, oldest_ns);
    }
    if (writeback->epochs)
        add_journal_stats(writeback->epochs, stats, now_ns);
    for (unsigned member = 0; member < stats->device_count; member++) {
        stats->devices[member] = device_stats(disk, member, now_ns);
        stats->in_flight_bytes += stats->devices[member].in_flight_bytes;
    }
    disk_unlock(disk);
}

struct latency_summary disk_get_latency(struct disk *disk, enum latency_kind kind)
{
    return latency_summarize(&disk->latency, kind, disk_now_ns(disk));
}

const char *disk_check(struct disk *disk)
{
    disk_lock(disk);
    const char *broken = cache_check(&disk->cache);
    if (!broken && disk_has_store(disk))
        broken = writeback_check(&disk->writeback);
    disk_unlock(disk);
    return broken;
}

uint32_t disk_pinned_frames(struct disk *disk)
{
    disk_lock(disk);
    uint32_t frames = disk->cache.pinned_frames;
    disk_unlock(disk);
    return frames;
}
