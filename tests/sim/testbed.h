/* Disks on timed stores, for questions of time and counts. The bytes are left to the random runs. */
#pragma once

#include "core/disk/disk.h"
#include "timed_store.h"

#define PAGE (4 * KIB)
#define TESTBED_STORE_BYTES (64 * GIB)
#define TESTBED_DELAY_NS (5 * SECOND_NS)

enum { TESTBED_DISKS = 2, TESTBED_STORES = 2 };

struct bed_disk {
    struct disk_host hooks;
    struct testbed *bed;
    struct disk *disk;
    struct timed_store stores[TESTBED_STORES];
    struct timed_store journal;
    struct event poll;
    int arena_fd;
};

struct testbed {
    struct world world;
    struct budget *budget;
    uint64_t memory_bytes;
    uint64_t shared_window_bytes; /* if set, the one limit on bytes in flight to all stores together */
    struct bed_disk disks[TESTBED_DISKS];
    unsigned disk_count;
    struct iovec buffer; /* of every request */
};

struct testbed *testbed_create(uint64_t memory_bytes, unsigned disk_count, uint64_t seed);
void testbed_destroy(struct testbed *bed);

static inline struct disk_policy testbed_policy(bool spills)
{
    return disk_policy_for((struct disk_mode){.has_store = !spills, .spills = spills});
}

/* Takes the policy, page-out, rate, stripe and any delay from `config`. A stripe has two such stores. */
struct bed_disk *testbed_add_disk(struct testbed *bed, struct store_timing model, struct disk_config config);

void testbed_run_for(struct testbed *bed, uint64_t duration_ns);
/* Runs the next event, which must exist. */
void testbed_step(struct testbed *bed);

/* Runs one request to its end, and returns how long it took. It must succeed. */
uint64_t testbed_perform(struct bed_disk *disk, enum disk_op op, uint64_t offset, uint64_t length);

struct disk_stats testbed_stats(const struct bed_disk *disk);
