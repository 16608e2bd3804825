#include "cli/arguments.h"
#include "cli/client.h"

static int run_sync(int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_sync};
    struct client client;
    int error = arguments_parse(&arguments, argc, argv, failure);
    if (!error)
        error = arguments_expect_names(&arguments, 1, 1, failure);
    if (!error)
        error = client_open(&client, arguments.operands[0], failure);
    if (error)
        return error;
    error = client_await(&client, "sync", failure);
    client_close(&client);
    return error;
}

const struct command command_sync = {
    .name = "sync",
    .synopsis = "NAME",
    .summary = "wait until all that was written is durable",
    .examples = "  weir sync weir0\n",
    .details = "Returns once everything that was written before it began is durable in the\n"
               "disk's store. The disk keeps serving meanwhile.\n",
    .run = run_sync,
};
