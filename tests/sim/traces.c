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
