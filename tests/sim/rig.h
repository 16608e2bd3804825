/* What the directed cases share: one disk on a plain store, and short ways to drive it. */
#pragma once

#include "deferred.h"
#include "machine.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define PAGE (4 * KIB)
#define DISK_BYTES (4 * MIB)
#define LATENCY_NS MILLISECOND_NS
#define DELAY_NS (5 * SECOND_NS)
#define TIMEOUT_NS (30 * SECOND_NS)
#define MOMENT_NS (100 * MILLISECOND_NS) /* long for the store, and short for the delay */

struct rig {
    struct settings settings; /* a case may change them before `start` */
    struct world world;
    struct machine machine;
    struct host *host;
    struct model_store *store;
    struct fault_layer *layer; /* over that store */
};

static inline void failed(const char *text)
{
    fail_msg("%s", text);
}

static inline int set_up(void **state)
{
    const struct disk_settings disk = {
        .store_count = 1,
        .stores = {{.size_bytes = DISK_BYTES,
                    .block_bytes = 512,
                    .max_io_bytes = MIB,
                    .bytes_per_second = 100 * MIB,
                    .latency_ns = LATENCY_NS,
                    .zeroes_cheaply = true}},
        .delay_ns = DELAY_NS,
        .store_timeout_ns = TIMEOUT_NS,
    };
    struct rig *rig = *state = allocate(sizeof *rig);
    rig->settings = (struct settings){.budget_bytes = MIB, .disk_count = 1, .disks = {disk, disk}};
    rig->settings.disks[0].journal = disk.stores[0];
    rig->settings.disks[0].journal.size_bytes = MIB;
    rig->settings.disks[0].journal.starts_blank = true;
    rig->host = &rig->machine.hosts[0];
    rig->store = &rig->host->stores[0];
    rig->layer = &rig->host->layers[0];
    return 0;
}

static inline int tear_down(void **state)
{
    free(*state);
    return 0;
}

static inline void start(struct rig *rig)
{
    world_init(&rig->world, 1, failed);
    machine_init(&rig->machine, &rig->world, &rig->settings);
    rig->machine.check_percent = 10;
    machine_run_for(&rig->machine, 0);
}

static inline void stop(struct rig *rig)
{
    machine_drain(&rig->machine);
    machine_settle(&rig->machine, true);
    machine_destroy(&rig->machine);
}

static inline int attempt(struct rig *rig, enum disk_op op, uint64_t offset, uint64_t length)
{
    return machine_perform(&rig->machine, rig->host, (struct order){op, .offset = offset, .length = length});
}

/* Returns how long it took. */
static inline uint64_t perform(struct rig *rig, enum disk_op op, uint64_t offset, uint64_t length)
{
    uint64_t began_ns = rig->world.now_ns;
    assert_int_equal(attempt(rig, op, offset, length), 0);
    return rig->world.now_ns - began_ns;
}

static inline void park(struct rig *rig, enum disk_op op, uint64_t offset, uint64_t length, int *outcome)
{
    client_submit(rig->host, (struct order){op, .offset = offset, .length = length, .outcome = outcome});
    assert_int_equal(*outcome, OUTCOME_PENDING);
}

static inline void run_until_sent(struct rig *rig, enum store_op op)
{
    uint64_t before = rig->layer->traffic.submitted[op], limit_ns = rig->world.now_ns + 2 * DELAY_NS;
    while (rig->layer->traffic.submitted[op] == before)
        assert_true(machine_step(&rig->machine, limit_ns));
}

static inline void hang(struct rig *rig, uint64_t duration_ns)
{
    rig->layer->hung_until_ns = rig->world.now_ns + duration_ns;
}

static inline void break_store(struct rig *rig, unsigned ops, uint64_t duration_ns)
{
    rig->layer->fault = (struct store_fault){ops, 100, -ENOTCONN, .until_ns = rig->world.now_ns + duration_ns};
}

static inline struct disk_stats stats_of(struct host *host)
{
    struct disk_stats stats;
    disk_get_stats(host->disk, &stats);
    return stats;
}

static inline void start_deferred(struct rig *rig)
{
    rig->settings.disks[0].durability = DURABILITY_DEFERRED;
    start(rig);
    machine_run_for(&rig->machine, MOMENT_NS);
}

static inline void span_a_flush(struct rig *rig)
{
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    perform(rig, DISK_WRITE, PAGE, PAGE);
}

static inline void run_to(struct rig *rig, enum cut_point point)
{
    uint64_t limit_ns = rig->world.now_ns + 2 * DELAY_NS;
    while (deferred_cut_point(rig->host) != point)
        assert_true(machine_step(&rig->machine, limit_ns));
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
