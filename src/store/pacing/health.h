/* Whether a store takes writes, when to try it again, and when to stop waiting for it. */
#pragma once

#include "store/store.h"

#include <errno.h>

struct writeback;

struct health {
    int error; /* from the first failure until health_recover */
    uint64_t failing_since_ns, retry_ns, backoff_ns, next_verdict_ns;
    uint64_t errors;
};

static inline bool error_means_full(int error)
{
    return error == -ENOSPC || error == -EDQUOT;
}

/* Sets the time of the next attempt, and write-back's verdict once the store has failed for too long. */
void health_fail(struct health *health, struct writeback *writeback, const struct store *store, int error,
                 uint64_t now_ns);

void health_recover(struct health *health, const struct writeback *writeback, const struct store *store);

/*
 * Given when the oldest operation in flight was sent, notices a store that has stopped answering. The operation may yet
 * succeed, so nothing is redone; but nobody waits for it any longer. Returns when to look again.
 */
uint64_t health_watch(struct health *health, struct writeback *writeback, const struct store *store, uint64_t sent_ns,
                      uint64_t now_ns);
