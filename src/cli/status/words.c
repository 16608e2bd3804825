/* Puts a disk's status into the phrases that `weir status` and `weir top` share. */
#include "cli/status/status.h"

#include "cli/client/client.h"
#include "core/disk/disk.h"

#include <stdarg.h>
#include <string.h>

__attribute__((format(printf, 2, 3))) static void add(struct words *words, const char *format, ...)
{
    size_t length = strlen(words->text);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(words->text + length, sizeof words->text - length, format, arguments);
    va_end(arguments);
}

static bool is_failing(const json_t *status)
{
    const json_t *stores = json_object_get(status, "stores");
    bool failing = *report_text(json_object_get(status, "journal"), "error");
    for (size_t i = 0; i < json_array_size(stores); i++)
        failing |= *report_text(json_array_get(stores, i), "error") != '\0';
    return failing;
}

static bool is_write_log(const json_t *tier)
{
    return strcmp(report_text(tier, "role"), "write_log") == 0;
}

struct words words_for_unwritten(const json_t *status)
{
    if (!report_is_durable(status))
        return *report_text(status, "derives_from") ? (struct words){"all its changes; they end with it"}
                                                    : (struct words){"all; it is a memory disk"};
    bool has_data = report_count(status, "dirty_bytes"), has_zeroes = report_count(status, "zeroing_bytes");
    struct words words = {""};
    if (!has_data && !has_zeroes) {
        if (report_count(status, "undrained_bytes"))
            add(&words, "%s, which is safe in the write log", report_size(status, "undrained_bytes").text);
        else
            add(&words, "nothing; all is safe");
        return words;
    }
    if (has_data)
        add(&words, "%s%s", report_size(status, "dirty_bytes").text, has_zeroes ? " and " : "");
    if (has_zeroes)
        add(&words, "%s of zeroes", report_size(status, "zeroing_bytes").text);
    if (report_count(status, "undrained_bytes"))
        add(&words, ", beside %s in the write log", report_size(status, "undrained_bytes").text);
    if (is_failing(status))
        add(&words, "; not safe until the store is mended");
    else if (json_is_number(json_object_get(status, "sync_seconds")))
        add(&words, "; a sync would take about %s", report_duration(status, "sync_seconds").text);
    else
        add(&words, "; the store's speed is not measured yet");
    return words;
}

struct words words_for_compression(const json_t *status)
{
    struct words words = {""};
    const json_t *compression = json_object_get(status, "compression");
    if (!json_is_object(compression))
        return words;
    add(&words, "%s raw, %s in %s", report_size(compression, "raw_bytes").text,
        report_size(compression, "compressed_bytes").text, report_text(compression, "algorithm"));
    const json_t *ratio = json_object_get(compression, "ratio");
    if (json_is_number(ratio))
        add(&words, " (ratio %.2f)", json_number_value(ratio));
    if (report_count(compression, "spilled_bytes"))
        add(&words, ", %s spilled", report_size(compression, "spilled_bytes").text);
    if (report_count(compression, "checksum_errors"))
        add(&words, "; checksum errors: %ju", (uintmax_t)report_count(compression, "checksum_errors"));
    return words;
}

struct words words_for_filling(const json_t *status)
{
    struct words words = {""};
    double ratio = json_number_value(json_object_get(status, "fill_ratio"));
    if (ratio >= NEARLY_FULL_RATIO)
        add(&words, "memory is nearly full (%.0f%%), and writes will fail once it is", 100 * ratio);
    return words;
}

struct words words_for_memory(const json_t *status)
{
    struct words words = {""};
    add(&words, "%s of %s%s", report_size(status, "resident_bytes").text, report_size(status, "memory_bytes").text,
        report_is(status, "wired") ? ", wired" : "");
    /* The write log's buffer is the part of --memory that the cache does not get. */
    const json_t *tiers = json_object_get(status, "tiers");
    for (size_t i = 0; i < json_array_size(tiers); i++) {
        const json_t *tier = json_array_get(tiers, i);
        if (is_write_log(tier) && report_count(tier, "capacity_bytes"))
            add(&words, "; another %s is for the write log", report_size(tier, "capacity_bytes").text);
    }
    return words;
}

struct words words_for_stop(const json_t *status)
{
    struct words words = {""};
    const char *obstacle = report_text(status, "stop_obstacle");
    if (report_is(status, "stop_pending"))
        add(&words, "pending%s%s", *obstacle ? ": " : "", obstacle);
    return words;
}

struct words words_for_age(const json_t *status)
{
    struct words words = {""};
    if (report_seconds(status, "oldest_dirty_seconds") <= 0)
        return words;
    add(&words, "%s", report_duration(status, "oldest_dirty_seconds").text);
    if (json_is_object(json_object_get(status, "journal")))
        add(&words, "; a power cut would undo the last %s", report_duration(status, "behind_seconds").text);
    return words;
}

struct words words_for_hit_ratio(const json_t *status)
{
    struct words words = {""};
    double overall = report_hit_percent(status, "hit_bytes", "miss_bytes");
    double recent = report_hit_percent(status, "recent_hit_bytes", "recent_miss_bytes");
    if (overall < 0 || !report_has_stores(status))
        return words;
    if (!report_has_recent_reads(status))
        add(&words, "%.1f%% overall, with read-ahead counted as hits", overall);
    else if (recent < 0)
        add(&words, "no recent reads; %.1f%% overall", overall);
    else
        add(&words, "%.1f%% recently; %.1f%% overall", recent, overall);
    return words;
}

static struct words words_for_load(const json_t *load)
{
    struct words words = {""};
    if (json_is_object(load))
        add(&words, "%s: %s of %s", report_text(load, "state"), report_size(load, "loaded_bytes").text,
            report_size(load, "goal_bytes").text);
    return words;
}

struct words words_for_preload(const json_t *status)
{
    return words_for_load(json_object_get(status, "preload"));
}

struct words words_for_warm_start(const json_t *status)
{
    const json_t *warm_start = json_object_get(status, "warm_start");
    struct words words = words_for_load(warm_start);
    if (*report_text(warm_start, "save_error"))
        add(&words, "; cannot save the list: %s", report_text(warm_start, "save_error"));
    return words;
}

struct words words_for_latency(const json_t *status, const char *operation)
{
    struct words words = {""};
    const json_t *latency = json_object_get(json_object_get(status, "latency"), operation);
    if (json_is_number(json_object_get(latency, "p50_seconds")))
        add(&words, "p50 %s, p99 %s, p99.9 %s", report_duration(latency, "p50_seconds").text,
            report_duration(latency, "p99_seconds").text, report_duration(latency, "p999_seconds").text);
    return words;
}

const char *words_for_store_role(const json_t *status)
{
    /* The figures of compressed memory count all that is compressed, and not only what goes on to the spill file. */
    if (json_is_object(json_object_get(status, "compression")) && !*report_text(status, "derives_from"))
        return "compressor";
    return report_is(status, "spills") ? "spill" : "store";
}

struct words words_for_health(const json_t *store)
{
    struct words words = {""};
    add(&words, "%s", report_text(store, "health"));
    if (*report_text(store, "error"))
        add(&words, " for %s: %s", report_duration(store, "failing_seconds").text, report_text(store, "error"));
    return words;
}

struct words words_for_window(const json_t *store)
{
    struct words words = {""};
    add(&words, "%s of %s in flight", report_size(store, "in_flight_bytes").text,
        report_size(store, "window_bytes").text);
    if (report_count(store, "bytes_per_second") > 0)
        add(&words, "; %s/s, %s", report_size(store, "bytes_per_second").text,
            report_duration(store, "latency_seconds").text);
    return words;
}

const char *words_for_role(const json_t *tier)
{
    return is_write_log(tier) ? "write log" : "read cache";
}

struct words words_for_tier_health(const json_t *tier)
{
    struct words words = {""};
    add(&words, "%s", report_text(tier, "health"));
    if (*report_text(tier, "error"))
        add(&words, ", so the disk does without it: %s", report_text(tier, "error"));
    return words;
}

struct words words_for_tier_use(const json_t *tier)
{
    struct words words = {""};
    add(&words, "%s of %s", report_size(tier, "used_bytes").text, report_size(tier, "capacity_bytes").text);
    double percent = report_hit_percent(tier, "hit_bytes", "miss_bytes");
    if (percent >= 0)
        add(&words, "; %.1f%% %s", percent, is_write_log(tier) ? "of writes logged" : "hits");
    return words;
}
