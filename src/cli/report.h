/* Reading a disk's status. A key that is missing, as from a server of another version, reads as 0 or "". */
#pragma once

#include "base/units.h"

#include <jansson.h>

uint64_t report_count(const json_t *object, const char *key);
const char *report_text(const json_t *object, const char *key);
struct units_text report_size(const json_t *object, const char *key);
struct units_text report_duration(const json_t *object, const char *key);
