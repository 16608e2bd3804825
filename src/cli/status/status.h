/*
 * Shows the status of disks, as the commands `weir status` and `weir list`.
 *
 * It also offers their wording and their tables to the other commands that print for people.
 */
#pragma once

#include "base/base.h"
#include "cli/arguments/arguments.h"

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

extern const struct command command_status, command_list;

/* A phrase that says what some part of a status means. */
struct words {
    char text[1100];
};

/* How much is unwritten, and how long until it is safe. */
struct words words_for_unwritten(const json_t *status);
struct words words_for_memory(const json_t *status);

/* The label for the stores of a disk: "store", "spill" or "compressor". */
const char *words_for_store_role(const json_t *status);

/* These are empty where there is nothing to say. */
struct words words_for_stop(const json_t *status);
struct words words_for_age(const json_t *status);
struct words words_for_hit_ratio(const json_t *status);
struct words words_for_compression(const json_t *status);
struct words words_for_filling(const json_t *status);
struct words words_for_preload(const json_t *status);
struct words words_for_warm_start(const json_t *status);
struct words words_for_latency(const json_t *status, const char *operation);

/* These take the part of a status that describes one store or a journal. */
struct words words_for_health(const json_t *store);
struct words words_for_window(const json_t *store);

/* These take the part of a status that describes one tier. */
const char *words_for_role(const json_t *tier); /* "write log" or "read cache" */
struct words words_for_tier_health(const json_t *tier);
struct words words_for_tier_use(const json_t *tier);

/* A table for people, filled cell by cell. Unprintable characters are escaped. */
struct table;

struct column {
    const char *heading; /* if the first column has none, no headings are shown */
    bool right_aligned;
};

/* End with table_print, which reports any failure on the way. The result may be NULL, and every call accepts that. */
struct table *table_begin(const struct column *columns, size_t count);

/* Begins a row, with its first cell. */
void table_row(struct table *table, const char *text);
__attribute__((format(printf, 2, 3))) void table_cell(struct table *table, const char *format, ...);

/* Prints the table and frees it. */
int table_print(struct table *table, struct failure *failure);
