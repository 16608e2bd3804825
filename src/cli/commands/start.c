#include "cli/arguments/arguments.h"
#include "server/server.h"

_Static_assert((int)SETTINGS_MAX <= (int)FLAGS_MAX, "every setting is a flag");

static int take_setting(void *settings, const char *name, const char *value, struct failure *failure)
{
    return settings_set(settings, name, value, failure);
}

static int read_settings(struct settings *settings, int argc, char **argv, struct failure *failure)
{
    struct flag flags[SETTINGS_MAX];
    struct arguments arguments = {
        .command = &command_serve, .flags = flags, .take_flag = take_setting, .context = settings};
    for (const struct setting *setting = settings_table; setting->name; setting++)
        flags[arguments.flag_count++] = (struct flag){setting->name, setting->value_name, setting->help};

    int error = settings_add_disk(settings, failure);
    if (!error)
        error = arguments_parse(&arguments, argc, argv, failure);
    for (int i = 0; i < arguments.operand_count && !error; i++)
        error = settings_set(settings, "store", arguments.operands[i], failure);
    return error ? error : settings_finish(settings, failure);
}

static int run_serve(int argc, char **argv, struct failure *failure)
{
    struct settings settings = {0};
    int error = read_settings(&settings, argc, argv, failure);
    if (!error)
        error = server_run(&settings, failure);
    settings_free(&settings);
    return error;
}

const struct command command_serve = {
    .name = "serve",
    .synopsis = "[STORE...] [options]",
    .summary = "serve a memory disk or a cached file over NBD",
    .examples = "  weir serve --size 1G                  a memory disk\n"
                "  weir serve disk.img --memory 256M     a write-back cache before a file\n",
    .details = "Runs in the foreground, and prints the disk's NBD URI once it listens. STORE is\n"
               "a file or a block device; with none, --size makes a memory disk. Ctrl-C or\n"
               "SIGTERM stops it once everything is durable. Sizes take K, M, G or T.\n",
    .run = run_serve,
};
