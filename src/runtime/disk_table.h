/*
 * All that a server holds apart from its threads: names, stores, arenas and control sockets. They are descriptors
 * and plain memory, so a process that has them may fork, and an engine may be opened on them more than once.
 */
#pragma once

#include "runtime/disk_thread.h"
#include "runtime/run_folder/run_folder.h"

struct disk_entry {
    uint32_t id;
    struct name_claim claim;
    struct listener control;
    struct resources resources;
    struct disk_thread_shapes *shapes; /* shared with every worker */
};

struct disk_table {
    const struct settings *settings;
    struct run_folder folder;
    struct disk_entry *disks;
    unsigned disk_count;
};

#define CONTROL_SUFFIX ".control"

/* The settings are finished, and outlive the holdings. A failure leaves nothing behind; -EINVAL is wrong usage. */
int disk_table_take(struct disk_table *disk_table, const struct settings *settings, struct failure *failure);

/* Lets go of one disk. Its place stays, with its name and no descriptor. */
void disk_table_release_disk(struct disk_table *disk_table, unsigned index);

/* `undo` also removes the files that were created as stores, for a start that failed. */
void disk_table_release(struct disk_table *disk_table, bool undo);
