/* What a simulated machine is made of. */
#pragma once

#include "core/disk/disk.h"
#include "fault_layer.h"

enum { SIM_MAX_DISKS = 2, SIM_MAX_STORES = 3 };

/* The stores that a disk's layers may have, beside its members and its journal. */
enum fast_store { FAST_SPILL, FAST_READ_CACHE, FAST_WRITE_LOG, FAST_STORE_KINDS };

/* The shipped layers below a disk. Zeroes ask for none. */
struct stack_settings {
    struct store_settings fast[FAST_STORE_KINDS]; /* one with no size is left out; the spill file is a layer's */
    bool is_overlay;                              /* over the one store */
    enum compression compression;                 /* of a memory disk or an overlay */
    uint64_t buffer_bytes;                        /* of the write log */
    uint32_t segment_pages;                       /* of the read cache */
    uint64_t cache_timeout_ns;
};

struct disk_settings {
    uint64_t size_bytes;    /* a memory disk's; stores decide that of any other */
    struct islands islands; /* with these, every size and offset in the simulator is a packed one */
    unsigned store_count;
    struct store_settings stores[SIM_MAX_STORES];
    struct store_settings journal; /* for deferred durability */
    struct stack_settings stack;
    uint64_t stripe_bytes;
    bool spill;
    enum pageout_policy pageout;
    enum durability durability;
    uint64_t delay_ns, store_timeout_ns, max_rate;
    uint64_t poll_lag_ns; /* the most by which the disk thread is late */
};

struct settings {
    bool is_brief;   /* a short run with many power cuts */
    bool is_flood;   /* a disk with a journal and much memory, and no faults: only the throttle keeps it from lagging */
    bool is_stacked; /* a short run on a random stack of layers */
    bool has_snapshots;
    uint64_t budget_bytes;
    unsigned disk_count;
    struct disk_settings disks[SIM_MAX_DISKS];
};

enum run_kind {
    RUN_USUAL,
    RUN_DEFERRED,  /* one small disk with a journal, and a brief run */
    RUN_SNAPSHOTS, /* the usual run, with snapshots */
    RUN_STACKS,    /* small disks on the shipped layers, with or without snapshots */
};

void settings_choose(struct settings *settings, struct world *world, enum run_kind kind);

/* Chooses a store's speeds, its limits and the operations that it refuses. */
void settings_choose_abilities(struct store_settings *store, struct world *world);
