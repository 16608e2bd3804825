/* A progress bar on standard error, for the writing that a sync or a stop waits for. */
#pragma once

#include "base/macros.h"

#include <stdbool.h>

/* Also the wait before the first drawing, so that a quick command shows no bar. */
#define PROGRESS_INTERVAL_NS (100 * MILLISECOND_NS)

/* What is still to be written. */
struct progress_left {
    uint64_t data_bytes, zeroing_bytes;
    uint64_t sync_ns; /* NEVER_NS if it is not known */
};

/* Starts zeroed. */
struct progress {
    uint64_t most_bytes, longest_ns; /* that have been left at any time */
    bool drawn;
};

/* Whether standard error is a terminal that has this process in the foreground, or does no job control for it. */
bool progress_is_wanted(void);

void progress_draw(struct progress *progress, const struct progress_left *left);
void progress_erase(struct progress *progress);
