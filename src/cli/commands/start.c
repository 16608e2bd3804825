/* The commands that open stores: serve, attach and mount, which start a disk, and recover, which only replays. */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/attach/attach.h"
#include "runtime/runtime.h"
#include "server/server.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

_Static_assert((int)SETTINGS_MAX <= (int)FLAGS_MAX, "every setting is a flag");

static int take_setting(void *settings, const char *name, const char *value, struct failure *failure)
{
    return settings_set(settings, name, value, failure);
}

static int read_serve_settings(struct settings *settings, int argc, char **argv, struct failure *failure)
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
    return error ? error : runtime_finish_settings(settings, failure);
}

static int run_serve(int argc, char **argv, struct failure *failure)
{
    struct settings settings = {0};
    int error = read_serve_settings(&settings, argc, argv, failure);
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
               "a file, a block device or qcow2:FILE; with none, --size makes a memory disk.\n"
               "Ctrl-C or SIGTERM stops it once everything is durable. Sizes take K, M, G or T.\n",
    .run = run_serve,
};

static int run_attach(int argc, char **argv, struct failure *failure)
{
    return attach_request_run(&command_attach, false, argc, argv, failure);
}

const struct command command_attach = {
    .name = "attach",
    .synopsis = "[STORE...] [options]",
    .summary = "make a block device of a memory disk or a cached store",
    .examples = "  weir attach --size 1G                 a RAM disk\n"
                "  weir attach /dev/sdb --memory 2G      a write-back cache before a slow disk\n",
    .details = "Runs in the background, and prints the block device once it works. It needs\n"
               "root. \"weir stop\" takes the device or the disk's name.\n",
    .run = run_attach,
};

static int run_mount(int argc, char **argv, struct failure *failure)
{
    return attach_request_run(&command_mount, true, argc, argv, failure);
}

const struct command command_mount = {
    .name = "mount",
    .synopsis = "[STORE...] [options] DIR",
    .summary = "attach a disk, format it if it is new, and mount it",
    .examples = "  weir mount --size 8G /mnt/scratch             a file system in RAM\n"
                "  weir mount /dev/sdb --memory 2G /mnt/data     a slow disk, cached\n",
    .details = "Runs in the background, and prints the block device once it is mounted. Only a\n"
               "memory disk or a file that it has just created is formatted without --mkfs. If\n"
               "a step fails, the earlier ones are undone. It needs root. End it with\n"
               "\"weir stop DIR\".\n",
    .run = run_mount,
};

static const struct flag recover_flags[] = {
    {"journal", "STORE", "default: STORE.weir-journal"},
    {"write-log", "STORE", "the write log that the disk last ran with"},
    {"force", NULL, "go on although the journal or log is lost, is another disk's, or is older than the store"},
};

static int take_recover_flag(void *context, const char *name, const char *value, struct failure *failure)
{
    struct settings *settings = context;
    if (strcmp(name, "force") != 0)
        return settings_set(settings, name, value, failure);
    settings->disks->forces_recovery = true;
    return 0;
}

static int read_recover_settings(struct settings *settings, int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_recover,
                                  .flags = recover_flags,
                                  .flag_count = COUNT_OF(recover_flags),
                                  .take_flag = take_recover_flag,
                                  .context = settings};
    int error = settings_add_disk(settings, failure);
    if (!error)
        error = arguments_parse(&arguments, argc, argv, failure);
    if (!error && !arguments.operand_count)
        return fail(failure, EINVAL, "nothing to recover; name the disk's stores, as in \"weir recover disk.img\"");
    for (int i = 0; i < arguments.operand_count && !error; i++)
        error = settings_set(settings, "store", arguments.operands[i], failure);
    return error;
}

static int recover(struct disk_settings *settings, struct failure *failure)
{
    struct resources *resources;
    settings->must_exist = true;
    int error = resources_create(settings, DISK_MIN_MEMORY_BYTES, &resources, failure);
    struct recovery_report report = error ? (struct recovery_report){0} : resources_recovery_report(resources);
    resources_destroy(resources, false);
    if (error)
        return error;
    if (report.replayed)
        printf("Replayed %s of data and %s of zeroes.\n", units_format_size(report.data_bytes).text,
               units_format_size(report.zeroed_bytes).text);
    else
        puts("There was nothing to replay.");
    return 0;
}

static int run_recover(int argc, char **argv, struct failure *failure)
{
    struct settings settings = {0};
    int error = read_recover_settings(&settings, argc, argv, failure);
    if (!error)
        error = recover(settings.disks, failure);
    settings_free(&settings);
    return error;
}

const struct command command_recover = {
    .name = "recover",
    .synopsis = "STORE... [options]",
    .summary = "replay a journal or a write log without serving",
    .examples = "  weir recover disk.img                              from disk.img.weir-journal\n"
                "  weir recover /dev/sdb --journal /var/sdb.journal\n"
                "  weir recover /dev/sdb --write-log /dev/nvme0n1p1\n",
    .details = "After a crash under --durability deferred or --write-log, makes the store a\n"
               "plain raw image that other programs can use. Starting the disk does the same.\n"
               "It is safe to interrupt and to repeat.\n",
    .run = run_recover,
};
