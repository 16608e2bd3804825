/* Opening and closing a disk. */
#include "base/base.h"
#include "core/disk/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
