/* A command's options and operands, and its --help. */
#pragma once

#include "cli/arguments/command.h"

#include <stddef.h>

enum { FLAGS_MAX = 80 };

struct flag {
    const char *name;
    const char *value_name; /* NULL for a switch, whose value is then "true" */
    const char *help;
};

struct arguments {
    const struct command *command;
    const struct flag *flags;
    size_t flag_count; /* at most FLAGS_MAX */
    int (*take_flag)(void *context, const char *name, const char *value, struct failure *failure);
    void *context;
    const char *abbreviated; /* optional: a flag with a value, for which its first letter also stands */

    char **operands; /* these two are the result */
    int operand_count;
};

/* Returns -EINVAL for wrong usage. With --help it prints that and returns HELP_SHOWN, for the command to pass on. */
int arguments_parse(struct arguments *arguments, int argc, char **argv, struct failure *failure);

/* The same, for a command with from `least` to `most` operands, which are names of disks. */
int arguments_parse_names(struct arguments *arguments, int argc, char **argv, int least, int most,
                          struct failure *failure);
