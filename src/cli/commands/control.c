#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"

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
    struct client client;
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    if (error)
        return error;
    struct disk_name name;
    int running = attached_resolve_stop(arguments.operands[0], force, &name, failure);
    if (running <= 0)
        return running;
    error = client_open(&client, name.text, failure);
    if (error)
        return error;

    error = force ? force_stop(&client, failure) : stop_when_written(&client, failure);
    client_close(&client);
    return error;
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
