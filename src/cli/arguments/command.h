/* The commands of `weir`, one a file. */
#pragma once

#include "base/base.h"

enum { HELP_SHOWN = 1 };

struct command {
    const char *name, *synopsis, *summary;
    const char *examples, *details; /* for --help; whole lines */
    /* argv[0] is the command's name. Returns 0, HELP_SHOWN or a negative errno, of which -EINVAL is wrong usage. */
    int (*run)(int argc, char **argv, struct failure *failure);
};

extern const struct command command_attach, command_bench, command_mount, command_recover, command_top;
extern const struct command command_list, command_restart, command_serve, command_status, command_stop, command_sync;
