#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/client/client.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

struct kernel_sync {
    const char *device;
    struct failure *failure;
    int error;
};

static void *run_kernel_sync(void *argument)
{
    struct kernel_sync *job = argument;
    job->error = mounting_sync(job->device, job->failure);
    return NULL;
}

static bool ends_soon(pthread_t thread)
{
    const struct timespec due = clock_join_deadline(PROGRESS_INTERVAL_NS);
    return pthread_timedjoin_np(thread, NULL, &due) != ETIMEDOUT;
}

/* On a thread, since it ends with a flush, and so may be most of the wait that the progress bar is for. */
static int sync_kernel(const struct client *client, const char *device, struct failure *failure)
{
    struct kernel_sync job = {device, failure, 0};
    pthread_t thread;
    int code = pthread_create(&thread, NULL, run_kernel_sync, &job);
    if (code)
        return fail(failure, EIO, "cannot start a thread: %s", strerror(code));
    struct progress progress = {0};
    while (!ends_soon(thread))
        client_show_progress(client, &progress);
    progress_erase(&progress);
    return job.error;
}

/* The disk goes first, so that a failing store is reported from there, and gives the file system no error. */
static int make_durable(const struct client *client, struct failure *failure)
{
    struct attached found;
    int error = client_await(client, "sync", failure);
    if (error || !attached_find_device_of(&client->folder, client->name.text, &found))
        return error;
    error = sync_kernel(client, found.record.device, failure);
    return error ? error : client_await(client, "sync", failure);
}

static int run_sync(int argc, char **argv, struct failure *failure)
{
    return client_run(&command_sync, argc, argv, make_durable, failure);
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
