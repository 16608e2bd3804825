/* Parses a command line with getopt_long, and suggests the option that a misspelt one was meant to be. */
#include "cli/arguments/arguments.h"

#include "base/base.h"

#include <errno.h>
#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* getopt_long returns FIRST_FLAG + i for flag i, which no short option can be. */
enum { FIRST_FLAG = 256, HELP_COLUMN = 26, HELP_WIDTH = 80 - HELP_COLUMN };

static void print_flag(const struct flag *flag)
{
    int width = printf("  --%s %s", flag->name, flag->value_name ? flag->value_name : "");
    const char *rest = flag->help, *space;
    while (strlen(rest) > HELP_WIDTH && (space = memrchr(rest, ' ', HELP_WIDTH + 1))) {
        printf("%*s%.*s\n", HELP_COLUMN - width, "", (int)(space - rest), rest);
        rest = space + 1;
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", rest);
}

static void print_help(const struct arguments *arguments)
{
    const struct command *command = arguments->command;
    printf("Examples:\n%s\nUsage: weir %s %s\n\n%s\nOptions:\n", command->examples, command->name, command->synopsis,
           command->details);
    for (size_t i = 0; i < arguments->flag_count; i++)
        print_flag(&arguments->flags[i]);
    print_flag(&(struct flag){"help", NULL, "show this"});
}

/*
 * Returns the flag that is spelt most like the word, or NULL. The word may have dashes before it, and a value after it.
 */
static const char *nearest_flag(const struct arguments *arguments, const char *word)
{
    char name[64];
    word += strspn(word, "-");
    (void)snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    struct spelling spelling = {.typed = name};
    for (size_t i = 0; i < arguments->flag_count; i++)
        spelling_offer(&spelling, arguments->flags[i].name);
    spelling_offer(&spelling, "help");
    return spelling.best;
}

static int refuse_option(const struct arguments *arguments, char **argv, struct failure *failure)
{
    const char *command = arguments->command->name;
    if (optopt >= FIRST_FLAG) {
        const struct flag *flag = &arguments->flags[optopt - FIRST_FLAG];
        if (flag->value_name)
            return fail(failure, EINVAL, "--%s needs a value: --%s %s", flag->name, flag->name, flag->value_name);
        return fail(failure, EINVAL, "--%s takes no value", flag->name);
    }
    const char letter[] = {'-', (char)optopt, '\0'};
    bool is_letter = optopt && optopt != 'h';
    /* getopt reads a word such as "-size" as four short options, and has then not moved past that word. */
    bool is_unfinished = is_letter && argv[optind] && strncmp(argv[optind], letter, 2) == 0;
    const char *word = argv[is_unfinished ? optind : optind - 1];
    const char *meant = !is_letter || is_unfinished ? nearest_flag(arguments, word) : NULL;
    if (meant)
        return fail(failure, EINVAL, "\"%.200s\" is not an option of %s; did you mean \"--%s\"?", word, command, meant);
    return fail(failure, EINVAL, "\"%.200s\" is not an option of %s; see \"weir %s --help\"", is_letter ? letter : word,
                command, command);
}

int arguments_parse(struct arguments *arguments, int argc, char **argv, struct failure *failure)
{
    ASSERT(arguments->flag_count <= FLAGS_MAX);
    struct option options[FLAGS_MAX + 2] = {{"help", no_argument, NULL, 'h'}};
    for (size_t i = 0; i < arguments->flag_count; i++) {
        const struct flag *flag = &arguments->flags[i];
        options[i + 1] =
            (struct option){flag->name, flag->value_name ? required_argument : no_argument, NULL, FIRST_FLAG + (int)i};
    }

    char letters[] = {':', 'h', '\0', ':', '\0'};
    int abbreviated = 0;
    for (size_t i = 0; arguments->abbreviated && i < arguments->flag_count; i++) {
        if (strcmp(arguments->flags[i].name, arguments->abbreviated) == 0) {
            letters[2] = arguments->abbreviated[0];
            abbreviated = FIRST_FLAG + (int)i;
        }
    }

    int found;
    while ((found = getopt_long(argc, argv, letters, options, NULL)) != -1) {
        if (found == letters[2])
            found = abbreviated;
        else if (found == ':' && optopt == letters[2])
            optopt = abbreviated;
        if (found == 'h') {
            print_help(arguments);
            return HELP_SHOWN;
        }
        if (found < FIRST_FLAG)
            return refuse_option(arguments, argv, failure);
        const struct flag *flag = &arguments->flags[found - FIRST_FLAG];
        int error = arguments->take_flag(arguments->context, flag->name, flag->value_name ? optarg : "true", failure);
        if (error)
            return error;
    }
    arguments->operands = argv + optind;
    arguments->operand_count = argc - optind;
    return 0;
}

int arguments_parse_names(struct arguments *arguments, int argc, char **argv, int least, int most,
                          struct failure *failure)
{
    int error = arguments_parse(arguments, argc, argv, failure);
    if (error)
        return error;
    const struct command *command = arguments->command;
    if (arguments->operand_count < least)
        return fail(failure, EINVAL, "%s needs the name of a disk; \"weir list\" shows them", command->name);
    if (arguments->operand_count > most)
        return fail(failure, EINVAL, "\"%.200s\" is one argument too many; see \"weir %s --help\"",
                    arguments->operands[most], command->name);
    return 0;
}
