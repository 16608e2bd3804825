#include "settings.h"

#include "core/journal/journal.h"
#include "store/write_log/write_log.h"

#include <inttypes.h>

static uint64_t choose_size(struct world *world, uint64_t least_bytes, uint64_t most_bytes)
{
    uint64_t unit = RANDOM_PICK(world, 1, 512, 4096, 4096);
    return round_up(random_between(world, least_bytes, most_bytes), unit);
}

/* Most stores are limited by bandwidth alone. */
static void choose_speed(struct store_settings *store, struct world *world)
{
    store->bytes_per_second = RANDOM_PICK(world, 10 * MIB, 100 * MIB, 2 * GIB);
    store->latency_ns = RANDOM_PICK(world, 20, 200, 2000, 8000) * MICROSECOND_NS;
    store->jitter_ns = store->latency_ns * RANDOM_PICK(world, 0, 1, 4);
    store->limits.request_ns = RANDOM_PICK(world, 0, 0, 0, 0, 300, 4000) * MICROSECOND_NS;
    store->limits.seek_ns = RANDOM_PICK(world, 0, 0, 0, 0, 1, 8) * MILLISECOND_NS;
    store->limits.zero_bytes_per_second = RANDOM_PICK(world, 0, 0, 2 * MIB, store->bytes_per_second);
}

void settings_choose_abilities(struct store_settings *store, struct world *world)
{
    store->block_bytes = RANDOM_PICK(world, 512, 512, 4096);
    store->max_io_bytes = RANDOM_PICK(world, 4 * KIB, 12 * KIB, 64 * KIB, MIB, 32 * MIB);
    choose_speed(store, world);
    /* Nobody could wait for terabytes of zeroes to be written. */
    bool must_make_holes = store->islands.gap_bytes;
    store->zeroes_cheaply = must_make_holes || random_chance(world, 60);
    store->refused_ops = 0;
    if (!must_make_holes && random_chance(world, store->zeroes_cheaply ? 5 : 50))
        store->refused_ops |= 1U << STORE_ZERO;
    if (random_chance(world, 25))
        store->refused_ops |= 1U << STORE_TRIM;
    if (random_chance(world, 25))
        store->refused_ops |= 1U << STORE_EXTENT;
    world_trace(world, "  block %u, max I/O %u, cheap zeroes %d, refuses %#x", store->block_bytes, store->max_io_bytes,
                store->zeroes_cheaply, store->refused_ops);
    world_trace(world,
                "  %" PRIu64 " bytes/s, zeroes %" PRIu64 " bytes/s; latency %" PRIu64 ", request %" PRIu64
                ", seek %" PRIu64 " ns",
                store->bytes_per_second, store->limits.zero_bytes_per_second, store->latency_ns,
                store->limits.request_ns, store->limits.seek_ns);
}

static void choose_store(struct store_settings *store, struct world *world, uint64_t least_bytes, uint64_t most_bytes)
{
    store->size_bytes = choose_size(world, least_bytes, MAX(least_bytes, most_bytes));
    store->trim_effect = RANDOM_PICK(world, TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES);
    world_trace(world, " store of %" PRIu64 " bytes, trim effect %d", store->size_bytes, store->trim_effect);
    settings_choose_abilities(store, world);
}

/* Spreads the disk over a terabyte or two. Its members are alike, so each has its share of every island and gap. */
static void choose_islands(struct disk_settings *disk, struct world *world, uint64_t most_bytes)
{
    unsigned members = MAX(disk->store_count, 1);
    uint64_t row_bytes = members * MAX(disk->stripe_bytes, 4 * KIB), count = random_between(world, 2, 4);
    disk->islands.island_bytes = round_up(random_between(world, 1, most_bytes / count), row_bytes);
    disk->islands.gap_bytes = round_up(random_between(world, 1024 * GIB, 2048 * GIB) / (count - 1), row_bytes);
    disk->size_bytes = count * disk->islands.island_bytes;
    world_trace(world, "  islands of %" PRIu64 " bytes, gaps of %" PRIu64, disk->islands.island_bytes,
                disk->islands.gap_bytes);
    for (unsigned i = 0; i < disk->store_count; i++) {
        disk->stores[i].islands =
            (struct islands){disk->islands.island_bytes / members, disk->islands.gap_bytes / members};
        choose_store(&disk->stores[i], world, 1, 1);
        disk->stores[i].size_bytes = disk->size_bytes / members;
    }
}

static void choose_journal(struct store_settings *journal, struct world *world, uint64_t most_bytes)
{
    choose_store(journal, world, JOURNAL_MIN_BYTES, random_chance(world, 70) ? 0 : JOURNAL_MIN_BYTES + most_bytes);
    journal->max_io_bytes = MAX(journal->max_io_bytes, 2 * JOURNAL_BLOCK_BYTES);
    journal->starts_blank = true;
}

static void choose_fast_store(struct disk_settings *disk, struct world *world, enum fast_store kind,
                              uint64_t size_bytes)
{
    struct store_settings *store = &disk->stack.fast[kind];
    world_trace(world, " fast store %d of %" PRIu64 " bytes", kind, size_bytes);
    *store = (struct store_settings){.size_bytes = size_bytes, .starts_blank = true};
    store->trim_effect = RANDOM_PICK(world, TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES);
    settings_choose_abilities(store, world);
    /* A compressed store writes each record whole, as any file allows. */
    if (kind == FAST_SPILL && disk->stack.compression)
        store->max_io_bytes = MAX(store->max_io_bytes, 2 * COMPRESS_UNIT_BYTES);
}

/* A disk that compresses has a mebibyte of memory at least, so only a larger one fills up or spills. */
static void choose_compression(struct disk_settings *disk, struct world *world)
{
    disk->stack.compression = RANDOM_PICK(world, COMPRESSION_LZ4, COMPRESSION_LZ4, COMPRESSION_LZ4, COMPRESSION_ZSTD);
    disk->delay_ns = RANDOM_PICK(world, 0, 0, 1000) * MILLISECOND_NS;
    uint64_t *size_bytes = disk->store_count ? &disk->stores[0].size_bytes : &disk->size_bytes;
    *size_bytes += random_chance(world, 8) ? MIB : 0;
    world_trace(world, " compression %d of %" PRIu64 " bytes", disk->stack.compression, *size_bytes);
}

/* Any layers that the options allow together. */
static void choose_stack(struct disk_settings *disk, struct world *world, const struct settings *settings)
{
    struct stack_settings *stack = &disk->stack;
    if (disk->spill)
        return;
    stack->is_overlay = disk->store_count == 1 && disk->durability == DURABILITY_SAFE && random_chance(world, 50);
    world_trace(world, " overlay %d", stack->is_overlay);
    if ((stack->is_overlay || !disk->store_count) && settings->disk_count == 1 && random_chance(world, 45))
        choose_compression(disk, world);
    uint64_t size_bytes = disk->store_count ? disk->stores[0].size_bytes : disk->size_bytes;
    if ((stack->is_overlay || stack->compression) && random_chance(world, 60))
        choose_fast_store(disk, world, FAST_SPILL, stack->compression ? compress_spill_bytes(size_bytes) : size_bytes);
    if (!disk->store_count)
        return;
    if (random_chance(world, 65)) {
        stack->segment_pages = RANDOM_PICK(world, 1, 2, 4, 8);
        stack->cache_timeout_ns = RANDOM_PICK(world, 100, 1000) * MILLISECOND_NS;
        uint64_t segment_count = RANDOM_PICK(world, 4, 8, 12);
        choose_fast_store(disk, world, FAST_READ_CACHE, (3 + segment_count * stack->segment_pages) * 4 * KIB);
    }
    if (!stack->is_overlay && disk->durability != DURABILITY_DEFERRED && random_chance(world, 75)) {
        stack->buffer_bytes = WRITE_LOG_LEAST_BUFFER_BYTES * RANDOM_PICK(world, 1, 1, 2, 4);
        choose_fast_store(disk, world, FAST_WRITE_LOG, stack->buffer_bytes + RANDOM_PICK(world, 8, 8, 72) * KIB);
    }
}

static void choose_disk(struct disk_settings *disk, struct world *world, const struct settings *settings)
{
    bool deferred = settings->is_brief || settings->is_flood;
    uint64_t most_bytes = RANDOM_PICK(world, 20 * KIB, 160 * KIB, 400 * KIB, 400 * KIB, MIB, 3 * MIB);
    disk->store_count = RANDOM_PICK(world, 0, 1, 1, 1, 1, 2, 2, 3);
    disk->durability =
        RANDOM_PICK(world, DURABILITY_SAFE, DURABILITY_SAFE, DURABILITY_SAFE, DURABILITY_THROUGH, DURABILITY_DEFERRED);
    if (settings->is_stacked)
        most_bytes = RANDOM_PICK(world, 20 * KIB, 48 * KIB, 100 * KIB, 160 * KIB, 160 * KIB, 256 * KIB);
    if (deferred) {
        most_bytes =
            settings->is_flood ? 3 * MIB : RANDOM_PICK(world, 20 * KIB, 48 * KIB, 100 * KIB, 160 * KIB, 320 * KIB);
        disk->store_count = MAX(disk->store_count, 1);
        disk->durability = DURABILITY_DEFERRED;
    }
    disk->delay_ns =
        (deferred ? RANDOM_PICK(world, 0, 1, 10, 50, 5000) : RANDOM_PICK(world, 0, 1, 50, 5000, 5000, 600000)) *
        MILLISECOND_NS;
    disk->store_timeout_ns = RANDOM_PICK(world, 4, 10, 30) * SECOND_NS;
    disk->poll_lag_ns = RANDOM_PICK(world, 0, 50, 2000) * MICROSECOND_NS;
    disk->max_rate = RANDOM_PICK(world, 0, 0, 0, 0, MIB, 20 * MIB);
    disk->pageout = random_chance(world, 40) ? PAGEOUT_S3_FIFO : random_below(world, PAGEOUT_POLICIES);
    disk->spill = disk->store_count == 1 && disk->durability != DURABILITY_DEFERRED && random_chance(world, 15);
    if (!disk->store_count)
        disk->size_bytes = choose_size(world, 1, most_bytes);
    if (disk->store_count > 1)
        disk->stripe_bytes =
            RANDOM_PICK(world, 4 * KIB, 12 * KIB, deferred || settings->is_stacked ? 16 * KIB : 64 * KIB);
    world_trace(world,
                "disk of %u stores, stripe %" PRIu64 ", durability %d, delay %" PRIu64 " ns, timeout %" PRIu64 " ns",
                disk->store_count, disk->stripe_bytes, disk->durability, disk->delay_ns, disk->store_timeout_ns);
    world_trace(world, "  spill %d, max rate %" PRIu64, disk->spill, disk->max_rate);
    if (!settings->is_stacked && random_chance(world, deferred ? 3 : 8))
        choose_islands(disk, world, most_bytes);
    for (unsigned i = 0; i < disk->store_count && !disk->islands.gap_bytes; i++)
        choose_store(&disk->stores[i], world, MAX(disk->stripe_bytes, 1), most_bytes / disk->store_count);
    /* The log keeps spread offsets, and would outlast a spill file. In a flood nothing may excuse a lag. */
    bool may_log = !disk->islands.gap_bytes && !disk->spill && !settings->is_flood && !settings->is_stacked &&
                   random_chance(world, 15);
    for (unsigned i = 0; may_log && i < disk->store_count; i++) {
        disk->stores[i].log_room_bytes = RANDOM_PICK(world, 0, 16 * KIB, 128 * KIB, MIB);
        world_trace(world, " store %u has a log of %" PRIu64 " bytes", i, disk->stores[i].log_room_bytes);
    }
    if (disk->store_count && disk->durability == DURABILITY_DEFERRED)
        choose_journal(&disk->journal, world, most_bytes);
    if (settings->is_stacked)
        choose_stack(disk, world, settings);
}

void settings_choose(struct settings *settings, struct world *world, enum run_kind kind)
{
    *settings = (struct settings){.is_brief = kind == RUN_DEFERRED, .is_stacked = kind == RUN_STACKS};
    settings->disk_count = !settings->is_brief && random_chance(world, settings->is_stacked ? 5 : 20) ? 2 : 1;
    uint64_t spare_bytes = RANDOM_PICK(world, 0, 0, 20 * KIB, 64 * KIB, 192 * KIB, MIB, 8 * MIB);
    settings->is_flood =
        !settings->is_brief && !settings->is_stacked && settings->disk_count == 1 && random_chance(world, 12);
    settings->has_snapshots = kind == RUN_SNAPSHOTS || (settings->is_stacked && random_chance(world, 25));
    /* Most of a short run's time is the kernel's, which gives the arena its pages. */
    if (settings->is_stacked)
        spare_bytes = RANDOM_PICK(world, 0, 0, 0, 20 * KIB, 64 * KIB, 192 * KIB);
    if (settings->is_flood)
        spare_bytes = 8 * MIB;
    settings->budget_bytes = settings->disk_count * DISK_MIN_MEMORY_BYTES + spare_bytes;
    world_trace(world, "budget of %" PRIu64 " bytes", settings->budget_bytes);
    for (unsigned i = 0; i < settings->disk_count; i++)
        choose_disk(&settings->disks[i], world, settings);
    if (settings->disks->stack.compression) {
        settings->budget_bytes = DISK_MIN_COMPRESSING_BYTES + spare_bytes;
        world_trace(world, "budget of %" PRIu64 " bytes instead", settings->budget_bytes);
    }
}
