/* The workloads: dd's, and those of Tim Bray's bonnie. A thread keeps one request outstanding. */
#pragma once

#include "cli/bench/counters.h"
#include "cli/bench/medium.h"

#include <stdatomic.h>

enum { PHASE_COUNT = 11 };

struct workload;

struct phase {
    const char *key, *title;
    int (*step)(struct workload *workload); /* one block */
    uint64_t block_bytes;
    bool writes;
    bool is_first_pass; /* it never comes round to the start again */
    bool has_partner;   /* a second thread, without which a change of mapping has nobody to shoot down */
};

extern const struct phase phases[PHASE_COUNT];

struct row {
    uint64_t blocks; /* 0 if the phase was not run */
    uint64_t span_bytes;
    struct counters counters;
};

struct measurements {
    atomic_uint current_phase; /* for progress, which another process draws */
    struct row rows[PHASE_COUNT];
};

/* Without plan->writes, nothing is written. A failure keeps the rows so far. */
int phases_run(const struct plan *plan, const struct medium *medium, pid_t server_pid,
               struct measurements *measurements, struct failure *failure);
