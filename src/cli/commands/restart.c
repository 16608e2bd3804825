#include "cli/client/client.h"

#include <errno.h>

static int restart(const struct client *client, struct failure *failure)
{
    json_t *status;
    int error = client_await_reply(client, "restart", &status, failure);
    if (!error && !json_object_get(status, "worker_pid"))
        error = fail(failure, EIO, "\"%s\" has no worker: %.700s; it keeps its data and tries again", client->name.text,
                     report_text(status, "trouble"));
    json_decref(status);
    return error;
}

static int run_restart(int argc, char **argv, struct failure *failure)
{
    return client_run(&command_restart, argc, argv, restart, failure);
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
