/*
 * How servers under one memory limit learn what the others have been promised.
 *
 * Each limit has a folder: a cgroup's own, or the run folder for the machine's RAM. A promise is a shared byte-range
 * lock on that folder, whose length is the amount. Taking one needs no right to write, anyone can measure it, and the
 * kernel drops it with its last descriptor, so a dead server's promise cannot linger. A flock on the folder makes
 * reading the others' promises and adding one's own a single step.
 */
#pragma once

#include "base/base.h"

enum { PROMISE_MAX_CGROUPS = 15 }; /* nested ones that have a limit */

struct promise_level {
    struct memory_limit limit;
    uint64_t others_bytes; /* promised to other servers */
    unsigned free_slot;
    int fd; /* negative if the folder cannot be opened; nothing is then known of others */
};

/* It starts zeroed. Its descriptors pass to forked children, and it stands as long as any process has them. */
struct promise {
    struct promise_level levels[PROMISE_MAX_CGROUPS + 1];
    unsigned level_count;
};

/* Finds every limit over this process, and what is promised under each. Other servers wait until promise_make. */
void promise_survey(struct promise *promise);

static inline uint64_t promise_left_bytes(const struct promise_level *level)
{
    return level->limit.bytes > level->others_bytes ? level->limit.bytes - level->others_bytes : 0;
}

/* Records the amounts, under each cgroup's limit and under RAM, and ends the survey. */
int promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure);

/* Ends the promise now, whichever processes still have its descriptors. */
void promise_withdraw(const struct promise *promise);

/* Closes this process's descriptors, at any stage. */
void promise_close(struct promise *promise);
