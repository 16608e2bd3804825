/* Writes settings to a hand-over, and reads them from one. Each option goes under its name. */
#include "config/private.h"

#include "export/snapshot/snapshot.h"

#include <stdlib.h>
#include <string.h>

static void hand_over_options(struct handover *handover, enum setting_scope scope, void *owner)
{
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        void *field = (char *)owner + setting->field_offset;
        if (setting->scope != scope || setting == settings_find("store"))
            continue;
        if (setting->is_text)
            handover_text(handover, setting->name, field);
        else
            handover_bytes(handover, setting->name, field, setting->field_bytes);
    }
}

static void hand_over_stores(struct handover *handover, struct disk_settings *disk)
{
    unsigned count = disk->store_count;
    HANDOVER_VALUE(handover, "store count", count);
    if (count > COUNT_OF(disk->stores)) {
        handover_fail(handover, "a disk has too many stores");
        return;
    }
    disk->store_count = count;
    for (unsigned i = 0; i < count; i++) {
        handover_enter(handover, "store %u", i);
        handover_text(handover, "text", &disk->stores[i]);
        handover_leave(handover);
    }
}

void settings_hand_over_disk(struct handover *handover, struct disk_settings *disk)
{
    hand_over_options(handover, SETTING_DISK, disk);
    hand_over_stores(handover, disk);
    HANDOVER_VALUE(handover, "size is share", disk->size_is_share);
    HANDOVER_VALUE(handover, "budget is size", disk->budget_is_size);
    HANDOVER_VALUE(handover, "config line", disk->config_line);
    HANDOVER_VALUE(handover, "is attached", disk->is_attached);
    HANDOVER_VALUE(handover, "is mounted", disk->is_mounted);
    HANDOVER_VALUE(handover, "is erased", disk->is_erased);
    HANDOVER_VALUE(handover, "is snapshot", disk->is_snapshot);
    HANDOVER_VALUE(handover, "share", disk->share);
    HANDOVER_VALUE(handover, "memory ceiling", disk->memory_ceiling_bytes);
    HANDOVER_VALUE(handover, "measured size", disk->measured_bytes);
    HANDOVER_VALUE(handover, "read cache memory", disk->read_cache_memory_bytes);
    HANDOVER_VALUE(handover, "write log memory", disk->write_log_memory_bytes);
    snapshot_link_hand_over(handover, &disk->base);
}

void settings_hand_over_plan(struct handover *handover, struct settings *settings)
{
    HANDOVER_VALUE(handover, "budget", settings->memory_bytes);
    HANDOVER_VALUE(handover, "wanted budget", settings->wanted_memory_bytes);
    HANDOVER_VALUE(handover, "page cache", settings->page_cache_bytes);
    handover_enter(handover, "promise");
    promise_hand_over(handover, &settings->promise);
    handover_leave(handover);
}

/* An option's bit depends on its place in the table, which another version may have changed. */
static void hand_over_overridden(struct handover *handover, struct settings *settings)
{
    handover_enter(handover, "overridden");
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        bool is_overridden = settings->overridden & setting_bit(setting);
        handover_bytes(handover, setting->name, &is_overridden, sizeof is_overridden);
        settings->overridden |= is_overridden ? setting_bit(setting) : 0;
    }
    handover_leave(handover);
}

void settings_hand_over_server(struct handover *handover, struct settings *settings)
{
    hand_over_options(handover, SETTING_SERVER, settings);
    hand_over_overridden(handover, settings);
    handover_text(handover, "start folder", &settings->start_folder);
    settings_hand_over_plan(handover, settings);
}

/* The texts of device settings are constants or the caller's, so a reader's copies last as long as its process. */
static void hand_over_constant(struct handover *handover, const char *key, const char **text)
{
    char *copy = *text ? strdup(*text) : NULL;
    handover_text(handover, key, &copy);
    if (handover_is_reading(handover))
        *text = copy;
    else
        free(copy);
}

void settings_hand_over_device(struct handover *handover, struct device_settings *device)
{
    hand_over_constant(handover, "driver", &device->driver);
    hand_over_constant(handover, "directory", &device->directory);
    HANDOVER_VALUE(handover, "alone", device->alone);
    HANDOVER_VALUE(handover, "dirty limit", device->dirty_limit_bytes);
}
