#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "runtime/runtime.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static const struct flag flags[] = {
    {"journal", "STORE", "default: STORE.weir-journal"},
    {"force", NULL, "go on although the journal is lost, is named for another disk, or is older than the store"},
};

static int take_flag(void *context, const char *name, const char *value, struct failure *failure)
{
    struct settings *settings = context;
    if (strcmp(name, "force") != 0)
        return settings_set(settings, name, value, failure);
    settings->disks->forces_recovery = true;
    return 0;
}

static int read_settings(struct settings *settings, int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_recover,
                                  .flags = flags,
                                  .flag_count = COUNT_OF(flags),
                                  .take_flag = take_flag,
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
    struct resources resources;
    settings->must_exist = true;
    int error = resources_take(&resources, settings, DISK_MIN_MEMORY_BYTES, failure);
    struct recovery_report report = resources.journaling.report;
    resources_release(&resources, false);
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
    int error = read_settings(&settings, argc, argv, failure);
    if (!error)
        error = recover(settings.disks, failure);
    settings_free(&settings);
    return error;
}

const struct command command_recover = {
    .name = "recover",
    .synopsis = "STORE... [options]",
    .summary = "replay a journal without serving",
    .examples = "  weir recover disk.img                              from disk.img.weir-journal\n"
                "  weir recover /dev/sdb --journal /var/sdb.journal\n",
    .details = "After a crash under --durability deferred, makes the store a plain raw image\n"
               "that other programs can use. Starting the disk does the same. It is safe to\n"
               "interrupt and to repeat.\n",
    .run = run_recover,
};
