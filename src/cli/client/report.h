/* Reading a disk's status. A key that is missing, as from a server of another version, reads as 0 or "". */
#pragma once

#include "base/base.h"

#include <jansson.h>
#include <stdbool.h>

/* The keys of `latency`. */
extern const char *const report_operations[3];

uint64_t report_count(const json_t *object, const char *key);
double report_seconds(const json_t *object, const char *key);
bool report_is(const json_t *object, const char *key);
const char *report_text(const json_t *object, const char *key);
struct units_text report_size(const json_t *object, const char *key);
struct units_text report_duration(const json_t *object, const char *key);

const char *report_uri(const json_t *status); /* the first */
bool report_has_answered(const json_t *status);
bool report_has_stores(const json_t *status); /* the file of --spill counts */
bool report_is_durable(const json_t *status);

/* The share of these two counts that is hits, as a percentage; negative if nothing was read. */
double report_hit_percent(const json_t *status, const char *hit_key, const char *miss_key);
/* Whether the server counts recent reads. One that does not, counts what it read ahead as hits. */
bool report_has_recent_reads(const json_t *status);
