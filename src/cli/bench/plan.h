/* What `weir bench` is to measure: the user's options, and the subjects that follow from them. */
#pragma once

#include "base/base.h"

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#define DD_BLOCK_BYTES (64 * KIB)
#define BONNIE_BLOCK_BYTES (8 * KIB)

enum { SUBJECTS_MAX = 16 };

/* The calls by which a subject is read and written. */
enum access {
    ACCESS_MEMORY,
    ACCESS_PAGE_CACHE,
    ACCESS_EMBEDDED,
    ACCESS_CLIENT,
    ACCESS_NBD,
    ACCESS_PATH,
};

struct subject {
    const char *name;
    enum access access;
    unsigned mapping;   /* for ACCESS_CLIENT */
    bool wired;         /* for a temporary disk */
    const char *driver; /* the same, if it is to be a block device */

    /* Of a temporary disk, these are known once it runs. */
    char place[PATH_MAX]; /* a disk's name, a URI or a path */
    pid_t server_pid;     /* 0 if there is none, or it is not known */
};

struct plan {
    const char *target; /* NULL to compare temporary disks */
    bool writes;
    uint64_t size_bytes; /* a multiple of DD_BLOCK_BYTES; a target may turn out smaller */
    uint64_t phase_ns;
    char device[32]; /* that of a target which is a running disk, if it has one */

    struct subject subjects[SUBJECTS_MAX];
    size_t subject_count;
};

/* Lists the subjects, and gives defaults to a size or time of 0. `only` is NULL, or names with commas between. */
int plan_finish(struct plan *plan, const char *only, struct failure *failure);
