#include "config/memory_plan.h"

#include "base/base.h"
#include "config/footprint.h"

#include <errno.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define PAGE_BYTES (4 * KIB)

/* The least room for the page cache above a device, and the part of what is left that it gets if it can. */
#define LEAST_PAGE_CACHE_BYTES (16 * MIB)
enum { LEFT_PER_PAGE_CACHE = 8 };

/* What a disk counts for beside others of its kind. There are two kinds: all that is not plain is a cache here. */
static uint64_t weight_of(const struct disk_settings *disk)
{
    if (!settings_is_plain(disk))
        return 1;
    return clamp(round_up(disk->size_bytes, PAGE_BYTES), DISK_MIN_MEMORY_BYTES, DISK_MAX_MEMORY_BYTES) -
           DISK_MIN_MEMORY_BYTES;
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
        if (settings_is_plain(&settings->disks[i]) == plain) {
            kind.count++;
            kind.least_bytes += DISK_MIN_MEMORY_BYTES;
            kind.weight += weight_of(&settings->disks[i]);
        }
    }
    return kind;
}

/* A wired disk has a pool of its own. The others of its kind share one, of all that is left. */
static void divide(struct settings *settings, struct kind kind, uint64_t bytes)
{
    uint64_t spare_pages = (bytes - kind.least_bytes) / PAGE_BYTES;
    struct memory_share shared = {.pool_bytes = bytes};
    unsigned preloading_count = 0;
    for (unsigned i = settings->disk_count; i-- > 0;) {
        struct disk_settings *disk = &settings->disks[i];
        if (settings_is_plain(disk) != kind.plain)
            continue;
        if (disk->wired) {
            uint64_t pages = (uint64_t)((unsigned __int128)spare_pages * weight_of(disk) / MAX(kind.weight, 1));
            uint64_t part = DISK_MIN_MEMORY_BYTES + pages * PAGE_BYTES;
            disk->share = (struct memory_share){i, 1, part, part, part};
            shared.pool_bytes -= part;
        } else {
            shared.pool = i;
            shared.pool_disk_count++;
            preloading_count += disk->preload;
        }
    }
    shared.preload_bytes = round_down(shared.pool_bytes / MAX(preloading_count, 1), PAGE_BYTES);
    for (unsigned i = 0; i < settings->disk_count; i++) {
        struct disk_settings *disk = &settings->disks[i];
        if (settings_is_plain(disk) != kind.plain || disk->wired)
            continue;
        disk->share = shared;
        disk->share.most_bytes =
            MIN(shared.pool_bytes, kind.plain ? DISK_MIN_MEMORY_BYTES + weight_of(disk) : UINT64_MAX);
    }
}

/* What the server asks for, apart from the size of its budget. */
struct demand {
    const struct settings *settings;
    uint64_t plain_bytes; /* what its plain memory disks can hold */
    bool has_caches;
    uint64_t page_cache_bytes;
};

/* The most that a disk with stores can hold, as far as that is known before they are opened. */
static uint64_t known_size(const struct disk_settings *disk)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < disk->store_count; i++) {
        struct stat file;
        bool is_file = stat(disk->stores[i], &file) == 0 && S_ISREG(file.st_mode);
        if (!is_file && !disk->size_bytes)
            return DISK_MAX_MEMORY_BYTES;
        bytes += is_file ? (uint64_t)file.st_size : disk->size_bytes;
    }
    return MIN(bytes, DISK_MAX_MEMORY_BYTES);
}

static uint64_t need_in_cgroup(const struct demand *demand, uint64_t budget)
{
    return footprint_bytes(demand->settings, budget) + demand->page_cache_bytes;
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
        if (disk->store_count > 0)
            bytes += known_size(disk);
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

/* In whole MiB, by bisection. */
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

/* What all the limits over the server come to. */
struct room {
    uint64_t limit_bytes, left_bytes, most_budget_bytes;
    const struct promise_level *tightest; /* the one that sets the most */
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
    uint64_t least = demand->settings->disk_count * DISK_MIN_MEMORY_BYTES;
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
    return MIN(MIN(demand->plain_bytes, room->limit_bytes / 2) + cache_bytes, room->most_budget_bytes);
}

/* See rights_plan_without_shield. Asking about the shield takes the same right as setting it. */
static bool needs_page_cache_room(const struct settings *settings)
{
    return settings->device && !settings->device->alone && settings->promise.levels[0].limit.from_cgroup &&
           prctl(PR_GET_IO_FLUSHER, 0, 0, 0, 0) < 0;
}

static int choose_budget(struct settings *settings, struct demand *demand, struct failure *failure)
{
    demand->page_cache_bytes = needs_page_cache_room(settings) ? LEAST_PAGE_CACHE_BYTES : 0;
    struct room room = measure_room(demand, &settings->promise);
    uint64_t least = settings->disk_count * DISK_MIN_MEMORY_BYTES;
    uint64_t budget = settings->memory_bytes ? settings->memory_bytes : MAX(default_budget(demand, &room), least);
    if (!demand->has_caches)
        budget = MIN(budget, demand->plain_bytes);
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

static int promise_budget(struct settings *settings, struct demand *demand, struct failure *failure)
{
    promise_survey(&settings->promise);
    int error = choose_budget(settings, demand, failure);
    if (!error)
        error = promise_make(&settings->promise, need_in_cgroup(demand, settings->memory_bytes),
                             need_in_ram(demand, settings->memory_bytes), failure);
    if (error)
        promise_close(&settings->promise);
    return error;
}

int settings_plan_budget(struct settings *settings, struct failure *failure)
{
    struct kind plain = survey(settings, true), caches = survey(settings, false);
    uint64_t plain_bytes = plain.least_bytes + plain.weight;
    int error = promise_budget(settings, &(struct demand){settings, plain_bytes, caches.count > 0, 0}, failure);
    if (error)
        return error;

    /* A memory disk that lacks room fails, while a cache only slows down. So caches are sure of just an eighth. */
    uint64_t budget = settings->memory_bytes;
    uint64_t kept_bytes =
        caches.count ? clamp(round_down(budget / 8, PAGE_BYTES), caches.least_bytes, budget - plain.least_bytes) : 0;
    plain_bytes = MIN(plain_bytes, budget - kept_bytes);
    divide(settings, plain, plain_bytes);
    divide(settings, caches, budget - plain_bytes);
    return 0;
}
