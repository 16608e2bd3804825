#include "server/worker/status.h"

#include "base/base.h"
#include "server/control/control.h"

#include <string.h>
#include <unistd.h>

struct count {
    const char *key;
    uint64_t value;
};

/* Takes the object, and returns it or NULL. */
static json_t *with_counts(json_t *object, const struct count *counts, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (json_object_set_new(object, counts[i].key, json_integer((json_int_t)counts[i].value)) < 0) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

static double seconds(uint64_t duration_ns)
{
    return (double)duration_ns / (double)SECOND_NS;
}

static uint64_t drain_bytes_per_second(const struct disk_stats *stats)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < stats->device_count; i++)
        total += stats->devices[i].error ? 0 : stats->devices[i].bytes_per_second;
    return total;
}

static json_t *describe_store(const struct store *store, const struct device_stats *device)
{
    const struct count counts[] = {
        {"size_bytes", store->size_bytes},
        {"in_flight_bytes", device->in_flight_bytes},
        {"window_bytes", device->window_bytes},
        {"bytes_per_second", device->bytes_per_second},
        {"read_bytes", device->read_bytes},
        {"written_bytes", device->written_bytes},
        {"reads", device->reads},
        {"writes", device->writes},
        {"flushes", device->flushes},
        {"errors", device->errors},
    };
    const char *health = device->error ? "failing" : "ok";
    json_t *error = device->error ? json_text(store_error_text(device->error)) : json_null();
    json_t *object = json_pack("{so ss ss so sf sf}", "name", json_text(store->name), "method", store->method, "health",
                               health, "error", error, "failing_seconds", seconds(device->failing_ns),
                               "latency_seconds", seconds(device->latency_ns));
    return with_counts(object, counts, COUNT_OF(counts));
}

static json_t *describe_stores(const struct disk_thread *disk_thread, const struct disk_stats *stats)
{
    json_t *stores = json_array();
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        json_array_append_new(stores, describe_store(disk_thread->stores[i], &stats->devices[i]));
    return stores;
}

static json_t *describe_preload(const struct disk_thread *disk_thread)
{
    if (!disk_thread->resources->settings->preload)
        return json_null();
    uint64_t loaded_bytes = disk_thread->preload.loaded_bytes, goal_bytes = disk_thread->preload.goal_bytes;
    const char *state = loaded_bytes < goal_bytes ? "loading" : "done";
    return json_pack("{ss sI sI}", "state", disk_thread->preload.error ? "failed" : state, "loaded_bytes",
                     (json_int_t)loaded_bytes, "goal_bytes", (json_int_t)goal_bytes);
}

static json_t *describe_latency(struct disk *disk, enum latency_kind kind)
{
    struct latency_summary summary = disk_get_latency(disk, kind);
    bool is_known = summary.recent_count > 0;
    return json_pack("{sI sf so so so}", "count", (json_int_t)summary.count, "total_seconds", seconds(summary.total_ns),
                     "p50_seconds", is_known ? json_real(seconds(summary.p50_ns)) : json_null(), "p99_seconds",
                     is_known ? json_real(seconds(summary.p99_ns)) : json_null(), "p999_seconds",
                     is_known ? json_real(seconds(summary.p999_ns)) : json_null());
}

static json_t *describe_latencies(struct disk *disk)
{
    return json_pack("{so so so}", "read", describe_latency(disk, LATENCY_READ), "write",
                     describe_latency(disk, LATENCY_WRITE), "flush", describe_latency(disk, LATENCY_FLUSH));
}

static bool is_failing(const struct disk_stats *stats)
{
    for (unsigned i = 0; i < stats->device_count; i++)
        if (stats->devices[i].error)
            return true;
    return stats->journal.error;
}

/* NEVER_NS if it is not known. */
static uint64_t time_to_sync_ns(const struct disk_stats *stats)
{
    uint64_t bytes_per_second = drain_bytes_per_second(stats), latency_ns = 0;
    if (stats->dirty_bytes == 0 && stats->zeroing_bytes == 0)
        return 0;
    if (is_failing(stats) || (stats->dirty_bytes > 0 && bytes_per_second == 0))
        return NEVER_NS;
    for (unsigned i = 0; i < stats->device_count; i++)
        latency_ns = MAX(latency_ns, stats->devices[i].latency_ns);
    uint64_t journal_rate = stats->journal.bytes_per_second ? stats->journal.bytes_per_second : bytes_per_second;
    return transfer_ns(stats->dirty_bytes, bytes_per_second) + transfer_ns(stats->unjournaled_bytes, journal_rate) +
           stats->zeroing_ns + latency_ns;
}

static json_t *describe_time_to_sync(const struct disk_thread *disk_thread, const struct disk_stats *stats)
{
    uint64_t sync_ns = time_to_sync_ns(stats);
    return disk_thread->resources->settings->store_count == 0 || sync_ns == NEVER_NS ? json_null()
                                                                                     : json_real(seconds(sync_ns));
}

static const char *state_name(const struct served_disk *served, const struct disk_stats *stats)
{
    const struct disk_thread *disk_thread = served->disk_thread;
    if (served->worker->state != WORKER_SERVING || served->is_draining)
        return "stopping";
    if (!disk_thread->fenced && disk_thread->resources->inherited)
        return "waiting";
    return is_failing(stats) ? "failing" : "serving";
}

/* The engine learns of a ruin only when it next uses the store. */
static void note_permanent_error(const struct store *store, struct device_stats *device)
{
    if (store_permanent_error(store))
        device->error = store_permanent_error(store);
}

json_t *status_describe(const struct served_disk *served)
{
    const struct disk_thread *disk_thread = served->disk_thread;
    const struct disk_settings *settings = disk_thread->resources->settings;
    struct disk_stats stats;
    disk_get_stats(disk_thread->disk, &stats);
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        note_permanent_error(disk_thread->stores[i], &stats.devices[i]);
    if (stats.has_journal)
        note_permanent_error(stats.journal_store, &stats.journal);
    const struct count counts[] = {
        {"worker_pid", (uint64_t)getpid()},
        {"keeper_pid", (uint64_t)served->worker->lifeline->ledger->keeper_pid},
        {"restarts", served->worker->lifeline->ledger->restart_count},
        {"size_bytes", stats.size_bytes},
        {"memory_bytes", stats.memory_bytes},
        {"resident_bytes", stats.resident_bytes},
        {"dirty_bytes", stats.dirty_bytes},
        {"zeroing_bytes", stats.zeroing_bytes},
        {"in_flight_bytes", stats.in_flight_bytes},
        {"drain_bytes_per_second", drain_bytes_per_second(&stats)},
        {"dirty_low_bytes", stats.dirty_low_bytes},
        {"dirty_high_bytes", stats.dirty_high_bytes},
        {"dirty_throttle_bytes", stats.dirty_throttle_bytes},
        {"dirty_limit_bytes", stats.dirty_limit_bytes},
        {"hit_bytes", stats.hit_bytes},
        {"miss_bytes", stats.miss_bytes},
        {"recent_hit_bytes", stats.recent_hit_bytes},
        {"recent_miss_bytes", stats.recent_miss_bytes},
        {"written_bytes", stats.written_bytes},
    };
    const char *durability = settings->store_count ? durability_name(settings->durability) : NULL;
    json_t *object =
        json_pack("{ss ss ss? sb sb so sf}", "name", disk_thread->name, "state", state_name(served, &stats),
                  "durability", durability, "read_only", settings->read_only, "wired", settings->wired, "stores",
                  describe_stores(disk_thread, &stats), "oldest_dirty_seconds", seconds(stats.oldest_dirty_ns));
    json_object_set_new(object, "behind_seconds", json_real(seconds(stats.behind_ns)));
    json_object_set_new(object, "sync_seconds", describe_time_to_sync(disk_thread, &stats));
    json_object_set_new(object, "latency", describe_latencies(disk_thread->disk));
    json_object_set_new(object, "journal",
                        stats.has_journal ? describe_store(stats.journal_store, &stats.journal) : json_null());
    json_object_set_new(object, "spills", json_boolean(settings->spill_path));
    json_object_set_new(object, "preload", describe_preload(disk_thread));
    object = with_counts(object, counts, COUNT_OF(counts));
    frontends_describe(served->worker->ways, served_index(served) + 1, object);
    return object;
}

struct backlog status_backlog(const struct disk_thread *disk_thread)
{
    struct disk_stats stats;
    disk_get_stats(disk_thread->disk, &stats);
    return (struct backlog){stats.dirty_bytes, stats.zeroing_bytes, drain_bytes_per_second(&stats),
                            time_to_sync_ns(&stats)};
}

struct failure status_explain_unwritten(const struct disk_thread *disk_thread, int error)
{
    struct disk_stats stats;
    disk_get_stats(disk_thread->disk, &stats);
    const char *store = "the store";
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        if (stats.devices[i].error || store_permanent_error(disk_thread->stores[i]) || disk_thread->store_count == 1)
            store = disk_thread->stores[i]->name;
    if (stats.journal.error)
        store = stats.journal_store->name;

    char zeroes[64] = "";
    if (stats.zeroing_bytes > 0)
        (void)snprintf(zeroes, sizeof zeroes, " and %s of zeroes", units_format_size(stats.zeroing_bytes).text);
    struct failure clause;
    if (stats.dirty_bytes == 0 && stats.zeroing_bytes == 0)
        fail(&clause, -error, "%.512s cannot keep its data: %s", store, store_error_text(error));
    else
        fail(&clause, -error, "%s of data%s could not be written to %.512s: %s",
             units_format_size(stats.dirty_bytes).text, zeroes, store, store_error_text(error));
    return clause;
}
