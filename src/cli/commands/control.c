/* The commands that act on a running disk: sync, stop and restart. */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

typedef int disk_action(const struct client *client, struct failure *failure);

static int act_on_disk(const char *target, disk_action *act, struct failure *failure)
{
    struct client *client;
    int error = client_open(target, &client, failure);
    if (error)
        return error;
    error = act(client, failure);
    client_close(client);
    return error;
}

/* The whole of a command that takes one disk and no options. */
static int run_on_disk(const struct command *command, int argc, char **argv, disk_action *act, struct failure *failure)
{
    struct arguments arguments = {.command = command};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    return error ? error : act_on_disk(arguments.operands[0], act, failure);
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
    return run_on_disk(&command_sync, argc, argv, make_durable, failure);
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

static int take_force(void *force, const char *name, const char *value, struct failure *failure)
{
    (void)name;
    (void)value;
    (void)failure;
    *(bool *)force = true;
    return 0;
}

static int stop_when_written(const struct client *client, struct failure *failure)
{
    int error = client_await(client, "stop", failure);
    return error ? error : client_await_release(client, failure);
}

static int run_stop(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {{"force", NULL, "stop at once, and discard what is not yet written"}};
    bool force = false;
    struct arguments arguments = {&command_stop, flags, COUNT_OF(flags), take_force, .context = &force};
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

static int run_restart(int argc, char **argv, struct failure *failure)
{
    return run_on_disk(&command_restart, argc, argv, restart, failure);
}

const struct command command_restart = {
    .name = "restart",
    .synopsis = "NAME",
    .summary = "put a new worker under a live disk",
    .examples = "  weir restart weir0\n",
    .details = "Replaces the process that serves the disk, and its server's other disks, and\n"
               "returns once the new one serves. Nothing is lost, and nothing has to be written\n"
               "first. Mounts carry on; NBD clients must reconnect.\n",
    .run = run_restart,
};
