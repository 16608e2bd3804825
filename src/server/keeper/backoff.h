/* A run of workers that have failed: why the last one did, and how long to wait before starting the next. */
#pragma once

#include "server/ipc/ipc.h"

/* In place of a status from waitpid, for a worker that cannot be waited for. */
enum { STATUS_UNKNOWN = -1 };

/* Starts zeroed. */
struct backoff {
    unsigned count;         /* failures in a row */
    struct failure trouble; /* the last of them */
};

/*
 * Counts a worker whose end was not planned, and returns the pause. `start` has an error if the worker said why it
 * could not start. served_ns is 0 if it never became ready.
 */
uint64_t backoff_add_failure(struct backoff *backoff, const struct outcome *start, int status, uint64_t served_ns);

/* Whether so many have failed that workers now start after a pause. */
bool backoff_has_begun(const struct backoff *backoff);
