/*
 * Gathers and checks the options for a disk with a block device, and starts its server.
 *
 * `weir attach`, `weir mount`, mount.weir and `weir bench` all go through it.
 */
#pragma once

#include "cli/arguments/arguments.h"
#include "config/config.h"

#include <limits.h>

/* The options so far. It starts zeroed, and must not be copied or moved, because it points into itself. */
struct attach_request {
    struct settings settings;
    struct device_settings device;
    char directory[PATH_MAX];
};

/* Whatever it returns, end with settings_free. */
int attach_request_init(struct attach_request *request, struct failure *failure);

/* Whether `weir mount` has this long option, and if so whether it takes a value. */
bool attach_request_has_option(const char *name, bool *has_value);

/* Describes a long option that `weir mount` has, for another command to offer. */
struct flag attach_request_flag(const char *name);

/* Sets an option of the device or of the server. The name is a long option without its dashes. */
int attach_request_set(struct attach_request *request, const char *name, const char *value, struct failure *failure);

/* Records an option in device.disk_options, for a later remount to compare. attach_request_set does this by itself. */
void attach_request_note(struct attach_request *request, const char *name, const char *value);

int attach_request_set_directory(struct attach_request *request, const char *path, struct failure *failure);

/* Checks the options against each other and against the machine, and starts nothing. */
int attach_request_check(struct attach_request *request, struct failure *failure);

/* Makes the same checks, and starts the server in the background. */
int attach_request_start(struct attach_request *request, struct failure *failure);

/* The whole of `weir attach` or, if it `mounts`, of `weir mount`, whose last operand is the directory. */
int attach_request_run(const struct command *command, bool mounts, int argc, char **argv, struct failure *failure);
