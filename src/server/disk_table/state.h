/* The table and its entries, for the files of this module. */
#pragma once

#include "server/disk_table/disk_table.h"

#include <sys/queue.h>

struct disk_entry {
    struct disk_table *table;
    disk_id id;
    struct disk_settings settings;
    struct name_claim claim;
    struct listener control;
    struct resources *resources;
    _Atomic enum disk_state *state; /* a mapping of its own, shared with every worker */
    TAILQ_ENTRY(disk_entry) link;
};

struct disk_table {
    struct settings settings;
    struct device_settings device; /* what those point to after a hand-over */
    struct run_folder folder;
    TAILQ_HEAD(, disk_entry) entries;
    disk_id last_id;
    struct disk_settings serving[SETTINGS_MAX_DISKS]; /* the disks of `settings`, which borrow the entries' texts */
};

/* Brings the disks of table->settings up to date. Call it after any change to the entries. */
void table_gather_settings(struct disk_table *table);
