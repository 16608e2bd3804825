/* Seeded patterns of use, for comparing page-out policies. */
#pragma once

#include "testbed.h"

enum trace { SKEWED_READS, SKEWED_WRITES, SET_AND_SCAN, LOOP, MIXED, SHIFTING, TRACES };

const char *trace_name(enum trace trace);

/* Replays the trace on a new disk with this policy and spill, and returns what its store saw, a final sync included. */
struct store_counts trace_replay(enum trace trace, struct disk_config config, uint64_t seed);

/* These are like a virtual machine's disk: requests have many lengths, and neighbours, so read-ahead takes part. */
enum mixed_trace { SHORT_RUNS, PARTIAL_PAGES, REWRITES, ALL_AND_SCANS, MIXED_TRACES };

/* The peer for them. */
#define PLAIN_LRU ((struct disk_config){.pageout = PAGEOUT_LRU, .never_reads_ahead = true})

const char *mixed_trace_name(enum mixed_trace trace);

/* Returns how many bytes were read from the store, by read-ahead too. */
uint64_t mixed_trace_replay(enum mixed_trace trace, struct disk_config config, uint64_t seed);
