/* Reading the table of disks. */
#include "server/disk_table/disk_table.h"

const struct settings *disk_table_settings(const struct disk_table *table)
{
    return table->settings;
}

const struct run_folder *disk_table_folder(const struct disk_table *table)
{
    return &table->folder;
}

unsigned disk_table_count(const struct disk_table *table)
{
    return table->disk_count;
}

struct disk_entry *disk_table_find(const struct disk_table *table, disk_id id)
{
    return id >= 1 && id <= table->disk_count ? &table->disks[id - 1] : NULL;
}

struct disk_entry *disk_table_first(const struct disk_table *table)
{
    return disk_table_find(table, 1);
}

struct disk_entry *disk_table_next(const struct disk_table *table, const struct disk_entry *entry)
{
    return disk_table_find(table, entry->id + 1);
}

disk_id disk_entry_id(const struct disk_entry *entry)
{
    return entry->id;
}

const char *disk_entry_name(const struct disk_entry *entry)
{
    return entry->claim.name.text;
}

const struct disk_settings *disk_entry_settings(const struct disk_entry *entry)
{
    return entry->resources.settings;
}

const struct resources *disk_entry_resources(const struct disk_entry *entry)
{
    return &entry->resources;
}
