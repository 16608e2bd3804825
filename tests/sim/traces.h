/* Seeded patterns of use, for comparing page-out policies. */
#pragma once

#include "testbed.h"

enum trace { SKEWED_READS, SKEWED_WRITES, SET_AND_SCAN, LOOP, MIXED, SHIFTING, TRACES };

const char *trace_name(enum trace trace);

/* Replays the trace on a new disk with this policy and spill, and returns what its store saw, a final sync included. */
struct store_counts trace_replay(enum trace trace, struct disk_config config, uint64_t seed);
