/*
 * Chooses a server's budget, and divides it into pools. docs/reference/memory.md explains the result.
 *
 * The *budget* counts only data. The *footprint* is the most that a server may use with that budget, bookkeeping and
 * buffers included, and it is the footprint that must fit under each memory limit.
 */
#include "config/private.h"

#include "store/read_cache/read_cache.h"
#include "store/stack/stack.h"
#include "store/write_log/write_log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE_BYTES (4 * KIB)

/* ---- The footprint of a budget ---- */

/*
 * The bytes kept for each page of 4 KiB: its descriptor (32), the record of its use (32), the index (8), a ghost (2)
 * and the map of occupied chunks (16). The kernel adds a page table entry (8) and the memfd's tree (10). That is under
 * 2.7%.
 */
#define BOOKKEEPING_PER_PAGE_BYTES 108

#define PROCESS_BYTES (4 * MIB)     /* the keeper and the worker, in the kernel too */
#define CORE_BYTES (384 * KIB)      /* an I/O thread's stack and receive buffer */
#define DISK_BYTES (512 * KIB)      /* reserve frames, the arena's header, tables and the disk thread */
#define FILL_BYTES (8 * MIB)        /* buffers for reads from stores */
#define STORE_BYTES (512 * KIB)     /* write-back's tables, and a ring or threads */
#define OVERLAY_BYTES (2 * MIB)     /* its operations, and the map of a store of some gigabytes */
#define JOURNAL_BYTES (2 * MIB)     /* a deferred disk's buffers */
#define CLONE_CACHE_BYTES (4 * MIB) /* what a clone caches beside its changes */
#define NBD_STORE_BYTES (16 * MIB)
#define QEMU_NBD_BYTES (48 * MIB)  /* an estimate; its cache of a qcow2 image's tables is at most 32 MiB */
#define RBD_STORE_BYTES (64 * MIB) /* half for its slots, and half as an estimate for librbd */

/* A block device's requests are received into buffers, and stay there while they wait for a store. */
#define FUSE_BYTES (5 * MIB)
#define FUSE_WAITING_BYTES (32 * MIB)
#define UBLK_QUEUE_BYTES (16 * MIB)
enum { UBLK_MOST_QUEUES = 4 };

#define LEAST_CLIENT_BYTES MIB
#define MOST_CLIENT_BYTES (16 * MIB)
enum { BUDGET_PER_CLIENT_BYTE = 8 };

static uint64_t store_bytes(const char *text)
{
    if (source_is_path(text))
        return STORE_BYTES;
    if (source_path_of(text))
        return STORE_BYTES + NBD_STORE_BYTES + QEMU_NBD_BYTES;
    return STORE_BYTES + (source_is_rbd(text) ? RBD_STORE_BYTES : NBD_STORE_BYTES);
}

/* Returns 0 for a store that cannot be reached. Whoever claims it later says why. */
static uint64_t measure_store(const char *text)
{
    if (!source_is_path(text)) {
        struct source source;
        struct failure ignored;
        if (source_claim(&source, &(struct source_options){.text = text, .read_only = true}, &ignored) < 0)
            return 0;
        uint64_t size_bytes = source.size_bytes;
        source_release(&source, false);
        return size_bytes;
    }
    struct stat status;
    if (stat(text, &status) < 0 || !(S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)))
        return 0;
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    off_t end = lseek(fd, 0, SEEK_END);
    close(fd);
    return (uint64_t)MAX(end, 0);
}

/* A read cache's index grows with its store. One that is too large is refused later, and with a better reason. */
static void plan_read_caches(struct settings *settings)
{
    for (struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++) {
        if (!disk->read_cache || disk->read_cache_memory_bytes)
            continue;
        uint64_t size_bytes = disk->read_cache_bytes ? disk->read_cache_bytes : measure_store(disk->read_cache);
        disk->read_cache_memory_bytes = read_cache_memory_bytes(size_bytes <= READ_CACHE_MOST_BYTES ? size_bytes : 0);
    }
}

/* A disk that is only read never opens its write log. */
static bool logs_writes(const struct disk_settings *disk)
{
    return disk->write_log && !disk->read_only;
}

static uint64_t disk_bytes(const struct disk_settings *disk)
{
    if (settings_is_plain(disk))
        return DISK_BYTES;
    uint64_t bytes = DISK_BYTES + FILL_BYTES + (disk->spill_path ? STORE_BYTES : 0);
    if (disk->compression)
        bytes += STORE_BYTES + COMPRESS_BUFFER_BYTES;
    for (unsigned i = 0; i < disk->store_count; i++)
        bytes += store_bytes(disk->stores[i]);
    if (disk->read_cache)
        bytes += store_bytes(disk->read_cache) + disk->read_cache_memory_bytes;
    if (logs_writes(disk))
        bytes += store_bytes(disk->write_log) + disk->store_count * STORE_BYTES;
    if (disk->overlay)
        bytes += OVERLAY_BYTES;
    if (disk->durability == DURABILITY_DEFERRED)
        bytes += JOURNAL_BYTES + (disk->journal ? store_bytes(disk->journal) : STORE_BYTES);
    return bytes;
}

uint64_t footprint_client_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    uint64_t all_bytes = MAX(MOST_CLIENT_BYTES, budget_bytes / BUDGET_PER_CLIENT_BYTE);
    return clamp(all_bytes / settings->disk_count, LEAST_CLIENT_BYTES, MOST_CLIENT_BYTES);
}

/* The block driver is chosen later, so this counts the most costly one that could be chosen. */
static uint64_t device_bytes(const struct device_settings *device, const struct disk_settings *disk)
{
    uint64_t fuse_bytes = FUSE_BYTES + (settings_is_plain(disk) ? 0 : FUSE_WAITING_BYTES);
    bool may_be_ublk = device->driver ? strcmp(device->driver, "ublk") == 0 : access("/dev/ublk-control", F_OK) == 0;
    uint64_t ublk_bytes = may_be_ublk ? MIN(machine_count_cores(), UBLK_MOST_QUEUES) * UBLK_QUEUE_BYTES : 0;
    return MAX(fuse_bytes, ublk_bytes);
}

/* A disk that is a block device is used through that, so its NBD clients are not counted as well. */
static uint64_t frontend_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    if (settings->device)
        return device_bytes(settings->device, &settings->disks[0]);
    return settings->disk_count * footprint_client_bytes(settings, budget_bytes);
}

static uint64_t footprint_bytes(const struct settings *settings, uint64_t budget_bytes)
{
    uint64_t bytes = budget_bytes + budget_bytes / PAGE_BYTES * BOOKKEEPING_PER_PAGE_BYTES;
    bytes += PROCESS_BYTES + machine_count_cores() * CORE_BYTES + frontend_bytes(settings, budget_bytes);
    for (unsigned i = 0; i < settings->disk_count; i++)
        bytes += disk_bytes(&settings->disks[i]);
    return bytes;
}

/* ---- Choosing the budget ---- */

/* The page cache above a device gets an eighth of what other servers have left if that fits, and at least 16 MiB. */
#define LEAST_PAGE_CACHE_BYTES (16 * MIB)
enum { LEFT_PER_PAGE_CACHE = 8 };

static uint64_t least_bytes_of(const struct disk_settings *disk)
{
    return disk->compression ? DISK_MIN_COMPRESSING_BYTES : DISK_MIN_MEMORY_BYTES;
}

static uint64_t least_budget(const struct settings *settings)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < settings->disk_count; i++)
        bytes += least_bytes_of(&settings->disks[i]);
    return bytes;
}

/* Such a disk is planned as a plain memory disk is, whether it compresses or not. Any other is planned as a cache. */
static bool is_in_ram_alone(const struct disk_settings *disk)
{
    return disk->store_count == 0 && !disk->spill_path;
}

/* What the server asks for, apart from the size of its budget. */
struct demand {
    const struct settings *settings;
    uint64_t plain_bytes; /* what its plain memory disks can hold */
    bool has_caches;
    uint64_t page_cache_bytes;
    const struct settings *current; /* of the running server, if its memory is being planned again */
};

/* The most that a disk with stores can hold, as far as that is known before they are opened. */
static uint64_t measure_disk(const struct disk_settings *disk)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < disk->store_count; i++) {
        struct stat file;
        bool is_file = stat(disk->stores[i], &file) == 0 && S_ISREG(file.st_mode);
        if (!is_file && !disk->size_bytes)
            return DISK_MAX_MEMORY_BYTES;
        bytes += MAX(is_file ? (uint64_t)file.st_size : 0, disk->size_bytes);
    }
    return MIN(bytes, DISK_MAX_MEMORY_BYTES);
}

/* A store may hang, so it is looked at only once, and never while other servers wait for their turn. */
static void measure_disks(struct settings *settings)
{
    for (struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++)
        if (!disk->measured_bytes && !disk->base)
            disk->measured_bytes = measure_disk(disk);
}

/* The disk may have grown since it was measured. */
static uint64_t known_size(const struct disk_settings *disk)
{
    return clamp(disk->size_bytes, disk->measured_bytes, DISK_MAX_MEMORY_BYTES);
}

/* The budget of a snapshot or a clone comes out of its source's quota, which has been promised already. */
static uint64_t need_in_cgroup(const struct demand *demand, uint64_t budget)
{
    uint64_t own_bytes = demand->settings->disks[0].base ? MIN(budget, CLONE_CACHE_BYTES) : budget;
    return footprint_bytes(demand->settings, own_bytes) + demand->page_cache_bytes;
}

/*
 * Of the machine's RAM, a server is promised only what it is sure to use: wired memory, and caches as far as their
 * stores can fill them. Other memory disks may overcommit RAM, as tmpfs does, since most stay nearly empty.
 */
static uint64_t need_in_ram(const struct demand *demand, uint64_t budget)
{
    const struct settings *settings = demand->settings;
    uint64_t bytes = 0;
    for (const struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++) {
        if (disk->store_count > 0 && !disk->base)
            bytes += known_size(disk) + (logs_writes(disk) ? WRITE_LOG_MOST_BUFFER_BYTES : 0);
        else if (disk->wired)
            bytes += MIN(disk->size_bytes, DISK_MAX_MEMORY_BYTES);
    }
    return bytes ? footprint_bytes(settings, MIN(bytes, budget)) : 0;
}

static bool fits(const struct demand *demand, const struct promise_level *level, uint64_t budget)
{
    if (level->limit.from_cgroup)
        return need_in_cgroup(demand, budget) <= promise_left_bytes(level);
    return footprint_bytes(demand->settings, budget) <= level->limit.bytes &&
           need_in_ram(demand, budget) <= promise_left_bytes(level);
}

/* The largest budget, in whole MiB, that fits under this limit. It is found by bisection. */
static uint64_t largest_budget(const struct demand *demand, const struct promise_level *level)
{
    uint64_t fitting = 0, too_large = MIN(level->limit.bytes, DISK_MAX_MEMORY_BYTES) / MIB + 1;
    while (too_large - fitting > 1) {
        uint64_t middle = (fitting + too_large) / 2;
        if (fits(demand, level, middle * MIB))
            fitting = middle;
        else
            too_large = middle;
    }
    return fitting * MIB;
}

/* The least of each figure, over all the limits that apply to the server. */
struct room {
    uint64_t limit_bytes, left_bytes, most_budget_bytes;
    const struct promise_level *tightest; /* the limit that most_budget_bytes comes from */
};

static struct room measure_room(const struct demand *demand, const struct promise *promise)
{
    struct room room = {UINT64_MAX, UINT64_MAX, UINT64_MAX, promise->levels};
    for (const struct promise_level *level = promise->levels; level < promise->levels + promise->level_count; level++) {
        room.limit_bytes = MIN(room.limit_bytes, level->limit.bytes);
        room.left_bytes = MIN(room.left_bytes, promise_left_bytes(level));
        uint64_t most = largest_budget(demand, level);
        if (most < room.most_budget_bytes) {
            room.most_budget_bytes = most;
            room.tightest = level;
        }
    }
    return room;
}

static int refuse_budget(const struct demand *demand, const struct room *room, uint64_t budget, struct failure *failure)
{
    const struct promise_level *level = room->tightest;
    char others[80] = "";
    if (level->others_bytes)
        (void)snprintf(others, sizeof others, ", of which other Weir servers have %s",
                       units_format_size(level->others_bytes).text);
    uint64_t least = least_budget(demand->settings);
    if (room->most_budget_bytes < least)
        return fail(failure, ENOMEM, "not enough memory: this server needs at least %s, and %s is %s%s; %s",
                    units_format_size(need_in_cgroup(demand, round_up(least, MIB))).text, level->limit.source,
                    units_format_size(level->limit.bytes).text, others,
                    *others ? "raise it, or stop one of them" : "raise it");
    return fail(failure, ENOMEM, "--memory: %s and the server's own %s do not fit in %s of %s%s; give at most %juM",
                units_format_size(budget).text, units_format_size(need_in_cgroup(demand, budget) - budget).text,
                level->limit.source, units_format_size(level->limit.bytes).text, others,
                (uintmax_t)(room->most_budget_bytes / MIB));
}

/* Caches take at most a third of what other servers have left, so that there is room for the next one. */
static uint64_t default_budget(const struct demand *demand, const struct room *room)
{
    uint64_t cache_bytes = demand->has_caches ? MIN(room->limit_bytes / 4, room->left_bytes / 3) : 0;
    uint64_t bytes = MIN(demand->plain_bytes, room->limit_bytes / 2) + cache_bytes;
    /* A running server does not lose memory that it has by default, just because other servers have started since. */
    if (demand->current && !demand->current->wanted_memory_bytes)
        bytes = MAX(bytes, demand->current->memory_bytes);
    return MIN(bytes, room->most_budget_bytes);
}

/*
 * A server that may not use PR_SET_IO_FLUSHER could wait for ever for a dirty page of its own device, once its cgroup
 * is full. So it keeps room for that page cache. Reading the flag takes the same right as setting it.
 */
static bool needs_page_cache_room(const struct settings *settings)
{
    return settings->device && !settings->device->alone && settings->promise->levels[0].limit.from_cgroup &&
           prctl(PR_GET_IO_FLUSHER, 0, 0, 0, 0) < 0;
}

static int choose_budget(struct settings *settings, struct demand *demand, struct failure *failure)
{
    demand->page_cache_bytes = needs_page_cache_room(settings) ? LEAST_PAGE_CACHE_BYTES : 0;
    struct room room = measure_room(demand, settings->promise);
    uint64_t least = least_budget(settings);
    uint64_t budget =
        settings->wanted_memory_bytes ? settings->wanted_memory_bytes : MAX(default_budget(demand, &room), least);
    if (!demand->has_caches)
        budget = MIN(budget, demand->plain_bytes);
    if (budget < least && settings->disk_count == 1 && settings->disks->compression)
        return fail(failure, EINVAL, "--memory: %s is too small for --compress; give at least %s",
                    units_format_size(budget).text, units_format_size(least).text);
    if (budget < least)
        return fail(failure, EINVAL, "--memory: %s is too small for %u disks; give at least %s",
                    units_format_size(budget).text, settings->disk_count, units_format_size(least).text);
    if (budget > room.most_budget_bytes)
        return refuse_budget(demand, &room, budget, failure);
    settings->memory_bytes = round_down(budget, PAGE_BYTES);

    if (demand->page_cache_bytes) {
        uint64_t spare_bytes = room.left_bytes - MIN(room.left_bytes, footprint_bytes(settings, budget));
        demand->page_cache_bytes = MAX(MIN(room.left_bytes / LEFT_PER_PAGE_CACHE, spare_bytes), LEAST_PAGE_CACHE_BYTES);
    }
    settings->page_cache_bytes = demand->page_cache_bytes;
    return 0;
}

static int promise_budget(struct settings *settings, struct demand *demand, const char *shared_folder,
                          struct failure *failure)
{
    ASSERT(!settings->promise);
    settings->promise = promise_survey_again(shared_folder, demand->current ? demand->current->promise : NULL);
    if (!settings->promise)
        return fail_out_of_memory(failure);
    int error = choose_budget(settings, demand, failure);
    if (!error)
        error = promise_make(settings->promise, need_in_cgroup(demand, settings->memory_bytes),
                             need_in_ram(demand, settings->memory_bytes), failure);
    /* A change keeps its promise until it ends, and then restores the current one. */
    if (error && !demand->current) {
        promise_close(settings->promise);
        settings->promise = NULL;
    }
    return error;
}

/* ---- Dividing it among the disks ---- */

/*
 * There are two kinds of disk here: plain memory disks, and caches, which include disks that spill. Within a kind,
 * memory is divided by weight. Caches all weigh the same, and a memory disk weighs what it can hold beyond the minimum.
 */
static uint64_t weight_of(const struct disk_settings *disk)
{
    if (!is_in_ram_alone(disk))
        return 1;
    return settings_memory_to_hold(disk, round_up(disk->size_bytes, PAGE_BYTES)) - least_bytes_of(disk);
}

struct kind {
    bool plain;
    unsigned count;
    uint64_t least_bytes, weight;
};

static struct kind survey(const struct settings *settings, bool plain)
{
    struct kind kind = {.plain = plain};
    for (unsigned i = 0; i < settings->disk_count; i++) {
        if (is_in_ram_alone(&settings->disks[i]) == plain) {
            kind.count++;
            kind.least_bytes += least_bytes_of(&settings->disks[i]);
            kind.weight += weight_of(&settings->disks[i]);
        }
    }
    return kind;
}

/* A wired disk, an overlay that is full of changes and a compressed store cannot give memory back to others. */
static bool needs_own_pool(const struct disk_settings *disk)
{
    return disk->wired || settings_holds_changes(disk) || disk->compression;
}

/* The disks of a kind that need no pool of their own share one, which gets all that is left. */
static void divide(struct settings *settings, struct kind kind, uint64_t bytes)
{
    uint64_t spare_pages = (bytes - kind.least_bytes) / PAGE_BYTES;
    struct memory_share shared = {.pool = kind.plain ? POOL_OF_MEMORY_DISKS : POOL_OF_CACHES, .pool_bytes = bytes};
    unsigned preloading_count = 0;
    for (unsigned i = settings->disk_count; i-- > 0;) {
        struct disk_settings *disk = &settings->disks[i];
        if (is_in_ram_alone(disk) != kind.plain)
            continue;
        if (needs_own_pool(disk)) {
            uint64_t pages = (uint64_t)((unsigned __int128)spare_pages * weight_of(disk) / MAX(kind.weight, 1));
            uint64_t part = least_bytes_of(disk) + pages * PAGE_BYTES;
            disk->share = (struct memory_share){POOL_OWN, 1, part, part, part};
            shared.pool_bytes -= part;
        } else {
            shared.pool_disk_count++;
            preloading_count += disk->preload;
        }
    }
    shared.preload_bytes = round_down(shared.pool_bytes / MAX(preloading_count, 1), PAGE_BYTES);
    for (unsigned i = 0; i < settings->disk_count; i++) {
        struct disk_settings *disk = &settings->disks[i];
        if (is_in_ram_alone(disk) != kind.plain || needs_own_pool(disk))
            continue;
        disk->share = shared;
        disk->share.most_bytes =
            MIN(shared.pool_bytes, kind.plain ? DISK_MIN_MEMORY_BYTES + weight_of(disk) : UINT64_MAX);
    }
}

/* A write log keeps what the stores lack in RAM, and gets this part of its disk's even share for that. */
enum { SHARE_PER_WRITE_LOG = 4 };

static uint64_t least_for_write_logs(const struct settings *settings)
{
    uint64_t bytes = 0;
    for (const struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++)
        if (logs_writes(disk))
            bytes += MAX(disk->write_log_memory_bytes, WRITE_LOG_LEAST_BUFFER_BYTES);
    return bytes;
}

/* Gives each write log its buffer, from the least that it needs and out of spare_bytes. Returns their sum. */
static uint64_t plan_write_logs(struct settings *settings, uint64_t share_bytes, uint64_t spare_bytes)
{
    for (struct disk_settings *disk = settings->disks; disk < settings->disks + settings->disk_count; disk++) {
        if (!logs_writes(disk) || disk->write_log_memory_bytes)
            continue;
        uint64_t size_bytes = disk->write_log_bytes ? disk->write_log_bytes : measure_store(disk->write_log);
        uint64_t bytes = MIN(share_bytes / SHARE_PER_WRITE_LOG, size_bytes ? size_bytes : UINT64_MAX);
        bytes = round_down(MIN(bytes, WRITE_LOG_LEAST_BUFFER_BYTES + spare_bytes), PAGE_BYTES);
        disk->write_log_memory_bytes = clamp(bytes, WRITE_LOG_LEAST_BUFFER_BYTES, WRITE_LOG_MOST_BUFFER_BYTES);
        spare_bytes -= disk->write_log_memory_bytes - WRITE_LOG_LEAST_BUFFER_BYTES;
    }
    return least_for_write_logs(settings);
}

int plan_memory_again(struct settings *settings, const struct settings *current, const char *shared_folder,
                      struct failure *failure)
{
    measure_disks(settings);
    plan_read_caches(settings);
    struct kind plain = survey(settings, true), caches = survey(settings, false);
    uint64_t plain_bytes = plain.least_bytes + plain.weight;
    struct demand demand = {
        .settings = settings, .plain_bytes = plain_bytes, .has_caches = caches.count > 0, .current = current};
    int error = promise_budget(settings, &demand, shared_folder, failure);
    if (error)
        return error;

    /*
     * A memory disk that lacks room fails, while a cache only slows down. So memory disks come first,
     * and only an eighth of the budget is kept back for caches.
     */
    uint64_t budget = settings->memory_bytes, least_bytes = caches.least_bytes + least_for_write_logs(settings);
    if (budget < plain.least_bytes + least_bytes)
        return fail(failure, EINVAL, "--memory: %s leaves no room for a write log; give at least %s",
                    units_format_size(budget).text, units_format_size(plain.least_bytes + least_bytes).text);
    uint64_t kept_bytes =
        caches.count ? clamp(round_down(budget / 8, PAGE_BYTES), least_bytes, budget - plain.least_bytes) : 0;
    plain_bytes = MIN(plain_bytes, budget - kept_bytes);
    divide(settings, plain, plain_bytes);
    uint64_t cache_bytes = budget - plain_bytes;
    uint64_t log_bytes = plan_write_logs(settings, cache_bytes / MAX(caches.count, 1), cache_bytes - least_bytes);
    divide(settings, caches, cache_bytes - log_bytes);
    return 0;
}

int settings_plan_memory(struct settings *settings, const char *shared_folder, struct failure *failure)
{
    settings->wanted_memory_bytes = settings->memory_bytes;
    return plan_memory_again(settings, NULL, shared_folder, failure);
}
