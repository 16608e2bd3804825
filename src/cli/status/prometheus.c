/* Maps the keys of a status to Prometheus metrics. docs/reference/monitoring.md lists them. */
#include "cli/status/prometheus.h"

#include "base/base.h"
#include "cli/client/client.h"

#include <string.h>

/* A metric whose name ends in _total is a counter, and any other is a gauge. */
struct metric {
    const char *name, *key, *help;
};

static const struct metric disk_metrics[] = {
    {"size_bytes", "size_bytes", "The size of the disk."},
    {"memory_bytes", "memory_bytes", "The most data that the disk may hold in RAM."},
    {"resident_bytes", "resident_bytes", "Data in RAM."},
    {"own_bytes", "own_bytes", "Data that the disk does not share with what it derives from."},
    {"fill_ratio", "fill_ratio", "How near the disk is to running out of RAM; absent if it never will."},
    {"delay_seconds", "delay_seconds", "The age at which data is written."},
    {"dirty_bytes", "dirty_bytes", "Data that is not yet durable."},
    {"undrained_bytes", "undrained_bytes", "Data that the write log holds and the stores lack."},
    {"zeroing_bytes", "zeroing_bytes", "Zeroes and trims that are not yet durable."},
    {"in_flight_bytes", "in_flight_bytes", "Writes that are now at the stores."},
    {"oldest_dirty_seconds", "oldest_dirty_seconds", "The age of the oldest change that the stores lack."},
    {"behind_seconds", "behind_seconds", "How far back a power cut would take the disk."},
    {"sync_seconds", "sync_seconds", "How long a sync would take; absent while that is unknown."},
    {"drain_bytes_per_second", "drain_bytes_per_second", "The measured speed of the healthy stores."},
    {"dirty_low_bytes", "dirty_low_bytes", "The mark that the flusher drains to."},
    {"dirty_high_bytes", "dirty_high_bytes", "The mark at which the flusher wakes."},
    {"dirty_throttle_bytes", "dirty_throttle_bytes", "The mark at which writers begin to slow."},
    {"dirty_limit_bytes", "dirty_limit_bytes", "The mark at which writers wait."},
    {"stop_pending", "stop_pending", "Whether the server has been told to stop as soon as it can."},
    {"connections", "connections", "NBD clients of the server."},
    {"hit_bytes_total", "hit_bytes", "Data that clients read, and that was already in RAM."},
    {"miss_bytes_total", "miss_bytes", "Data that clients read, and that a store had to read for them, also ahead."},
    {"recent_hit_bytes", "recent_hit_bytes", "The hits of about the last ten seconds."},
    {"recent_miss_bytes", "recent_miss_bytes", "The misses of about the last ten seconds."},
    {"written_bytes_total", "written_bytes", "Data that clients wrote."},
};

static const struct metric store_metrics[] = {
    {"store_failing_seconds", "failing_seconds", "How long the store has been failing; 0 when it is healthy."},
    {"store_in_flight_bytes", "in_flight_bytes", "Writes that are now at the store."},
    {"store_window_bytes", "window_bytes", "The most that pacing allows in flight."},
    {"store_bytes_per_second", "bytes_per_second", "The measured speed of writes."},
    {"store_latency_seconds", "latency_seconds", "The measured latency of writes."},
    {"store_read_bytes_total", "read_bytes", "Data read from the store."},
    {"store_written_bytes_total", "written_bytes", "Data written to the store."},
    {"store_reads_total", "reads", "Reads sent to the store."},
    {"store_writes_total", "writes", "Writes sent to the store."},
    {"store_flushes_total", "flushes", "Flushes sent to the store."},
    {"store_errors_total", "errors", "Operations that the store failed."},
};

static const struct metric tier_metrics[] = {
    {"tier_up", NULL, "Whether the write log or read cache is in use; 0 while the disk does without it."},
    {"tier_capacity_bytes", "capacity_bytes", "The most data that the tier can hold."},
    {"tier_used_bytes", "used_bytes", "Data that the tier holds."},
    {"tier_hit_bytes_total", "hit_bytes", "Reads that a read cache answered, or writes that a write log took."},
    {"tier_miss_bytes_total", "miss_bytes", "Those that the tier left to the slow store."},
    {"tier_read_bytes_total", "read_bytes", "Data read from the tier's fast store."},
    {"tier_written_bytes_total", "written_bytes", "Data written to the tier's fast store."},
    {"tier_errors_total", "errors", "Operations that the fast store failed, and damaged blocks."},
};

static const struct metric warm_start_metrics[] = {
    {"warm_start_loaded_bytes", "loaded_bytes", "Data that --warm-start has read in."},
    {"warm_start_goal_bytes", "goal_bytes", "Data that --warm-start set out to read in."},
    {"warm_start_saved_bytes", "saved_bytes", "Data that the list of --warm-start named when it was last saved."},
};

static const struct metric compression_metrics[] = {
    {"compression_raw_bytes", "raw_bytes", "RAM that holds data as it is, on a disk that compresses."},
    {"compression_compressed_bytes", "compressed_bytes", "RAM that holds compressed data, with its map."},
    {"compression_original_bytes", "original_bytes", "What the compressed data in RAM expands to."},
    {"compression_ratio", "ratio", "Original bytes for each compressed byte; absent while there are none."},
    {"compression_spilled_bytes", "spilled_bytes", "Compressed data in the spill file."},
    {"compression_spilled_original_bytes", "spilled_original_bytes", "What the spilled data expands to."},
    {"compression_checksum_errors_total", "checksum_errors", "Times that compressed data failed its checksum."},
};

struct label {
    const char *name, *value;
};

static void print_label(struct label label)
{
    printf("%s=\"", label.name);
    for (const char *letter = label.value; *letter; letter++) {
        if (strchr("\\\"\n", *letter))
            putchar('\\');
        putchar(*letter == '\n' ? 'n' : *letter);
    }
    putchar('"');
}

/* The labels end with one that has no name. A value that is missing or null prints nothing. */
static void print_sample(const char *name, const json_t *status, const struct label *labels, const json_t *value)
{
    if (!json_is_number(value) && !json_is_boolean(value))
        return;
    printf("weir_%s{", name);
    print_label((struct label){"disk", report_text(status, "name")});
    for (; labels && labels->name; labels++) {
        putchar(',');
        print_label(*labels);
    }
    if (json_is_real(value))
        printf("} %.9g\n", json_real_value(value));
    else
        printf("} %" JSON_INTEGER_FORMAT "\n", json_is_true(value) ? 1 : json_integer_value(value));
}

static void print_heading(const char *name, const char *type, const char *help)
{
    printf("# HELP weir_%s %s\n# TYPE weir_%s %s\n", name, help, name, type);
}

static void print_metric_heading(const struct metric *metric)
{
    print_heading(metric->name, strstr(metric->name, "_total") ? "counter" : "gauge", metric->help);
}

static void print_states(const json_t *statuses)
{
    size_t i;
    const json_t *status;
    print_heading("up", "gauge", "Whether a worker serves the disk and answered.");
    json_array_foreach (statuses, i, status)
        print_sample("up", status, NULL, json_boolean(report_has_answered(status)));
    print_heading("disk_info", "gauge", "The disk's state and durability, as labels.");
    json_array_foreach (statuses, i, status) {
        const struct label labels[] = {
            {"state", report_text(status, "state")}, {"durability", report_text(status, "durability")}, {0}};
        print_sample("disk_info", status, labels, json_true());
    }
}

static void print_for_store(const struct metric *metric, const json_t *status, const json_t *store, const char *role)
{
    const struct label labels[] = {{"store", report_text(store, "name")}, {"role", role}, {0}};
    print_sample(metric->name, status, labels, json_object_get(store, metric->key));
}

static void print_for_stores(const struct metric *metric, const json_t *status)
{
    const json_t *stores = json_object_get(status, "stores");
    for (size_t i = 0; i < json_array_size(stores); i++)
        print_for_store(metric, status, json_array_get(stores, i), report_is(status, "spills") ? "spill" : "data");
    print_for_store(metric, status, json_object_get(status, "journal"), "journal");
}

/* A metric without a key says whether the tier is healthy. */
static void print_for_tiers(const struct metric *metric, const json_t *statuses)
{
    size_t i;
    const json_t *status;
    print_metric_heading(metric);
    json_array_foreach (statuses, i, status) {
        const json_t *tiers = json_object_get(status, "tiers");
        for (size_t index = 0; index < json_array_size(tiers); index++) {
            const json_t *tier = json_array_get(tiers, index);
            const struct label labels[] = {
                {"store", report_text(tier, "name")}, {"role", report_text(tier, "role")}, {0}};
            print_sample(metric->name, status, labels,
                         metric->key ? json_object_get(tier, metric->key) : json_boolean(!*report_text(tier, "error")));
        }
    }
}

static void print_for_part(const struct metric *metric, const char *part, const json_t *statuses)
{
    size_t i;
    const json_t *status;
    print_metric_heading(metric);
    json_array_foreach (statuses, i, status)
        print_sample(metric->name, status, NULL, json_object_get(json_object_get(status, part), metric->key));
}

static void print_latency(const json_t *status, const char *operation)
{
    static const struct label quantiles[] = {
        {"p50_seconds", "0.5"}, {"p99_seconds", "0.99"}, {"p999_seconds", "0.999"}};
    const json_t *latency = json_object_get(json_object_get(status, "latency"), operation);
    for (size_t i = 0; i < COUNT_OF(quantiles); i++) {
        const struct label labels[] = {{"operation", operation}, {"quantile", quantiles[i].value}, {0}};
        print_sample("request_seconds", status, labels, json_object_get(latency, quantiles[i].name));
    }
    const struct label labels[] = {{"operation", operation}, {0}};
    print_sample("request_seconds_sum", status, labels, json_object_get(latency, "total_seconds"));
    print_sample("request_seconds_count", status, labels, json_object_get(latency, "count"));
}

void prometheus_print(const json_t *statuses)
{
    size_t i;
    const json_t *status;
    print_states(statuses);
    for (const struct metric *metric = disk_metrics; metric < disk_metrics + COUNT_OF(disk_metrics); metric++) {
        print_metric_heading(metric);
        json_array_foreach (statuses, i, status)
            print_sample(metric->name, status, NULL, json_object_get(status, metric->key));
    }
    for (const struct metric *metric = store_metrics; metric < store_metrics + COUNT_OF(store_metrics); metric++) {
        print_metric_heading(metric);
        json_array_foreach (statuses, i, status)
            print_for_stores(metric, status);
    }
    for (const struct metric *metric = tier_metrics; metric < tier_metrics + COUNT_OF(tier_metrics); metric++)
        print_for_tiers(metric, statuses);
    for (size_t at = 0; at < COUNT_OF(warm_start_metrics); at++)
        print_for_part(&warm_start_metrics[at], "warm_start", statuses);
    for (size_t at = 0; at < COUNT_OF(compression_metrics); at++)
        print_for_part(&compression_metrics[at], "compression", statuses);
    print_heading("request_seconds", "summary", "How long requests take inside the disk.");
    json_array_foreach (statuses, i, status)
        for (size_t operation = 0; operation < COUNT_OF(report_operations); operation++)
            print_latency(status, report_operations[operation]);
}
