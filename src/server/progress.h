/* A progress bar on standard error, for the writing that a sync or a stop waits for. */
#pragma once

#include "base/macros.h"

#include <stdbool.h>

/* Also the wait before the first drawing, so that a quick command shows no bar. */
#define PROGRESS_INTERVAL_NS (100 * MILLISECOND_NS)

/* Starts zeroed. */
struct progress {
    uint64_t total_bytes;
    bool drawn;
};

/* Whether standard error is a terminal that has this process in the foreground, or does no job control for it. */
bool progress_is_wanted(void);

/* bytes_per_second is 0 if it is not known. */
void progress_draw(struct progress *progress, uint64_t left_bytes, uint64_t bytes_per_second);
void progress_erase(struct progress *progress);
