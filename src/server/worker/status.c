/* How a disk is doing: its status as JSON, whose keys the manual lists, and in words when a sync has failed. */
#include "server/worker/state.h"

#include "export/snapshot/snapshot.h"
#include "store/lazy/lazy.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct count {
    const char *key;
    uint64_t value;
};

/* Takes the reference to the object. Returns the object, or NULL when out of memory. */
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
    for (unsigned i = 0; i < stats->store_count; i++)
        total += stats->stores[i].error ? 0 : stats->stores[i].bytes_per_second;
    return total;
}

/* A store, with the stores that it stands on nested in it. */
static json_t *describe_stack(const struct store *store) /* NOLINT(misc-no-recursion): a stack has a few layers */
{
    struct store_status status = store_get_status(store);
    json_t *below = json_array();
    for (unsigned i = 0; i < status.below_count; i++)
        json_array_append_new(below, describe_stack(status.below[i]));
    return json_pack("{ss? so ss? sI ss sI so}", "kind", status.kind, "name", json_text(status.name), "method",
                     status.method, "size_bytes", (json_int_t)status.size_bytes, "pressure",
                     store_pressure_name(status.pressure), "undrained_bytes", (json_int_t)status.undrained_bytes,
                     "below", below);
}

/* The disk counts the reads that it sends to the top of a stack, but a layer may keep some from the slow store. */
/* NOLINTNEXTLINE(misc-no-recursion): a stack has a few layers */
static void find_slow_reads(const struct store *store, struct passed_reads *reads)
{
    struct store_status status = store_get_status(store);
    if (status.passed_reads.are_counted)
        *reads = status.passed_reads;
    for (unsigned i = 0; i < status.below_count; i++)
        find_slow_reads(status.below[i], reads);
}

static json_t *describe_store(const struct store *store, const struct disk_store_stats *stats)
{
    struct passed_reads reads = {.count = stats->reads, .bytes = stats->read_bytes};
    find_slow_reads(store, &reads);
    const struct count counts[] = {
        {"size_bytes", store->size_bytes},
        {"in_flight_bytes", stats->in_flight_bytes},
        {"window_bytes", stats->window_bytes},
        {"bytes_per_second", stats->bytes_per_second},
        {"read_bytes", reads.bytes},
        {"written_bytes", stats->written_bytes},
        {"reads", reads.count},
        {"writes", stats->writes},
        {"flushes", stats->flushes},
        {"errors", stats->errors},
    };
    /* The disk's statistics say nothing of a store that this worker has not been able to open. */
    struct store_trouble trouble = lazy_store_trouble(store);
    const char *error = stats->error ? store_error_text(stats->error) : NULL;
    uint64_t failing_ns = stats->failing_ns;
    if (trouble.error) {
        error = trouble.failure.text;
        failing_ns = clock_now_ns() - trouble.since_ns;
    }
    json_t *object = json_pack("{so ss ss so sf sf}", "name", json_text(store->name), "method", store->method, "health",
                               error ? "failing" : "ok", "error", error ? json_text(error) : json_null(),
                               "failing_seconds", seconds(failing_ns), "latency_seconds", seconds(stats->latency_ns));
    object = with_counts(object, counts, COUNT_OF(counts));
    json_object_set_new(object, "stack", describe_stack(store));
    return object;
}

static json_t *describe_stores(const struct disk_thread *thread, const struct disk_stats *stats)
{
    json_t *stores = json_array();
    for (unsigned i = 0; i < disk_thread_store_count(thread); i++)
        json_array_append_new(stores, describe_store(disk_thread_store(thread, i), &stats->stores[i]));
    return stores;
}

static json_t *describe_tier(const struct tier_status *tier)
{
    const struct count counts[] = {
        {"capacity_bytes", tier->capacity_bytes},
        {"used_bytes", tier->used_bytes},
        {"hit_bytes", tier->hit_bytes},
        {"miss_bytes", tier->miss_bytes},
        {"read_bytes", tier->read_bytes},
        {"written_bytes", tier->written_bytes},
        {"errors", tier->errors},
    };
    json_t *object = json_pack("{ss so ss so}", "role", tier->role, "name", json_text(tier->name), "health",
                               tier->error ? "failing" : "ok", "error",
                               tier->error ? json_text(store_error_text(tier->error)) : json_null());
    return with_counts(object, counts, COUNT_OF(counts));
}

/* NOLINTNEXTLINE(misc-no-recursion): a stack has a few layers */
static void add_tiers(json_t *tiers, const struct store *store)
{
    struct store_status status = store_get_status(store);
    if (status.tier.role)
        json_array_append_new(tiers, describe_tier(&status.tier));
    for (unsigned i = 0; i < status.below_count; i++)
        add_tiers(tiers, status.below[i]);
}

/* The members of a disk share its tiers, so the first member's stack has them all. */
static json_t *describe_tiers(const struct disk_thread *thread)
{
    json_t *tiers = json_array();
    if (disk_thread_store_count(thread) > 0)
        add_tiers(tiers, disk_thread_store(thread, 0));
    return tiers;
}

static json_t *describe_load(struct load_progress load)
{
    const char *state = load.is_loading ? "loading" : "done";
    return json_pack("{ss sI sI}", "state", load.error ? "failed" : state, "loaded_bytes",
                     (json_int_t)load.loaded_bytes, "goal_bytes", (json_int_t)load.goal_bytes);
}

static json_t *describe_preload(const struct disk_thread *thread)
{
    return disk_thread_settings(thread)->preload ? describe_load(disk_thread_loading(thread).preload) : json_null();
}

static json_t *describe_warm_start(const struct disk_thread *thread)
{
    if (!disk_thread_settings(thread)->warm_start)
        return json_null();
    struct loader_status status = disk_thread_loading(thread);
    json_t *object = describe_load(status.warm_start);
    if (status.list_is_ignored)
        json_object_set_new(object, "state", json_string("ignored"));
    json_object_set_new(object, "list", json_text(status.list_path));
    json_object_set_new(object, "saved_bytes", json_integer((json_int_t)status.saved_bytes));
    json_object_set_new(object, "save_error",
                        status.save_error ? json_text(strerror(-status.save_error)) : json_null());
    return object;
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
    for (unsigned i = 0; i < stats->store_count; i++)
        if (stats->stores[i].error)
            return true;
    return stats->journal.error;
}

/* NEVER_NS if it is not known. */
static uint64_t time_to_sync_ns(const struct disk_stats *stats, uint64_t undrained_bytes)
{
    uint64_t bytes_per_second = drain_bytes_per_second(stats), latency_ns = 0;
    uint64_t data_bytes = stats->dirty_bytes + undrained_bytes;
    if (data_bytes == 0 && stats->zeroing_bytes == 0)
        return 0;
    if (is_failing(stats) || stats->writing_ns == NEVER_NS || (data_bytes > 0 && bytes_per_second == 0))
        return NEVER_NS;
    for (unsigned i = 0; i < stats->store_count; i++)
        latency_ns = MAX(latency_ns, stats->stores[i].latency_ns);
    uint64_t journal_rate = stats->journal.bytes_per_second ? stats->journal.bytes_per_second : bytes_per_second;
    return stats->writing_ns + transfer_ns(undrained_bytes, bytes_per_second) +
           transfer_ns(stats->unjournaled_bytes, journal_rate) + stats->zeroing_ns + latency_ns;
}

static json_t *describe_time_to_sync(const struct disk_thread *thread, uint64_t sync_ns)
{
    if (settings_policy(disk_thread_settings(thread)).flushes_are_free || sync_ns == NEVER_NS ||
        disk_thread_trouble(thread).error)
        return json_null();
    return json_real(seconds(sync_ns));
}

static const char *state_name(const struct served_disk *served, const struct disk_stats *stats)
{
    const struct disk_thread *thread = served->thread;
    if (served->worker->state != WORKER_SERVING || served->is_draining)
        return "stopping";
    if (!disk_thread_is_fenced(thread) && resources_are_inherited(disk_thread_resources(thread)))
        return disk_thread_trouble(thread).error ? "failing" : "waiting";
    if (is_failing(stats))
        return "failing";
    /* A pending stop counts between its tries too, or the state would change with every try. */
    return served->worker->stop.pending.is_postponed ? "stopping" : "serving";
}

static void describe_pending_stop(const struct worker *worker, json_t *status)
{
    const struct pending_stop *pending = &worker->stop.pending;
    json_object_set_new(status, "stop_pending", json_boolean(worker->shared->stop_is_pending));
    json_object_set_new(status, "stop_obstacle",
                        pending->is_postponed ? json_text(pending->obstacle.text) : json_null());
}

/* The changes that an overlay or a clone holds, in RAM and spilled, and the old pages that were kept for the disk. */
static uint64_t own_bytes(const struct disk_thread *thread, const struct disk_stats *stats)
{
    const struct disk_settings *settings = disk_thread_settings(thread);
    uint64_t bytes =
        settings->overlay ? stats->own_bytes + store_get_status(disk_thread_store(thread, 0)).own_bytes : 0;
    if (settings->base && snapshot_link_grant(settings->base).is_first)
        bytes += snapshot_kept_bytes(snapshot_link_snapshot(settings->base));
    return bytes;
}

static void describe_descent(const struct served_disk *served, const struct disk_stats *stats, json_t *status)
{
    const struct disk_thread *thread = served->thread;
    bool derives = disk_thread_settings(thread)->overlay || disk_thread_settings(thread)->base;
    json_object_set_new(status, "derives_from",
                        derives ? json_text(disk_thread_settings(thread)->stores[0]) : json_null());
    json_object_set_new(status, "own_bytes",
                        derives ? json_integer((json_int_t)own_bytes(thread, stats)) : json_null());
    json_object_set_new(status, "dependants", dependants_describe(served->dependants));
}

/* The kernel marks the link of a program whose file has lost its name. Reading the link waits for no file system. */
static bool is_program_replaced(void)
{
    static const char mark[] = " (deleted)";
    const ssize_t mark_length = sizeof mark - 1;
    char path[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path);
    return length > mark_length && memcmp(path + length - mark_length, mark, mark_length) == 0;
}

/* The settings that can change while the disk runs, apart from its size and memory, and where they come from. */
static void describe_settings(const struct served_disk *served, json_t *status)
{
    const struct disk_settings *disk = disk_entry_settings(served->entry);
    const struct settings *server = disk_table_settings(served->worker->table);
    json_object_set_new(status, "delay_seconds", json_real(seconds(disk->delay_ns)));
    json_object_set_new(status, "store_timeout_seconds", json_real(seconds(disk->store_timeout_ns)));
    json_object_set_new(status, "max_rate_bytes_per_second",
                        disk->max_rate ? json_integer((json_int_t)disk->max_rate) : json_null());
    json_object_set_new(status, "config_file",
                        server->config_path ? json_text(settings_path_from_start(server, server->config_path).text)
                                            : json_null());
    json_object_set_new(status, "program_replaced", json_boolean(is_program_replaced()));
    json_object_update_new(status, upgrade_describe(&served->worker->upgrades));
}

/* How near the disk is to refusing writes for want of RAM, from 0 to 1. It is null for one that never will. */
static json_t *describe_fill(const struct disk_thread *thread, const struct disk_stats *stats)
{
    if (disk_thread_may_fill(thread))
        return json_real(disk_fill_ratio(disk_thread_disk(thread)));
    const struct disk_settings *settings = disk_thread_settings(thread);
    bool is_plain = settings_is_plain(settings);
    uint64_t room_bytes =
        is_plain ? stats->memory_bytes : disk_room_for_changes(stats->size_bytes, stats->memory_bytes);
    if ((!is_plain && !settings_holds_changes(settings)) || room_bytes >= stats->size_bytes)
        return json_null();
    return json_real((double)(is_plain ? stats->resident_bytes : stats->own_bytes) / (double)MAX(room_bytes, 1));
}

static json_t *describe_compression(const struct disk_thread *thread, const struct disk_stats *stats)
{
    const struct compress_gauge *gauge = disk_thread_gauge(thread);
    if (!gauge)
        return json_null();
    uint64_t compressed_bytes = stats->resident_bytes - stats->raw_bytes, original_bytes = gauge->data_bytes;
    const struct count counts[] = {
        {"raw_bytes", stats->raw_bytes},
        {"compressed_bytes", compressed_bytes},
        {"original_bytes", original_bytes},
        {"spilled_bytes", gauge->spilled_bytes},
        {"spilled_original_bytes", gauge->spilled_data_bytes},
        {"checksum_errors", gauge->checksum_errors},
    };
    json_t *ratio =
        original_bytes && compressed_bytes ? json_real((double)original_bytes / (double)compressed_bytes) : json_null();
    const char *algorithm = compression_name(disk_thread_settings(thread)->compression);
    return with_counts(json_pack("{ss so}", "algorithm", algorithm, "ratio", ratio), counts, COUNT_OF(counts));
}

json_t *status_describe(const struct served_disk *served)
{
    const struct disk_thread *thread = served->thread;
    const struct disk_settings *settings = disk_thread_settings(thread);
    struct disk_stats stats;
    uint64_t undrained_bytes = disk_thread_get_stats(thread, &stats);
    const struct count counts[] = {
        {"worker_pid", (uint64_t)getpid()},
        {"keeper_pid", (uint64_t)served->worker->keeper_pid},
        {"restarts", served->worker->restart_count},
        {"size_bytes", stats.size_bytes},
        {"memory_bytes", stats.memory_bytes},
        {"resident_bytes", stats.resident_bytes},
        {"dirty_bytes", stats.dirty_bytes},
        {"undrained_bytes", undrained_bytes},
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
    const char *durability = settings_policy(settings).flushes_are_free ? NULL : durability_name(settings->durability);
    json_t *object =
        json_pack("{ss ss ss? sb sb so sf}", "name", disk_thread_name(thread), "state", state_name(served, &stats),
                  "durability", durability, "read_only", settings->read_only, "wired", settings->wired, "stores",
                  describe_stores(thread, &stats), "oldest_dirty_seconds", seconds(stats.oldest_dirty_ns));
    json_object_set_new(object, "behind_seconds", json_real(seconds(stats.behind_ns)));
    json_object_set_new(object, "sync_seconds",
                        describe_time_to_sync(thread, time_to_sync_ns(&stats, undrained_bytes)));
    json_object_set_new(object, "latency", describe_latencies(disk_thread_disk(thread)));
    json_object_set_new(object, "journal",
                        stats.has_journal ? describe_store(stats.journal_store, &stats.journal) : json_null());
    json_object_set_new(object, "tiers", describe_tiers(thread));
    json_object_set_new(object, "spills", json_boolean(settings->spill_path && !settings->overlay));
    describe_descent(served, &stats, object);
    describe_settings(served, object);
    json_object_set_new(object, "fill_ratio", describe_fill(thread, &stats));
    json_object_set_new(object, "compression", describe_compression(thread, &stats));
    json_object_set_new(object, "preload", describe_preload(thread));
    json_object_set_new(object, "warm_start", describe_warm_start(thread));
    object = with_counts(object, counts, COUNT_OF(counts));
    frontends_describe(served->worker->frontends, disk_entry_id(served->entry), object);
    describe_pending_stop(served->worker, object);
    return object;
}

struct progress_left status_backlog(const struct disk_thread *thread)
{
    struct disk_stats stats;
    uint64_t undrained_bytes = disk_thread_get_stats(thread, &stats);
    return (struct progress_left){.data_bytes = stats.dirty_bytes + undrained_bytes,
                                  .zeroing_bytes = stats.zeroing_bytes,
                                  .sync_ns = time_to_sync_ns(&stats, undrained_bytes)};
}

/* A clause that says how much is unwritten, to which store, and why. */
static struct failure explain_unwritten(const struct disk_thread *thread, int error)
{
    struct disk_stats stats;
    uint64_t data_bytes = disk_thread_get_stats(thread, &stats);
    data_bytes += stats.dirty_bytes;
    const char *store = "the store";
    for (unsigned i = 0; i < disk_thread_store_count(thread); i++)
        if (stats.stores[i].error || disk_thread_store_count(thread) == 1)
            store = disk_thread_store(thread, i)->name;
    if (stats.journal.error)
        store = stats.journal_store->name;

    char zeroes[64] = "";
    if (stats.zeroing_bytes > 0)
        (void)snprintf(zeroes, sizeof zeroes, " and %s of zeroes", units_format_size(stats.zeroing_bytes).text);
    struct failure clause;
    if (data_bytes == 0 && stats.zeroing_bytes == 0)
        fail(&clause, -error, "%.512s cannot keep its data: %s", store, store_error_text(error));
    else
        fail(&clause, -error, "%s of data%s could not be written to %.512s: %s", units_format_size(data_bytes).text,
             zeroes, store, store_error_text(error));
    return clause;
}

struct failure status_explain_sync(const struct disk_thread *thread, int error)
{
    struct store_trouble trouble = disk_thread_trouble(thread);
    return trouble.error ? trouble.failure : explain_unwritten(thread, error);
}

struct failure status_explain_stop(const struct disk_thread *thread, int error)
{
    const char *name = disk_thread_name(thread);
    struct failure reason;
    fail(&reason, -error,
         "cannot stop \"%s\": %s; the disk keeps its data and keeps running, so mend the store and try again, or "
         "discard the data with \"weir stop --force %s\"",
         name, status_explain_sync(thread, error).text, name);
    return reason;
}
