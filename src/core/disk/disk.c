/* A disk as a whole: its policy, opening, retiring and closing it, and its statistics. */
#include "base/base.h"
#include "core/disk/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct disk_policy disk_policy_for(struct disk_mode mode)
{
    bool has_own_store = mode.spills || mode.compresses;
    ASSERT(mode.overlay ? mode.has_store : !(mode.has_store && has_own_store));
    if (mode.overlay)
        return (struct disk_policy){
            .export_is_read_only = mode.read_only,
            .store_is_read_only = true,
            .is_overlay = true,
            .holds_changes = !has_own_store,
            .flushes_are_free = true,
            .writes_lazily = true,
            .compresses = mode.compresses,
            .may_fill = mode.compresses && !mode.spills,
        };
    bool is_deferred = mode.durability == DURABILITY_DEFERRED && mode.has_store && !mode.read_only;
    return (struct disk_policy){
        .export_is_read_only = mode.read_only,
        .store_is_read_only = mode.read_only && mode.has_store,
        .store_starts_blank = has_own_store,
        .flushes_are_free = !mode.has_store,
        .writes_lazily = has_own_store,
        .compresses = mode.compresses,
        .may_fill = mode.compresses && !mode.spills,
        .writes_through = mode.durability == DURABILITY_THROUGH && mode.has_store,
        .orders_writes = is_deferred,
        .flush_does_not_wait = is_deferred,
    };
}

uint64_t disk_room_for_changes(uint64_t size_bytes, uint64_t memory_bytes)
{
    uint32_t memory_frames = (uint32_t)(MIN(memory_bytes, DISK_MAX_MEMORY_BYTES) / FRAME_BYTES);
    return (uint64_t)writeback_holding_limit(size_bytes, memory_frames) * FRAME_BYTES;
}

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

static uint32_t frames_for(uint64_t memory_bytes)
{
    return (uint32_t)divide_up(MIN(memory_bytes, DISK_MAX_MEMORY_BYTES), FRAME_BYTES);
}

int disk_create_arena(const char *name, uint64_t size_bytes, uint64_t memory_bytes, struct failure *failure)
{
    if (!size_bytes || size_bytes > DISK_MAX_BYTES)
        return fail(failure, EINVAL, "the disk \"%s\" cannot be %s: a disk holds from 1 byte to %s", name,
                    units_format_size(size_bytes).text, units_format_size(DISK_MAX_BYTES).text);
    return arena_create(name, size_bytes, frames_for(MAX(memory_bytes, DISK_MIN_MEMORY_BYTES)), failure);
}

uint64_t disk_arena_size(int arena_fd)
{
    uint64_t size_bytes = 0;
    (void)!pread(arena_fd, &size_bytes, sizeof size_bytes, offsetof(struct arena_header, size_bytes));
    return size_bytes;
}

bool disk_arena_needs_journal(int arena_fd)
{
    return arena_needs_journal(arena_fd);
}

static int lay_out(struct disk *disk, struct failure *failure)
{
    layout_of_stores(&disk->layout, disk->config.stores, disk->config.store_count, disk->config.stripe_bytes);
    /* The store is the larger if a worker died half way through growing the disk. */
    if (disk->config.store_count == 1 && disk->layout.size_bytes > disk_size(disk) &&
        disk_size(disk) % FRAME_BYTES == 0)
        layout_init(&disk->layout, &(uint64_t){disk_size(disk)}, 1, disk->config.stripe_bytes);
    if (disk->layout.size_bytes == disk_size(disk))
        return 0;
    return fail(failure, EINVAL, "cannot open %s: it holds %ju bytes, but the disk was started with %ju",
                disk->config.stores[0]->name, (uintmax_t)disk->layout.size_bytes, (uintmax_t)disk_size(disk));
}

static int open_stores(struct disk *disk, struct failure *failure)
{
    const struct disk_policy *policy = &disk->config.policy;
    const struct writeback_config config = {
        .cache = disk->cache,
        .store_queue = &disk->store_queue,
        .layout = &disk->layout,
        .stores = disk->config.stores,
        .delay_ns = disk->config.delay_ns,
        .store_timeout_ns = disk->config.store_timeout_ns,
        .max_rate = disk->config.max_rate,
        .store_is_read_only = policy->store_is_read_only && !policy->is_overlay,
        .holds_changes = policy->holds_changes,
        .flushes_are_free = policy->flushes_are_free,
        .writes_lazily = policy->writes_lazily,
        .compresses = policy->compresses,
        .orders_writes = policy->orders_writes,
        .journal = disk->config.journal,
        .run_id = disk->config.run_id,
        .wants_poll = &disk->wants_poll,
        .complete_frame = complete_frame,
        .health_changed = disk_report_health,
        .before_commit = before_commit,
        .context = disk,
    };
    int error = writeback_open(&config, &disk->writeback, disk_now_ns(disk));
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
        .limit_frames = frames_for(config->memory_bytes),
        .wired = config->wired,
        .store_is_blank = config->policy.store_starts_blank,
        .wake = wake,
        .before_store = config->host->before_arena_store ? before_store : NULL,
        .context = disk,
    };
    int error = cache_create(config->arena_fd, &disk->cache, failure);
    writers_init(&disk->writers, disk->cache, config->host);
    if (!error && disk_has_store(disk))
        error = lay_out(disk, failure);
    if (!error)
        error = cache_open(disk->cache, &cache_config, failure);
    if (!error && disk_has_store(disk))
        error = open_stores(disk, failure);
    if (!error)
        disk_review_memory(disk, disk_now_ns(disk));
    return error;
}

int disk_open(const struct disk_config *config, struct disk **result, struct failure *failure)
{
    const struct disk_policy *policy = &config->policy;
    ASSERT(config->store_count <= LAYOUT_MAX_MEMBERS);
    ASSERT(config->store_count || !(policy->orders_writes || policy->writes_lazily));
    ASSERT(policy->compresses ? config->gauge && config->memory_bytes && !config->wired : !config->gauge);
    /* There is nowhere else for changes to go. */
    ASSERT(policy->export_is_read_only || !policy->store_is_read_only || policy->is_overlay);
    struct disk *disk = *result = aligned_alloc(_Alignof(struct disk), sizeof *disk);
    if (!disk)
        return fail_out_of_memory(failure);
    memset(disk, 0, sizeof *disk);
    disk->config = *config;
    /* The lock is held for microseconds, so spinning a little beats sleeping. */
    disk->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    disk->resume = request_resume;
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

void disk_close(struct disk *disk)
{
    writers_close(&disk->writers);
    fills_close(&disk->fills);
    writeback_close(disk->writeback);
    cache_destroy(disk->cache);
    free(disk);
}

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
    cache_leave_budget(disk->cache);
    budget_forget_disk(disk->config.budget);
    disk_unlock(disk);

    for (struct disk_request *request; (request = request_pop(&ended));)
        request->done(request);
}

bool disk_is_retired(const struct disk *disk)
{
    return disk->is_retired;
}

uint64_t disk_size(const struct disk *disk)
{
    return cache_disk_bytes(disk->cache);
}

bool disk_is_read_only(const struct disk *disk)
{
    return disk->config.policy.export_is_read_only;
}

void disk_hold_writes(struct disk *disk, bool hold)
{
    disk_lock(disk);
    disk->holds_writes = hold;
    disk->wants_poll = true;
    disk_unlock(disk);
}

/* ---- Changing it while it serves ---- */

void disk_retune(struct disk *disk, uint64_t delay_ns, uint64_t max_rate, uint64_t store_timeout_ns)
{
    disk_lock(disk);
    disk->config.delay_ns = delay_ns;
    disk->config.max_rate = max_rate;
    disk->config.store_timeout_ns = store_timeout_ns;
    disk->fills.next_timeout_ns = 0;
    if (disk->writeback)
        writeback_retune(disk->writeback, delay_ns, max_rate, store_timeout_ns);
    disk->wants_poll = true;
    disk_unlock(disk);
}

uint64_t disk_memory(struct disk *disk)
{
    disk_lock(disk);
    uint64_t memory_bytes = disk->config.memory_bytes;
    disk_unlock(disk);
    return memory_bytes;
}

uint64_t disk_memory_ceiling(const struct disk *disk)
{
    return (uint64_t)cache_ceiling_frames(disk->cache) * FRAME_BYTES;
}

int disk_set_memory(struct disk *disk, uint64_t memory_bytes, struct failure *failure)
{
    disk_lock(disk);
    int error = cache_set_limit(disk->cache, frames_for(MAX(memory_bytes, DISK_MIN_MEMORY_BYTES)), failure);
    disk->config.memory_bytes = memory_bytes;
    if (disk->config.gauge)
        disk_review_memory(disk, disk_now_ns(disk));
    disk->release_ns = 0;
    disk->wants_poll = true;
    disk_unlock(disk);
    return error;
}

int disk_grow(struct disk *disk, uint64_t size_bytes, struct failure *failure)
{
    if (size_bytes <= disk_size(disk))
        return 0;
    ASSERT(disk->config.store_count <= 1 && size_bytes <= DISK_MAX_BYTES);
    ASSERT(!disk_has_store(disk) || (disk_size(disk) % FRAME_BYTES == 0 && size_bytes % FRAME_BYTES == 0));
    disk_lock(disk);
    int error = cache_grow(disk->cache, size_bytes, failure);
    if (!error && disk_has_store(disk))
        layout_init(&disk->layout, &size_bytes, 1, disk->config.stripe_bytes);
    disk_unlock(disk);
    return error;
}

/* ---- Statistics and checks ---- */

static struct disk_store_stats from_writeback(struct writeback_store_stats writes)
{
    return (struct disk_store_stats){
        .in_flight_bytes = writes.in_flight_bytes,
        .window_bytes = writes.window_bytes,
        .bytes_per_second = writes.bytes_per_second,
        .latency_ns = writes.latency_ns,
        .written_bytes = writes.written_bytes,
        .writes = writes.writes,
        .flushes = writes.flushes,
        .errors = writes.errors,
        .error = writes.error,
        .failing_ns = writes.failing_ns,
    };
}

static struct disk_store_stats member_stats(const struct disk *disk, unsigned member, uint64_t now_ns)
{
    const struct read_record *reads = &disk->fills.members[member];
    struct disk_store_stats stats = from_writeback(writeback_member_stats(disk->writeback, member, now_ns));
    stats.reads = reads->reads;
    stats.read_bytes = reads->bytes;
    stats.errors += reads->errors;
    if (!stats.error && reads->error) {
        stats.error = reads->error;
        stats.failing_ns = now_ns - reads->failing_since_ns;
    }
    return stats;
}

static uint64_t zeroing_bytes(const struct disk *disk)
{
    const struct cache *cache = disk->cache;
    uint64_t bytes = 0;
    for (uint32_t at = 0; at < cache_range_count(cache); at++) {
        const struct range_record *record = cache_range(cache, cache_range_slot(cache, at));
        bytes += MIN(record->end_page * FRAME_BYTES, disk_size(disk)) - record->first_page * FRAME_BYTES;
    }
    return bytes;
}

static uint64_t bytes_of(uint32_t frames)
{
    return (uint64_t)frames * FRAME_BYTES;
}

static void add_writeback_stats(const struct disk *disk, struct disk_stats *stats, uint64_t now_ns)
{
    struct writeback_stats writeback = writeback_get_stats(disk->writeback, now_ns);
    stats->dirty_low_bytes = bytes_of(writeback.marks.low_frames);
    stats->dirty_high_bytes = bytes_of(writeback.marks.high_frames);
    stats->dirty_throttle_bytes = bytes_of(writeback.marks.throttle_frames);
    stats->dirty_limit_bytes = bytes_of(writeback.marks.limit_frames);
    if (disk->config.policy.is_overlay || disk->config.policy.compresses)
        stats->own_bytes = bytes_of(writeback_dirty_frames(disk->writeback));
    /* Where nothing is ever to be durable, nothing is reported as waiting to be. */
    if (!disk->config.policy.flushes_are_free) {
        stats->dirty_bytes = bytes_of(writeback_dirty_frames(disk->writeback));
        stats->zeroing_bytes = zeroing_bytes(disk);
        stats->writing_ns = writeback.writing_ns;
        stats->zeroing_ns = writeback.zeroing_ns;
        stats->oldest_dirty_ns = now_ns - MIN(now_ns, writeback.oldest_in_stores_ns);
        stats->behind_ns = now_ns - MIN(now_ns, writeback.oldest_unsafe_ns);
    }
    stats->has_journal = disk->config.policy.orders_writes;
    stats->journal = from_writeback(writeback.journal);
    stats->unjournaled_bytes = MIN(writeback.unjournaled_frames * FRAME_BYTES, stats->dirty_bytes);
    stats->in_flight_bytes = stats->journal.in_flight_bytes;
    for (unsigned member = 0; member < stats->store_count; member++) {
        stats->stores[member] = member_stats(disk, member, now_ns);
        stats->in_flight_bytes += stats->stores[member].in_flight_bytes;
    }
}

double disk_fill_ratio(const struct disk *disk)
{
    return disk->compression.fill_ratio;
}

void disk_get_stats(struct disk *disk, struct disk_stats *stats)
{
    disk_lock(disk);
    uint64_t now_ns = disk_now_ns(disk);
    hits_settle(&disk->hits, now_ns);
    struct hit_counts recent = hits_recent(&disk->hits);
    *stats = (struct disk_stats){
        .size_bytes = disk_size(disk),
        .memory_bytes = bytes_of(cache_limit_frames(disk->cache)),
        .resident_bytes = bytes_of(cache_used_frames(disk->cache)),
        .raw_bytes = bytes_of(cache_used_frames(disk->cache)),
        .available_bytes = bytes_of(disk->available_frames),
        .hit_bytes = disk->hits.total.hit_bytes,
        .miss_bytes = disk->hits.total.miss_bytes,
        .recent_hit_bytes = recent.hit_bytes,
        .recent_miss_bytes = recent.miss_bytes,
        .written_bytes = disk->written_bytes + disk->writers.written_bytes,
        .store_count = disk->config.store_count,
        .journal_store = disk->config.journal,
    };
    if (disk->config.gauge) {
        stats->memory_bytes = disk->config.memory_bytes;
        stats->resident_bytes += disk->config.gauge->held_bytes;
    }
    /* Write-back's figures depend on the stores, which a retired disk's thread may have closed and freed. */
    if (disk_has_store(disk) && !disk->is_retired)
        add_writeback_stats(disk, stats, now_ns);
    disk_unlock(disk);
}

struct latency_summary disk_get_latency(struct disk *disk, enum latency_kind kind)
{
    return latency_summarize(&disk->latency, kind, disk_now_ns(disk));
}

const char *disk_check(struct disk *disk)
{
    disk_lock(disk);
    const char *broken = cache_check(disk->cache);
    if (!broken && disk_has_store(disk))
        broken = writeback_check(disk->writeback);
    disk_unlock(disk);
    return broken;
}

uint32_t disk_pinned_frames(struct disk *disk)
{
    disk_lock(disk);
    uint32_t frames = cache_pinned_frames(disk->cache);
    disk_unlock(disk);
    return frames;
}

struct cache *disk_cache(struct disk *disk)
{
    return disk->cache;
}

struct writeback *disk_writeback(struct disk *disk)
{
    return disk->writeback;
}
