/* What the files of config/ need from each other. */
#pragma once

#include "config/config.h"

/* ---- settings.c ---- */

/* Like settings_set, but a failure's text is only the cause and the way out. */
int settings_apply(struct settings *settings, const struct setting *setting, const char *value,
                   struct failure *failure);

/* ---- file.c ---- */

/*
 * Replaces the one empty disk of the command line with the disks of settings->config_path, and takes from the file each
 * server option that is not yet set. Returns -EINVAL for a mistake in the file.
 */
int config_read(struct settings *settings, struct failure *failure);

/* ---- syntax.c ---- */

enum { CONFIG_LINE_MAX = 8192 };

struct config_listener {
    /* Text comes without comments, outer spaces and quotes. A key that stands alone has a NULL value. */
    int (*heading)(struct config_listener *listener, char *text, struct failure *failure);
    int (*key)(struct config_listener *listener, const char *key, const char *value, struct failure *failure);
    unsigned line; /* the one being read; after a failure, the one to blame */
};

/* Stops at the first failure, whose text is only the cause and the way out. */
int config_parse(FILE *file, struct config_listener *listener, struct failure *failure);

/* Cuts the spaces from both ends, and then a pair of quotes. */
char *config_unwrap(char *text);

/* ---- promise.c ---- */

enum { PROMISE_MAX_CGROUPS = 15 }; /* nested ones that have a limit */

/* One limit over this process: a cgroup's, or the machine's RAM. */
struct promise_level {
    struct memory_limit limit;
    uint64_t others_bytes; /* promised to other servers */
    unsigned free_slot;    /* where this server's lock will go */
    int fd; /* the limit's folder; negative if it cannot be opened, and then nothing is known of others */
};

/* Its descriptors pass to forked children, and the promise stands as long as any process has them. */
struct promise {
    struct promise_level levels[PROMISE_MAX_CGROUPS + 1]; /* the innermost cgroup first, and RAM last */
    unsigned level_count;
};

/*
 * Finds every limit over this process, and what is promised under each. Other servers wait until promise_make or
 * promise_close. `ram_folder` may be NULL. Returns NULL when out of memory.
 */
struct promise *promise_survey(const char *ram_folder);

static inline uint64_t promise_left_bytes(const struct promise_level *level)
{
    return level->limit.bytes > level->others_bytes ? level->limit.bytes - level->others_bytes : 0;
}

/* Records one amount under each cgroup's limit and another under RAM, and lets other servers go on. */
int promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure);

/* Closes this process's descriptors and frees the structure, at any stage. NULL is allowed. */
void promise_close(struct promise *promise);
