/* Writes the table of disks, and changes to it, to a hand-over, and reads them from one. */
#include "server/disk_table/state.h"

#include <stdlib.h>

void disk_table_hand_over(struct handover *handover, struct disk_table **result)
{
    struct disk_table *table = *result = handover_object(handover, *result, sizeof *table);
    if (!table)
        return;
    if (handover_is_reading(handover))
        TAILQ_INIT(&table->entries);
    HANDOVER_VALUE(handover, "run folder", table->folder.path);
    HANDOVER_VALUE(handover, "last id", table->last_id);
    handover_enter(handover, "settings");
    settings_hand_over_server(handover, &table->settings);
    bool has_device = table->settings.device;
    HANDOVER_VALUE(handover, "has device", has_device);
    if (table->settings.device)
        table->device = *table->settings.device;
    if (has_device) {
        settings_hand_over_device(handover, &table->device);
        table->settings.device = &table->device;
    }
    handover_leave(handover);
}

static void hand_over_entry(struct handover *handover, struct disk_entry *entry)
{
    HANDOVER_VALUE(handover, "id", entry->id);
    HANDOVER_VALUE(handover, "name", entry->claim.name.text);
    handover_fd(handover, "name claim", &entry->claim.fd);
    listener_hand_over(handover, "control", &entry->control);
    entry->state = handover_shared(handover, "state", (void *)entry->state, sizeof *entry->state);
    handover_enter(handover, "settings");
    settings_hand_over_disk(handover, &entry->settings);
    handover_leave(handover);
    handover_enter(handover, "resources");
    resources_hand_over(handover, &entry->settings, &entry->resources);
    handover_leave(handover);
}

void disk_table_hand_over_entries(struct handover *handover, struct disk_table *table, disk_id last_known_id)
{
    struct disk_entry *next = NULL;
    unsigned count = 0;
    DISK_TABLE_FOREACH (entry, table)
        if (entry->id > last_known_id && count++ == 0)
            next = entry;
    HANDOVER_VALUE(handover, "disk count", count);
    for (unsigned i = 0; i < count && !handover_has_failed(handover); i++) {
        struct disk_entry *entry = handover_object(handover, next, sizeof *entry);
        if (!entry)
            return;
        handover_enter(handover, "disk %u", i);
        hand_over_entry(handover, entry);
        handover_leave(handover);
        next = disk_table_next(entry);
        if (!handover_is_reading(handover))
            continue;
        entry->table = table;
        table->last_id = MAX(table->last_id, entry->id);
        TAILQ_INSERT_TAIL(&table->entries, entry, link);
    }
    if (!handover_has_failed(handover))
        table_gather_settings(table);
}

void disk_table_hand_over_change(struct handover *handover, struct settings *wanted, disk_id *ids)
{
    settings_hand_over_plan(handover, wanted);
    unsigned count = wanted->disk_count;
    HANDOVER_VALUE(handover, "disk count", count);
    wanted->disks = handover_object(handover, wanted->disks, SETTINGS_MAX_DISKS * sizeof *wanted->disks);
    wanted->disk_count = wanted->disks ? MIN(count, SETTINGS_MAX_DISKS) : 0;
    for (unsigned i = 0; i < wanted->disk_count; i++) {
        handover_enter(handover, "disk %u", i);
        HANDOVER_VALUE(handover, "id", ids[i]);
        settings_hand_over_disk(handover, &wanted->disks[i]);
        handover_leave(handover);
    }
}
