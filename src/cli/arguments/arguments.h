/* Describes a command of `weir`, reads its options and operands, and prints its --help. */
#pragma once

#include "base/base.h"

#include <stddef.h>

enum { HELP_SHOWN = 1 };

struct command {
    const char *name, *synopsis, *summary;
    const char *examples, *details; /* for --help; each line ends with a newline */
    /* argv[0] is the command's name. Returns 0, HELP_SHOWN or a negative errno, of which -EINVAL is wrong usage. */
    int (*run)(int argc, char **argv, struct failure *failure);
};

enum { FLAGS_MAX = 80 };

struct flag {
    const char *name;
    const char *value_name; /* NULL for a switch, whose value is then "true" */
    const char *help;
};

/* The caller fills this in, except for the result. */
struct arguments {
    const struct command *command;
    const struct flag *flags;
    size_t flag_count; /* at most FLAGS_MAX */
    /* Called for each option, in the order given. `name` is the long name without its dashes. */
    int (*take_flag)(void *context, const char *name, const char *value, struct failure *failure);
    void *context;
    const char *abbreviated; /* may be NULL; names one flag with a value that may also be given by its first letter */

    char **operands; /* these two are the result */
    int operand_count;
};

/* Returns -EINVAL for wrong usage. With --help it prints that and returns HELP_SHOWN, for the command to pass on. */
int arguments_parse(struct arguments *arguments, int argc, char **argv, struct failure *failure);

/* The same, for a command with from `least` to `most` operands, which are names of disks. */
int arguments_parse_names(struct arguments *arguments, int argc, char **argv, int least, int most,
                          struct failure *failure);
