/* The disks that a server holds, each under an id that is never reused. */
#pragma once

#include "runtime/disk_table.h"
#include "runtime/runtime.h"

/* Ids start at 1. An id is not an index: the table has no place for a disk that has been removed. */
typedef uint32_t disk_id;

const struct settings *disk_table_settings(const struct disk_table *table);
const struct run_folder *disk_table_folder(const struct disk_table *table);
unsigned disk_table_count(const struct disk_table *table);

/* These return NULL if there is no such disk. The order is that in which the disks were added. */
struct disk_entry *disk_table_find(const struct disk_table *table, disk_id id);
struct disk_entry *disk_table_first(const struct disk_table *table);
struct disk_entry *disk_table_next(const struct disk_table *table, const struct disk_entry *entry);

/* Declares `entry`. The body must not remove it. */
#define DISK_TABLE_FOREACH(entry, table) \
    for (struct disk_entry *entry = disk_table_first(table); entry; entry = disk_table_next(table, entry))

disk_id disk_entry_id(const struct disk_entry *entry);
const char *disk_entry_name(const struct disk_entry *entry);
const struct disk_settings *disk_entry_settings(const struct disk_entry *entry);
const struct resources *disk_entry_resources(const struct disk_entry *entry);
