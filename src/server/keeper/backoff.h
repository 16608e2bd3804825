/* A run of workers that failed: why the last one did, and how long the next should wait. */
#pragma once

#include "server/ipc/ipc.h"

/* In place of a status of waitpid's, for a worker that cannot be waited for. */
enum { STATUS_UNKNOWN = -1 };

/* Starts zeroed. */
struct backoff {
    unsigned count;         /* in a row */
    struct failure trouble; /* the last of them */
};

/* Counts a worker that did not end by plan, and returns the pause. served_ns is 0 if it never became ready. */
uint64_t backoff_add_failure(struct backoff *backoff, const struct ledger *ledger, int status, uint64_t served_ns);

/* Whether there have been so many that workers now start after a pause. */
bool backoff_has_begun(const struct backoff *backoff);
