/* The commands that change a running server: set and reload. */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"
#include "cli/commands/internal.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

/*
 * The server parses the values again, since a percentage is of its own limit. Here, a mistake is found as wrong usage.
 */
static int take_option(void *options, const char *name, const char *value, struct failure *failure)
{
    struct settings settings = {0};
    int error = settings_add_disk(&settings, failure);
    if (!error)
        error = settings_set(&settings, name, value, failure);
    settings_free(&settings);
    if (!error && json_object_set_new(options, name, json_string(value)) < 0)
        return fail_out_of_memory(failure);
    return error;
}

int change_settings(const char *target, json_t *options, struct failure *failure)
{
    struct client *client;
    int error = client_open(target, &client, failure);
    if (error)
        return error;
    json_t *reply;
    error = client_await_request(client, json_pack("{ss sO}", "command", "set", "options", options), &reply, failure);
    if (!error && json_object_get(reply, "trouble"))
        error = fail(failure, EIO, "%s", report_text(reply, "trouble"));
    json_decref(reply);
    client_close(client);
    return error;
}

static int run_set(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {
        {"size", "SIZE", "grow the disk, and its device and file system"},
        {"memory", "SIZE", "the most data that its server holds in RAM"},
        {"delay", "TIME", "the age at which data is written"},
        {"max-rate", "SIZE", "cap background writing, a second, for each store; or off"},
        {"store-timeout", "TIME", "how long a store may fail before requests do"},
    };
    json_t *options = json_object();
    struct arguments arguments = {&command_set, flags, COUNT_OF(flags), take_option, .context = options};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    if (!error && json_object_size(options) == 0)
        error = fail(failure, EINVAL, "nothing to set; give an option, as in \"weir set weir0 --memory 2G\"");
    if (!error)
        error = change_settings(arguments.operands[0], options, failure);
    json_decref(options);
    return error;
}

const struct command command_set = {
    .name = "set",
    .synopsis = "NAME|DIR|DEVICE [options]",
    .summary = "change a disk's size, memory or pace while it runs",
    .examples = "  weir set db --memory 8G\n"
                "  weir set /mnt/build --size 32G\n",
    .details = "Clients carry on meanwhile. A change that is refused changes nothing. One that\n"
               "is made lasts until the disk stops, or until its config file is reloaded; but\n"
               "a file that has grown stays so.\n",
    .run = run_set,
};

/* Each is tried, whatever becomes of the others. The last failure is reported. */
static int stop_leavers(const json_t *names, struct failure *failure)
{
    int error = 0;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        struct failure cause;
        int result = act_on_disk(name, stop_when_written, &cause);
        if (result == 0)
            printf("Stopped %s.\n", name);
        else if (result != -ENOENT)
            error = fail(failure, EIO, "the rest of the file is in force, but \"%s\" runs on: %s", name, cause.text);
    }
    return error;
}

static int reload(const struct client *client, struct failure *failure)
{
    json_t *reply, *name;
    int error = client_await_reply(client, "reload", &reply, failure);
    if (error)
        return error;
    size_t index;
    json_array_foreach (json_object_get(reply, "started"), index, name)
        printf("Started %s.\n", json_string_value(name));
    json_array_foreach (json_object_get(reply, "left_running"), index, name)
        log_line("\"%s\" has left the file, but runs on, since what it holds would end with it; run \"weir stop %s\"",
                 json_string_value(name), json_string_value(name));
    /* If a new disk did not start, those that it may have been meant to replace are kept. */
    if (json_object_get(reply, "trouble"))
        error = fail(failure, EIO, "%s", report_text(reply, "trouble"));
    else
        error = stop_leavers(json_object_get(reply, "leaving"), failure);
    json_decref(reply);
    return error;
}

/* Finds a disk of the server that was started with this file. */
static int find_reader(const char *path, const struct stat *wanted, struct disk_name *name, struct failure *failure)
{
    json_t *statuses, *status;
    int error = client_survey(&statuses, failure);
    if (error)
        return error;
    error = fail(failure, ENOENT, "no running server was started with --config %.500s; see \"weir list\"", path);
    size_t index;
    json_array_foreach (statuses, index, status) {
        struct stat file;
        if (stat(report_text(status, "config_file"), &file) == 0 && file.st_dev == wanted->st_dev &&
            file.st_ino == wanted->st_ino) {
            (void)snprintf(name->text, sizeof name->text, "%s", report_text(status, "name"));
            error = 0;
        } else if (error && json_object_get(status, "worker_pid") && !json_object_get(status, "upgrades")) {
            error = fail(failure, ENOTSUP,
                         "no server that can reload was started with --config %.500s; that of \"%s\" is of a version "
                         "that cannot, so stop it and start it again if the file is its own",
                         path, report_text(status, "name"));
        }
    }
    json_decref(statuses);
    return error;
}

static int run_reload(int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_reload};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    if (error)
        return error;
    const char *target = arguments.operands[0];
    struct stat file;
    struct disk_name name;
    if (!strchr(target, '/') || stat(target, &file) < 0 || !S_ISREG(file.st_mode))
        return act_on_disk(target, reload, failure);
    error = find_reader(target, &file, &name, failure);
    return error ? error : act_on_disk(name.text, reload, failure);
}

const struct command command_reload = {
    .name = "reload",
    .synopsis = "NAME|FILE",
    .summary = "read the config file of a disk's server again",
    .examples = "  weir reload db\n"
                "  weir reload /etc/weir/main.conf\n",
    .details = "Starts the disks that are new in the file, applies changed settings, and drains\n"
               "and stops the disks that have left it. A memory disk or an overlay that has left\n"
               "it is named, and runs on. A mistake in the file changes nothing.\n",
    .run = run_reload,
};
