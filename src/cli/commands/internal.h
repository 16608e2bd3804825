/* What the files of this folder need from each other. */
#pragma once

#include "cli/attach/attach.h"
#include "cli/client/client.h"

/* ---- clone.c ---- */

/* Takes a snapshot for the wish, with the ring and the spill file that the settings ask for. */
int derive_take_snapshot(const struct client *client, const struct settings *settings, struct snapshot_wish wish,
                         struct snapshot_link **link, struct failure *failure);

/* ---- control.c ---- */

typedef int disk_action(const struct client *client, struct failure *failure);

/* The target is as for client_open. */
int act_on_disk(const char *target, disk_action *act, struct failure *failure);

/* Returns once the disk's data is durable, and its name and stores are free. */
int stop_when_written(const struct client *client, struct failure *failure);

/* ---- change.c ---- */

/* As `weir set`. The options are an object with a string for each. */
int change_settings(const char *target, json_t *options, struct failure *failure);

/* ---- mount_options.c: reading the source and the options of an fstab line ---- */

struct mount_line {
    const char *source;
    const char *options; /* as for mount -o; never NULL */
    bool sloppy;         /* an option of tmpfs that cannot be honoured gets only a warning */
};

/* Whether the source stands for a memory disk. */
bool mount_line_is_memory(const struct mount_line *line);

bool mount_line_has(const struct mount_line *line, const char *name);

/* Puts the options into the request. Returns -EINVAL for a malformed one, or -ENOTSUP if one cannot be honoured. */
int mount_line_take_options(const struct mount_line *line, struct attach_request *request, struct failure *failure);

/* For a new mount, after the options: puts the store into the request, or the defaults of a memory disk. */
int mount_line_take_source(const struct mount_line *line, struct attach_request *request, struct failure *failure);
