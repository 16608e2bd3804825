/* The entry point of `weir`, mount.weir and umount.weir: it picks the command, and makes its result an exit status. */
#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/bench/bench.h"
#include "cli/commands/commands.h"
#include "cli/status/status.h"
#include "cli/top/top.h"
#include "server/server.h"
#include "server/worker/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

static const struct command *const commands[] = {
    &command_serve, &command_attach, &command_mount, &command_list,    &command_status,  &command_top,
    &command_sync,  &command_stop,   &command_set,   &command_reload,  &command_restart, &command_snapshot,
    &command_clone, &command_save,   &command_reset, &command_recover, &command_bench,
};

static void print_help(FILE *out)
{
    (void)fprintf(out, "Examples:\n%s\nUsage: weir COMMAND [options]\n\n", command_mount.examples);
    (void)fputs("Memory disks, and a write-back cache for slow disks.\n\nCommands:\n", out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        (void)fprintf(out, "  %-10s%s\n", commands[i]->name, commands[i]->summary);
    (void)fputs("\nSee also \"weir COMMAND --help\", \"weir --version\" and \"man weir\".\n", out);
}

/*
 * Words that other programs use for these commands. By spelling alone, "umount" would be taken for "mount", and "start"
 * for "restart".
 */
static const struct {
    const char *word, *meant;
} synonyms[] = {
    {"umount", "stop"}, {"unmount", "stop"}, {"detach", "stop"}, {"start", "serve"}, {"ls", "list"}, {"flush", "sync"},
};

static int refuse_command(const char *word, struct failure *failure)
{
    struct spelling spelling = {.typed = word};
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        spelling_offer(&spelling, commands[i]->name);
    spelling_offer(&spelling, "--help");
    spelling_offer(&spelling, "--version");
    const char *meant = spelling.best;
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        if (strcmp(word, synonyms[i].word) == 0)
            meant = synonyms[i].meant;
    if (meant)
        return fail(failure, EINVAL, "\"%.200s\" is not a command; did you mean \"%s\"?", word, meant);
    return fail(failure, EINVAL, "\"%.200s\" is not a command; see \"weir --help\"", word);
}

static int run_command(int argc, char **argv, struct failure *failure)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[0], commands[i]->name) == 0)
            return commands[i]->run(argc, argv, failure);
    return refuse_command(argv[0], failure);
}

static bool asks_for_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static int dispatch(int argc, char **argv, struct failure *failure)
{
    const char *word = argv[0];
    if (asks_for_help(word) && argc > 1 && !asks_for_help(argv[1])) {
        char option[] = "--help";
        return run_command(2, (char *[]){argv[1], option, NULL}, failure);
    }
    if (asks_for_help(word)) {
        print_help(stdout);
        return HELP_SHOWN;
    }
    if (strcmp(word, "--version") == 0) {
        puts("weir " WEIR_VERSION);
        return 0;
    }
    return run_command(argc, argv, failure);
}

/*
 * Opens /dev/null on any standard descriptor that is closed. Otherwise a store could be opened as descriptor 1 or 2,
 * and have messages written into it.
 */
static void fill_standard_descriptors(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

int main(int argc, char **argv)
{
    fill_standard_descriptors();
    if (argc == 2 && strcmp(argv[0], WORKER_FREEZER_NAME) == 0)
        return worker_run_freezer(argv[1]);
    (void)setlocale(LC_CTYPE, "");
    if (server_is_to_take_over(argc, argv))
        server_take_over(argc, argv);
    struct failure failure;
    bool mounts = strcmp(program_invocation_short_name, "mount.weir") == 0;
    bool unmounts = strcmp(program_invocation_short_name, "umount.weir") == 0;
    int result;
    if (mounts) {
        result = mount_helper_mount(argc, argv, &failure);
    } else if (unmounts) {
        result = mount_helper_unmount(argc, argv, &failure);
    } else if (argc >= 2) {
        result = dispatch(argc - 1, argv + 1, &failure);
    } else {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (result >= 0 && (fflush(stdout) != 0 || ferror(stdout)))
        result = fail(&failure, EIO, "cannot write the output: %s", strerror(errno));
    if (result >= 0)
        return EXIT_SUCCESS;
    log_line("%s", failure.text);
    if (mounts || unmounts)
        return mount_helper_exit_status(result);
    return result == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
}
