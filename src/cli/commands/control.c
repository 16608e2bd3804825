/* The commands that act on a running disk: sync, stop and restart. */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/arguments/arguments.h"
#include "cli/commands/internal.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

int act_on_disk(const char *target, disk_action *act, struct failure *failure)
{
    struct client *client;
    int error = client_open(target, &client, failure);
    if (error)
        return error;
    error = act(client, failure);
    client_close(client);
    return error;
}

struct kernel_sync {
    const char *device;
    struct failure *failure;
    int error;
};

static void *run_kernel_sync(void *argument)
{
    struct kernel_sync *work = argument;
    work->error = mounting_sync(work->device, work->failure);
    return NULL;
}

static bool ends_soon(pthread_t thread)
{
    const struct timespec due = clock_join_deadline(PROGRESS_INTERVAL_NS);
    return pthread_timedjoin_np(thread, NULL, &due) != ETIMEDOUT;
}

/*
 * Writes out what the kernel holds for the device. That ends with a flush, and so may be most of the wait. It runs on a
 * thread so that this one can show progress.
 */
static int sync_kernel(const struct client *client, const char *device, struct failure *failure)
{
    struct kernel_sync work = {device, failure, 0};
    pthread_t thread;
    int code = pthread_create(&thread, NULL, run_kernel_sync, &work);
    if (code)
        return fail(failure, EIO, "cannot start a thread: %s", strerror(code));
    struct progress progress = {0};
    while (!ends_soon(thread))
        client_show_progress(client, &progress);
    progress_erase(&progress);
    return work.error;
}

/*
 * The disk is synced before the kernel's caches too. A failing store is then reported by that first sync, and the file
 * system never sees an error.
 */
static int make_durable(const struct client *client, struct failure *failure)
{
    struct attached found;
    int error = client_await(client, "sync", failure);
    if (error || !client_find_device(client, &found))
        return error;
    error = sync_kernel(client, found.record.device, failure);
    return error ? error : client_await(client, "sync", failure);
}

static int run_sync(int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_sync};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    return error ? error : act_on_disk(arguments.operands[0], make_durable, failure);
}

const struct command command_sync = {
    .name = "sync",
    .synopsis = "NAME",
    .summary = "wait until all that was written is durable",
    .examples = "  weir sync weir0\n"
                "  weir sync /mnt/data\n",
    .details = "Returns once everything that was written before it began is durable in the\n"
               "disk's store, with what the kernel still held for its device or mount. The disk\n"
               "keeps serving meanwhile.\n",
    .run = run_sync,
};

static int take_switch(void *is_given, const char *name, const char *value, struct failure *failure)
{
    (void)name;
    (void)value;
    (void)failure;
    *(bool *)is_given = true;
    return 0;
}

int stop_when_written(const struct client *client, struct failure *failure)
{
    int error = client_await(client, "stop", failure);
    return error ? error : client_await_release(client, failure);
}

static int run_stop(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {{"force", NULL, "stop at once, and discard what is not yet written"}};
    bool force = false;
    struct arguments arguments = {&command_stop, flags, COUNT_OF(flags), take_switch, .context = &force};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    if (error)
        return error;
    struct disk_name name;
    int running = attached_resolve_stop(arguments.operands[0], force, &name, failure);
    if (running <= 0)
        return running;
    return act_on_disk(name.text, force ? client_force_stop : stop_when_written, failure);
}

const struct command command_stop = {
    .name = "stop",
    .synopsis = "NAME|DIR|DEVICE [options]",
    .summary = "unmount, write everything out and end a disk",
    .examples = "  weir stop weir0\n"
                "  weir stop /mnt/scratch\n",
    .details = "Returns once everything is durable and the store is free for others. If the\n"
               "store fails, the disk keeps its data and keeps running. A memory disk's\n"
               "contents end with it. A mount or device that is in use is refused. If the\n"
               "server was killed, this clears up its mount and device. With --force, a server\n"
               "that does not answer is killed.\n",
    .run = run_stop,
};

static int restart(const struct client *client, struct failure *failure)
{
    json_t *status;
    int error = client_await_reply(client, "restart", &status, failure);
    if (!error && !json_object_get(status, "worker_pid"))
        error = fail(failure, EIO, "\"%s\" has no worker: %.700s; it keeps its data and tries again",
                     client_name(client), report_text(status, "trouble"));
    json_decref(status);
    return error;
}

static int upgrade(const struct client *client, struct failure *failure)
{
    json_t *status, *reply;
    int error = client_status(client, &status, failure);
    if (error)
        return error;
    const json_t *known = json_object_get(status, "upgrades");
    json_t *request = known ? json_pack("{ss sI}", "command", "upgrade", "upgrades", json_integer_value(known)) : NULL;
    json_decref(status);
    if (!request)
        return fail(failure, ENOTSUP,
                    "cannot upgrade \"%s\": its server is of a version that cannot hand over; it runs on unchanged, so "
                    "stop it and start it again when that suits",
                    client_name(client));
    error = client_await_request(client, request, &reply, failure);
    if (!error && json_is_string(json_object_get(reply, "upgrade_trouble")))
        error = fail(failure, EIO, "cannot upgrade \"%s\": %.900s", client_name(client),
                     report_text(reply, "upgrade_trouble"));
    json_decref(reply);
    return error;
}

static int run_restart(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {{"upgrade", NULL, "go on under the program that is now installed"}};
    bool upgrades = false;
    struct arguments arguments = {&command_restart, flags, COUNT_OF(flags), take_switch, .context = &upgrades};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    return error ? error : act_on_disk(arguments.operands[0], upgrades ? upgrade : restart, failure);
}

const struct command command_restart = {
    .name = "restart",
    .synopsis = "NAME [options]",
    .summary = "put a new worker, or a new version, under a live disk",
    .examples = "  weir restart weir0\n"
                "  weir restart weir0 --upgrade\n",
    .details = "Replaces the process that serves the disk, and its server's other disks, and\n"
               "returns once the new one serves. Nothing is lost, and nothing has to be written\n"
               "first. Mounts carry on; NBD clients must reconnect. With --upgrade, a program\n"
               "that cannot take over leaves the old one serving.\n",
    .run = run_restart,
};
