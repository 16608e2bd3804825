#include "traces.h"

#include <math.h>

enum {
    MEMORY_PAGES = 1024,
    DISK_PAGES = 16 * MEMORY_PAGES,
    REQUESTS = 48 * MEMORY_PAGES,
    SHIFTS = 6,
};

#define PAUSE_NS (200 * MICROSECOND_NS)

struct access {
    uint64_t page;
    unsigned write_percent;
};

const char *trace_name(enum trace trace)
{
    static const char *const names[TRACES] = {"skewed reads", "skewed writes", "working set and scan",
                                              "loop",         "mixed",         "shifting"};
    return names[trace];
}

/* Zipf's law with exponent 1. */
static uint64_t skewed(struct world *world, uint64_t pages)
{
    return (uint64_t)pow((double)pages, (double)random_below(world, UINT32_MAX) / UINT32_MAX) - 1;
}

static struct access next_access(enum trace trace, struct world *world, uint64_t step)
{
    switch (trace) {
    case SKEWED_READS:
        return (struct access){skewed(world, DISK_PAGES), 0};
    case SKEWED_WRITES:
        return (struct access){skewed(world, DISK_PAGES), 80};
    case SET_AND_SCAN:
        if (step % 2)
            return (struct access){random_below(world, MEMORY_PAGES * 6 / 10), 10};
        return (struct access){MEMORY_PAGES + step / 2 % (DISK_PAGES - MEMORY_PAGES), 0};
    case LOOP:
        return (struct access){step % (MEMORY_PAGES * 3 / 2), 10};
    case MIXED:
        /* A database: a log that is only appended to, and skewed reads and updates. */
        if (step % 8 == 0)
            return (struct access){DISK_PAGES / 2 + step / 8, 100};
        return (struct access){skewed(world, DISK_PAGES / 2), 30};
    default:
        return (struct access){step * SHIFTS / REQUESTS * MEMORY_PAGES + random_below(world, MEMORY_PAGES * 8 / 10),
                               20};
    }
}

/* Neighbours in a trace are not neighbours on the disk, so that read-ahead and merging stay out of the counts. */
static uint64_t offset_of(uint64_t page)
{
    return page * 64 * PAGE;
}

struct store_counts trace_replay(enum trace trace, struct disk_config config, uint64_t seed)
{
    struct testbed *bed = testbed_create(MEMORY_PAGES * PAGE, 1, seed);
    struct bed_disk *disk = testbed_add_disk(bed, NVME_DISK, config);
    for (uint64_t page = 0; config.policy.writes_lazily && page < 2 * (uint64_t)MEMORY_PAGES; page++)
        testbed_perform(disk, DISK_WRITE, offset_of(DISK_PAGES + page), PAGE);
    disk->stores[0].counts = (struct store_counts){0};

    /* Its own stream of chance, so that every policy meets the same requests. */
    struct world chance;
    world_init(&chance, seed, NULL);
    for (uint64_t step = 0; step < REQUESTS; step++) {
        struct access access = next_access(trace, &chance, step);
        bool writes = random_chance(&chance, access.write_percent);
        testbed_perform(disk, writes ? DISK_WRITE : DISK_READ, offset_of(access.page), PAGE);
        testbed_run_for(bed, PAUSE_NS);
    }
    testbed_perform(disk, DISK_SYNC, 0, 0);
    struct store_counts counts = disk->stores[0].counts;
    testbed_destroy(bed);
    return counts;
}

/* ---- Mixed traces, of visits to files that lie side by side ---- */

enum { MIXED_MEMORY_PAGES = 4096, FILES = 2048, VISITS = 4000, RECENT_FILES = 256, VISITS_PER_SCAN = 1000 };

#define FILE_SPACING_BYTES (256 * KIB)
#define FILE_REQUEST_BYTES (32 * KIB)
#define SCAN_BYTES (8 * MIB)
/* An old partition table starts the first partition here, so that no block of its file system is a whole page. */
#define MISALIGNMENT_BYTES (63 * UINT64_C(512))

struct visitor {
    struct bed_disk *disk;
    struct world chance;
    uint64_t written_files;
};

const char *mixed_trace_name(enum mixed_trace trace)
{
    static const char *const names[MIXED_TRACES] = {"short runs", "partial pages", "rewrites", "all three, and scans"};
    return names[trace];
}

static void pass_over(struct bed_disk *disk, enum disk_op op, uint64_t offset, uint64_t length)
{
    for (uint64_t done = 0; done < length; done += FILE_REQUEST_BYTES) {
        testbed_perform(disk, op, offset + done, MIN(FILE_REQUEST_BYTES, length - done));
        testbed_run_for(disk->bed, PAUSE_NS);
    }
}

/* From 8 to 192 KiB. */
static uint64_t file_bytes(uint64_t file)
{
    return (2 + file * 29 % 47) * PAGE;
}

static void read_a_file(struct visitor *visitor)
{
    uint64_t file = skewed(&visitor->chance, FILES);
    pass_over(visitor->disk, DISK_READ, file * FILE_SPACING_BYTES, file_bytes(file));
}

static void touch_some_sectors(struct visitor *visitor)
{
    uint64_t offset = GIB + MISALIGNMENT_BYTES + skewed(&visitor->chance, 4 * FILES) * 8 * PAGE;
    for (int requests = 0; requests < 3; requests++) {
        uint64_t length = random_between(&visitor->chance, 1, 16) * 512;
        pass_over(visitor->disk, random_chance(&visitor->chance, 40) ? DISK_WRITE : DISK_READ, offset, length);
        offset += length;
    }
}

/* Writes a new file, or reads one of the latest and perhaps writes it again, as a build does. */
static void write_or_revisit_a_file(struct visitor *visitor)
{
    bool is_new = !visitor->written_files || random_chance(&visitor->chance, 30);
    visitor->written_files += is_new;
    uint64_t age = is_new ? 0 : random_below(&visitor->chance, MIN(visitor->written_files, RECENT_FILES));
    uint64_t file = visitor->written_files - age, offset = 2 * GIB + file * FILE_SPACING_BYTES;
    if (!is_new)
        pass_over(visitor->disk, DISK_READ, offset, file_bytes(file));
    if (is_new || random_chance(&visitor->chance, 30))
        pass_over(visitor->disk, DISK_WRITE, offset, file_bytes(file));
}

uint64_t mixed_trace_replay(enum mixed_trace trace, struct disk_config config, uint64_t seed)
{
    static void (*const visits[])(struct visitor *) = {read_a_file, touch_some_sectors, write_or_revisit_a_file};
    struct testbed *bed = testbed_create(MIXED_MEMORY_PAGES * PAGE, 1, seed);
    struct visitor visitor = {.disk = testbed_add_disk(bed, CLOUD_DISK, config)};
    world_init(&visitor.chance, seed, NULL);
    for (uint64_t visit = 0; visit < VISITS; visit++) {
        visits[trace == ALL_AND_SCANS ? random_below(&visitor.chance, COUNT_OF(visits)) : trace](&visitor);
        if (trace == ALL_AND_SCANS && visit % VISITS_PER_SCAN == VISITS_PER_SCAN / 2)
            pass_over(visitor.disk, DISK_READ, 4 * GIB + visit * SCAN_BYTES, SCAN_BYTES);
    }
    testbed_perform(visitor.disk, DISK_SYNC, 0, 0);
    uint64_t read_bytes = visitor.disk->stores[0].counts.read_bytes;
    testbed_destroy(bed);
    return read_bytes;
}
