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

/* Puts the file's name, and the line unless that is 0, before the failure's text. Returns `error`. */
int config_blame_line(const struct settings *settings, unsigned line, int error, struct failure *failure);

/* ---- check.c ---- */

/* The rules among one disk's options. */
int check_disk_alone(const struct disk_settings *disk, struct failure *failure);

/* All the rules of all the disks. It also notes whether the first is attached or mounted. */
int check_disks(struct settings *settings, struct failure *failure);

/* ---- memory_plan.c ---- */

/* As settings_plan_memory, for wanted_memory_bytes. The new promise replaces the amounts of the current one. */
int plan_memory_again(struct settings *settings, const struct settings *current, const char *shared_folder,
                      struct failure *failure);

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
    uint64_t cgroup_bytes, ram_bytes; /* as given to promise_make */
};

/*
 * Finds every limit over this process, and what is promised under each. Other servers wait until promise_make or
 * promise_close. `ram_folder` may be NULL. Returns NULL when out of memory.
 */
struct promise *promise_survey(const char *ram_folder);

/* The same for a server that has a promise, which is not counted among the others and which promise_make replaces. */
struct promise *promise_survey_again(const char *ram_folder, const struct promise *current);

static inline uint64_t promise_left_bytes(const struct promise_level *level)
{
    return level->limit.bytes > level->others_bytes ? level->limit.bytes - level->others_bytes : 0;
}

/* Records one amount under each cgroup's limit and another under RAM, and lets other servers go on. */
int promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure);

/* Records the promise's own amounts again, after another has replaced them. */
void promise_restore(struct promise *promise);

/* The promise may be NULL. */
void promise_hand_over(struct handover *handover, struct promise **promise);

/* Closes this process's descriptors and frees the structure, at any stage. NULL is allowed. */
void promise_close(struct promise *promise);
