/*
 * `weir reset`. The worker forgets the changes. The kernel must forget them too, so a mount is taken down first and
 * made again afterwards, and the device is held meanwhile so that nobody else can mount it.
 */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/arguments/arguments.h"
#include "cli/attach/attach.h"
#include "cli/client/client.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* Finds the last value that the disk was started with for this option. Returns false if it was not given. */
static bool find_option(const struct attachment *record, const char *name, char *value, size_t value_bytes)
{
    char key[32];
    (void)snprintf(key, sizeof key, "\n%s=", name);
    const char *last = NULL;
    for (const char *at = record->disk_options; (at = strstr(at, key)); at++)
        last = at + strlen(key);
    if (last)
        (void)snprintf(value, value_bytes, "%.*s", (int)strcspn(last, "\n"), last);
    return last;
}

/* --owner and --mode were changes to the file system, which the reset has undone. */
static int set_up_root_again(const struct attachment *record, struct failure *failure)
{
    static const char *const names[] = {"owner", "mode"};
    struct attach_request request = {0};
    int error = attach_request_init(&request, failure);
    for (size_t i = 0; i < COUNT_OF(names) && !error; i++) {
        char value[2 * LOGIN_NAME_MAX];
        if (find_option(record, names[i], value, sizeof value))
            error = attach_request_set(&request, names[i], value, failure);
    }
    request.device.directory = record->directory;
    if (!error)
        error = filesystem_set_up_root(&request.device, &(struct filesystem_disk){0}, failure);
    settings_free(&request.settings);
    return error;
}

static int refuse(const struct client *client, int error, const struct failure *cause, struct failure *failure)
{
    return fail(failure, -error, "cannot reset \"%s\": %.900s", client_name(client), cause->text);
}

static int reset_under_device(const struct client *client, const char *device, struct failure *failure)
{
    struct failure cause;
    int fd = users_claim_device(device, &cause);
    if (fd < 0)
        return refuse(client, fd, &cause, failure);
    /* The first call leaves the kernel nothing to write afterwards, and the second nothing old to read. */
    page_cache_drop(fd);
    int error = client_await(client, "reset", failure);
    page_cache_drop(fd);
    close(fd);
    return error;
}

/* A mount that an earlier, killed command left unmounted is made again too. */
static int reset_mounted(const struct client *client, const struct attachment *record, struct failure *failure)
{
    char value[8];
    if (find_option(record, "mkfs", value, sizeof value))
        return fail(failure, ENOTSUP,
                    "cannot reset \"%s\": its file system was made by --mkfs, and is itself one of the changes; stop "
                    "it and mount it again",
                    client_name(client));
    struct failure cause, loss = {""}; /* writes that the kernel has lost were to be dropped anyway */
    int unmounted = mounting_unmount(record, false, &loss, &cause);
    if (unmounted < 0)
        return refuse(client, unmounted, &cause, failure);
    int error = reset_under_device(client, record->device, failure);
    /* If the disk has meanwhile been stopped, its device's number may already be another's. */
    if (error && (!unmounted || !driver_device_exists(record)))
        return error;
    int mount_error = mounting_mount(record, &cause);
    if (!mount_error)
        mount_error = set_up_root_again(record, &cause);
    if (mount_error && error)
        log_line("%s", cause.text);
    else if (mount_error)
        return fail(failure, EIO, "\"%s\" was reset, but: %.900s", client_name(client), cause.text);
    return error;
}

static int reset_attached(const struct client *client, const struct attachment *record, struct failure *failure)
{
    if (!rights_allow_devices())
        return fail(failure, EPERM, "cannot reset \"%s\": it has the device %s, so this needs root; run it with sudo",
                    client_name(client), record->device);
    /* Ctrl-C must not leave the folder unmounted. The signals are delivered once they are unblocked. */
    sigset_t interruptions, earlier;
    sigemptyset(&interruptions);
    sigaddset(&interruptions, SIGINT);
    sigaddset(&interruptions, SIGTERM);
    sigaddset(&interruptions, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &interruptions, &earlier);
    int error;
    if (record->directory[0]) {
        error = reset_mounted(client, record, failure);
    } else {
        error = reset_under_device(client, record->device, failure);
        if (!error)
            partitions_read_again(record->device);
    }
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return error;
}

/* The server is asked first, so that nothing is unmounted for a reset that it would refuse. */
static int reset(const struct client *client, struct failure *failure)
{
    struct attached found;
    if (!client_find_device(client, &found))
        return client_await(client, "reset", failure);
    int error = client_await(client, "check-reset", failure);
    return error ? error : reset_attached(client, &found.record, failure);
}

static int run_reset(int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_reset};
    int error = arguments_parse_names(&arguments, argc, argv, 1, 1, failure);
    if (error)
        return error;
    struct client *client;
    error = client_open(arguments.operands[0], &client, failure);
    if (error)
        return error;
    error = reset(client, failure);
    client_close(client);
    return error;
}

const struct command command_reset = {
    .name = "reset",
    .synopsis = "NAME|DIR|DEVICE",
    .summary = "drop the changes of an overlay or a clone",
    .examples = "  weir reset job1\n"
                "  weir reset /mnt/job1\n",
    .details = "The disk then reads as it did when it started. A mount is unmounted and mounted\n"
               "again. A mount or device that is in use is refused, and so is a disk with a\n"
               "virtual machine on its vhost-user socket. NBD clients stay connected.\n",
    .run = run_reset,
};
