/* A disk's write log outside its stack: claiming it, replaying it, and marking the stores as needing it. */
#pragma once

#include "runtime/runtime.h"
#include "store/write_log/write_log.h"

/* It starts zeroed. It is only descriptors and plain values, so it passes through a fork. */
struct write_logging {
    const struct disk_settings *settings;
    const struct source *stores;
    struct source source; /* the log; it is claimed while `is_held` */
    bool is_held;
    bool is_foreign;     /* it holds something else, which --force has given up */
    uint64_t needed_run; /* the run that the stores' marks named at the start, or 0 */
    bool has_begun;      /* there is a buffer, and the stores may be marked with its run */
    int buffer_fd;
    struct write_log_report report;
};

/*
 * Claims the log that the settings name. If they name none, it refuses stores that are marked as needing one. Whatever
 * it returns, call write_logging_release.
 */
int write_logging_claim(struct write_logging *logging, const struct disk_settings *settings,
                        const struct source *stores, struct failure *failure);

/*
 * These two are for a log that is held, and take the disk's stack without its layers. The first replays the log and
 * clears its marks. The second starts a new run and marks the stores with it, so any journal is replayed in between.
 */
int write_logging_replay(struct write_logging *logging, const struct stack *stack, struct loop *loop,
                         struct failure *failure);
int write_logging_begin(struct write_logging *logging, const struct stack *stack, struct loop *loop,
                        struct failure *failure);

struct health_log;

/* What a worker's stack needs. Its source is NULL unless a run has begun. */
struct write_log_description write_logging_describe(const struct write_logging *logging, struct health_log *log);

/* Clears the marks, unless the log holds what the stores lack. `undo` also removes a log that was created. */
void write_logging_release(struct write_logging *logging, bool undo);
