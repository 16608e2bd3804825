/* What the files of the top module share. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* history.c */

/* The values that are sampled. All but the first are rates, in bytes a second. */
enum series { SERIES_DIRTY, SERIES_WRITTEN, SERIES_STORED, SERIES_READ, SERIES_HIT, SERIES_COUNT };

enum { HISTORY_SAMPLES = 512 };

struct disk_history {
    json_t *status; /* the latest */
    uint64_t sampled_ns, sample_count;
    uint64_t samples[SERIES_COUNT][HISTORY_SAMPLES];
};

/* The histories of all disks. It starts zeroed. */
struct history {
    struct disk_history **disks;
    size_t count;
};

/* Adds a sample for each disk of the array, and forgets the others. Returns false when out of memory. */
bool history_update(struct history *history, json_t *statuses, uint64_t now_ns);
void history_free(struct history *history);

/* Returns the index of the disk, or history->count if there is no such disk. */
size_t history_find(const struct history *history, const char *name);

/* An age of 0 gives the latest sample. An age from before the first sample gives 0. */
uint64_t history_sample(const struct disk_history *disk, enum series series, uint64_t age);

/* view.c */

/* Call it once, after curses has started. */
void view_prepare_colors(void);

/* Draws the whole screen. `chosen` is the index of the disk that is shown in full. */
void view_draw(const struct history *history, size_t chosen);
