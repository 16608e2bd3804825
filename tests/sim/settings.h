/* What a simulated machine is made of. */
#pragma once

#include "core/disk/disk.h"
#include "fault_layer.h"

enum { SIM_MAX_DISKS = 2, SIM_MAX_STORES = 3 };

struct disk_settings {
    uint64_t size_bytes;    /* a memory disk's; stores decide that of any other */
    struct islands islands; /* with these, every size and offset in the simulator is a packed one */
    unsigned store_count;
    struct store_settings stores[SIM_MAX_STORES];
    struct store_settings journal; /* for deferred durability */
    uint64_t stripe_bytes;
    bool spill;
    enum pageout_policy pageout;
    enum durability durability;
    uint64_t delay_ns, store_timeout_ns, max_rate;
    uint64_t poll_lag_ns; /* the most by which the disk thread is late */
};

struct settings {
    bool is_brief; /* a short run with many power cuts */
    bool is_flood; /* a disk with a journal and much memory, and no faults: only the throttle keeps it from lagging */
    uint64_t budget_bytes;
    unsigned disk_count;
    struct disk_settings disks[SIM_MAX_DISKS];
};

/* `deferred` asks for one small disk with a journal, and a brief run. */
void settings_choose(struct settings *settings, struct world *world, bool deferred);

/* Chooses a store's speeds, its limits and the operations that it refuses. */
void settings_choose_abilities(struct store_settings *store, struct world *world);
