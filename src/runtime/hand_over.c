/* Writes a disk's resources to a hand-over, and reads them from one. A reader makes its pointers anew. */
#include "runtime/private.h"

#include "export/snapshot/snapshot.h"

static void hand_over_source(struct handover *handover, const char *key, struct source *source, const char *text,
                             const struct disk_settings *settings)
{
    handover_enter(handover, "%s", key);
    source_hand_over(handover, source, text, settings->name);
    handover_leave(handover);
}

static void hand_over_stores(struct handover *handover, struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    resources->source_count = settings->store_count;
    struct failure failure;
    if (settings->base && handover_is_reading(handover) && !handover_has_failed(handover) &&
        snapshot_link_source(settings->base, settings->stores[0], resources->sources, &failure) < 0)
        handover_fail(handover, failure.text);
    for (unsigned i = 0; i < settings->store_count && !settings->base; i++) {
        handover_enter(handover, "%u", i);
        hand_over_source(handover, "store", &resources->sources[i], settings->stores[i], settings);
        handover_leave(handover);
    }
}

static void hand_over_journaling(struct handover *handover, struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    struct journaling *journaling = &resources->journaling;
    journaling->settings = settings;
    journaling->stores = resources->sources;
    handover_enter(handover, "journal");
    HANDOVER_VALUE(handover, "is held", journaling->is_held);
    HANDOVER_VALUE(handover, "is default", journaling->is_default);
    HANDOVER_VALUE(handover, "is recovered", journaling->is_recovered);
    HANDOVER_VALUE(handover, "has replayed", journaling->report.replayed);
    handover_text(handover, "default path", &journaling->default_path);
    if (journaling->is_held)
        hand_over_source(handover, "store", &journaling->source,
                         settings->journal ? settings->journal : journaling->default_path, settings);
    handover_leave(handover);
}

static void hand_over_read_caching(struct handover *handover, struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    struct read_caching *caching = &resources->read_caching;
    struct read_cache_description *description = &caching->description;
    if (!settings->read_cache)
        return;
    caching->settings = settings;
    caching->stores = resources->sources;
    caching->has_index = true;
    description->name = settings->read_cache;
    bool has_ssd = description->ssd;
    handover_enter(handover, "read cache");
    HANDOVER_VALUE(handover, "stamps", caching->stamps);
    handover_fd(handover, "index", &description->index_fd);
    HANDOVER_VALUE(handover, "ssd error", description->ssd_error);
    HANDOVER_VALUE(handover, "has ssd", has_ssd);
    if (has_ssd) {
        description->ssd = &caching->ssd;
        hand_over_source(handover, "ssd", &caching->ssd, settings->read_cache, settings);
    }
    handover_leave(handover);
}

static void hand_over_write_logging(struct handover *handover, struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    struct write_logging *logging = &resources->write_logging;
    logging->settings = settings;
    logging->stores = resources->sources;
    handover_enter(handover, "write log");
    HANDOVER_VALUE(handover, "is held", logging->is_held);
    HANDOVER_VALUE(handover, "has begun", logging->has_begun);
    if (logging->is_held)
        hand_over_source(handover, "store", &logging->source, settings->write_log, settings);
    if (logging->has_begun)
        handover_fd(handover, "buffer", &logging->buffer_fd);
    handover_leave(handover);
}

void resources_hand_over(struct handover *handover, const struct disk_settings *settings, struct resources **result)
{
    struct resources *resources = *result = handover_object(handover, *result, sizeof *resources);
    if (!resources)
        return;
    resources->settings = settings;
    HANDOVER_VALUE(handover, "is inherited", resources->is_inherited);
    handover_fd(handover, "arena", &resources->arena_fd);
    handover_fd(handover, "spill", &resources->spill_fd);
    handover_fd(handover, "overlay map", &resources->overlay_map_fd);
    /* A writer that does not know of compression leaves this alone. */
    if (handover_is_reading(handover))
        resources->heap_fd = -1;
    handover_fd(handover, "compressed heap", &resources->heap_fd);
    HANDOVER_VALUE(handover, "stripe", resources->stripe_bytes);
    HANDOVER_VALUE(handover, "sector", resources->sector_bytes);
    resources->shapes = handover_shared(handover, "shapes", resources->shapes, sizeof *resources->shapes);
    hand_over_stores(handover, resources);
    hand_over_journaling(handover, resources);
    hand_over_read_caching(handover, resources);
    hand_over_write_logging(handover, resources);
}
