/* Remembers the recent samples of each disk, and turns the counters of its status into rates. */
#include "cli/top/internal.h"

#include "base/base.h"
#include "cli/client/client.h"

#include <stdlib.h>
#include <string.h>

static uint64_t counter_of(const json_t *status, enum series series)
{
    if (series == SERIES_WRITTEN)
        return report_count(status, "written_bytes");
    if (series != SERIES_STORED)
        return report_count(status, "hit_bytes") + (series == SERIES_READ ? report_count(status, "miss_bytes") : 0);
    const json_t *stores = json_object_get(status, "stores");
    uint64_t total = 0;
    for (size_t i = 0; i < json_array_size(stores); i++)
        total += report_count(json_array_get(stores, i), "written_bytes");
    return total;
}

static void add_sample(struct disk_history *disk, json_t *status, uint64_t now_ns)
{
    size_t slot = disk->sample_count++ % HISTORY_SAMPLES;
    disk->samples[SERIES_DIRTY][slot] =
        report_count(status, report_is_durable(status) ? "dirty_bytes" : "resident_bytes");
    /* A new worker counts from zero. */
    bool continues = report_count(disk->status, "worker_pid") == report_count(status, "worker_pid");
    for (enum series series = SERIES_WRITTEN; series < SERIES_COUNT; series++) {
        uint64_t now = counter_of(status, series), before = continues ? counter_of(disk->status, series) : now;
        disk->samples[series][slot] =
            (uint64_t)((double)(now - MIN(now, before)) * SECOND_NS / (double)MAX(now_ns - disk->sampled_ns, 1));
    }
    json_decref(disk->status);
    disk->status = json_incref(status);
    disk->sampled_ns = now_ns;
}

size_t history_find(const struct history *history, const char *name)
{
    size_t index = 0;
    while (index < history->count && strcmp(report_text(history->disks[index]->status, "name"), name) != 0)
        index++;
    return index;
}

static struct disk_history *take_or_make(struct history *history, const char *name)
{
    size_t index = history_find(history, name);
    if (index == history->count)
        return calloc(1, sizeof(struct disk_history));
    struct disk_history *disk = history->disks[index];
    history->disks[index] = history->disks[--history->count];
    return disk;
}

bool history_update(struct history *history, json_t *statuses, uint64_t now_ns)
{
    size_t count = json_array_size(statuses);
    struct history next = {.disks = calloc(count + 1, sizeof(struct disk_history *))};
    while (next.disks && next.count < count) {
        json_t *status = json_array_get(statuses, next.count);
        struct disk_history *disk = take_or_make(history, report_text(status, "name"));
        if (!disk)
            break;
        add_sample(disk, status, now_ns);
        next.disks[next.count++] = disk;
    }
    history_free(history);
    *history = next;
    return next.count == count;
}

void history_free(struct history *history)
{
    for (size_t i = 0; i < history->count; i++) {
        json_decref(history->disks[i]->status);
        free(history->disks[i]);
    }
    free(history->disks);
}

uint64_t history_sample(const struct disk_history *disk, enum series series, uint64_t age)
{
    if (age >= MIN(disk->sample_count, HISTORY_SAMPLES))
        return 0;
    return disk->samples[series][(disk->sample_count - 1 - age) % HISTORY_SAMPLES];
}
