/* What `weir attach`, `weir mount` and mount.weir have in common. It starts zeroed, and must not move. */
#pragma once

#include "cli/arguments/arguments.h"
#include "config/config.h"

#include <limits.h>

struct attach_request {
    struct settings settings;
    struct device_settings device;
    char directory[PATH_MAX];
};

/* Whatever it returns, end with settings_free. */
int attach_request_init(struct attach_request *request, struct failure *failure);

/* Whether `weir mount` has this long option, and if so whether it takes a value. */
bool attach_request_has_option(const char *name, bool *has_value);

/* The name is a long option without its dashes. */
int attach_request_set(struct attach_request *request, const char *name, const char *value, struct failure *failure);

/* Adds to device.disk_options, as attach_request_set does by itself. */
void attach_request_note(struct attach_request *request, const char *name, const char *value);

int attach_request_set_directory(struct attach_request *request, const char *path, struct failure *failure);

/* Checks the options against each other and against the machine, and starts nothing. */
int attach_request_check(struct attach_request *request, struct failure *failure);

/* Does that, and starts the server. */
int attach_request_start(struct attach_request *request, struct failure *failure);

/* All of the above, for a command line. If it `mounts`, the last operand is the directory. */
int attach_request_run(const struct command *command, bool mounts, int argc, char **argv, struct failure *failure);
