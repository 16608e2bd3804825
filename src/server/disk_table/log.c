/* The log's lines about a disk's start, and about changes to its settings. */
#include "server/disk_table/disk_table.h"

void disk_entry_log_start(const struct disk_entry *entry, const char *cause)
{
    const struct disk_settings *settings = disk_entry_settings(entry);
    const char *name = disk_entry_name(entry);
    if (settings->store_count == 0)
        log_event(name, "started %s: a memory disk of %s, with %s of memory", cause,
                  units_format_size(settings->size_bytes).text, units_format_size(settings->share.most_bytes).text);
    else
        log_event(name, "started %s: %s%s, %s, with %s of memory", cause, settings->stores[0],
                  settings->store_count > 1 ? " and the rest of its stripe" : "",
                  settings->overlay ? "under an overlay" : durability_name(settings->durability),
                  units_format_size(settings->share.most_bytes).text);
}

void disk_entry_log_findings(const struct disk_entry *entry)
{
    struct failure warning;
    if (resources_spill_is_doubtful(disk_entry_resources(entry), &warning))
        log_warning(disk_entry_name(entry), "%s", warning.text);
    const char *cache_warning = resources_read_cache_warning(disk_entry_resources(entry));
    if (cache_warning)
        log_warning(disk_entry_name(entry), "%s", cache_warning);
    struct recovery_report recovery = resources_recovery_report(disk_entry_resources(entry));
    if (recovery.replayed)
        log_warning(disk_entry_name(entry), "%s was not stopped cleanly; replayed %s from its %s",
                    disk_entry_settings(entry)->stores[0], units_format_size(recovery.data_bytes).text,
                    resources_replayed_write_log(disk_entry_resources(entry)) ? "write log" : "journal");
}

static struct units_text format_rate(uint64_t bytes_per_second)
{
    return bytes_per_second ? units_format_size(bytes_per_second) : (struct units_text){"off"};
}

static void log_value(const char *name, const char *option, uint64_t before, uint64_t after,
                      struct units_text (*format)(uint64_t), const char *cause)
{
    if (before != after)
        log_event(name, "%s changed from %s to %s, %s", option, format(before).text, format(after).text, cause);
}

/* The settings of a disk with a store may have no size, or one that is smaller than the store's. */
uint64_t disk_entry_size_bytes(const struct disk_entry *entry)
{
    const struct disk_settings *settings = disk_entry_settings(entry);
    return settings->store_count == 1 ? resources_source(disk_entry_resources(entry), 0)->size_bytes
                                      : settings->size_bytes;
}

void disk_table_log_change(const struct disk_table *table, const struct settings *wanted, const disk_id *ids,
                           const char *cause)
{
    for (unsigned i = 0; i < wanted->disk_count; i++) {
        const struct disk_entry *entry = disk_table_find(table, ids[i]);
        if (!entry)
            continue;
        const char *name = disk_entry_name(entry);
        const struct disk_settings *before = disk_entry_settings(entry), *after = &wanted->disks[i];
        if (after->size_bytes > disk_entry_size_bytes(entry))
            log_value(name, "size", disk_entry_size_bytes(entry), after->size_bytes, units_format_size, cause);
        log_value(name, "memory", before->share.most_bytes, after->share.most_bytes, units_format_size, cause);
        log_value(name, "delay", before->delay_ns, after->delay_ns, units_format_duration, cause);
        log_value(name, "max-rate", before->max_rate, after->max_rate, format_rate, cause);
        log_value(name, "store-timeout", before->store_timeout_ns, after->store_timeout_ns, units_format_duration,
                  cause);
    }
}
