/*
 * A brief, blocking use of a source before it is served, with a limit on every wait. Once it has ended, no thread is
 * left, so the caller may fork.
 */
#pragma once

#include "store/source.h"
#include "store/sync_io.h"

struct visit {
    const struct source *source;
    uint64_t timeout_ns;
    struct loop *loop;
    struct store *store;
    struct store_driver driver;
    struct loop_timer deadline;
};

/* Whatever it returns, call visit_end. */
int visit_begin(struct visit *visit, const struct source *source, uint64_t timeout_ns, struct failure *failure);
void visit_end(struct visit *visit);

/* A read or a write of any length, aligned to 4 KiB, or a flush. After a failure, only visit_end may follow. */
int visit_run(struct visit *visit, enum store_op op, uint64_t offset, uint64_t length, void *buffer,
              struct failure *failure);
