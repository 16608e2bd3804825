/* What mount(8) and umount(8) run for the file system type "weir". Both are links to this program. */
#include "cli/commands/commands.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/client/client.h"
#include "cli/commands/internal.h"
#include "runtime/runtime.h"
#include "store/stack/stack.h"

#include <errno.h>
#include <fcntl.h>
#include <libmount.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* libmount notes this beside the mount, and umount(8) then runs umount.weir. */
#define UNMOUNT_OPTION "helper=weir"

struct helper_call {
    struct mount_line line;
    const char *directory;
    const char *type, *mount_namespace; /* NULL if not given */
    char *options;                      /* every -o, joined */
    bool fake, verbose;
};

/* mount(8) passes the path of a namespace's file, and people pass a process id. */
static int enter_namespace(const char *name, struct failure *failure)
{
    char path[PATH_MAX];
    if (name[strspn(name, "0123456789")] == '\0')
        (void)snprintf(path, sizeof path, "/proc/%s/ns/mnt", name);
    else
        (void)snprintf(path, sizeof path, "%s", name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int error = 0;
    if (fd < 0 || unshare(CLONE_FS) < 0 || setns(fd, CLONE_NEWNS) < 0)
        error = fail(failure, EIO, "-N: cannot enter the mount namespace %.500s: %s", path, strerror(errno));
    if (fd >= 0)
        close(fd);
    return error;
}

/* The subtype, as in "weir.xfs", is the file system. */
static int take_type(struct attach_request *request, const char *type, struct failure *failure)
{
    if (strncmp(type, "weir.", strlen("weir.")) == 0)
        return attach_request_set(request, "fs", type + strlen("weir."), failure);
    if (strcmp(type, "weir") != 0)
        return fail(failure, EINVAL, "-t: \"%.200s\" is not Weir's type; give weir, weir.ext4 or weir.xfs", type);
    return 0;
}

static bool is_same_store(const char *one, const char *other)
{
    struct stat first, second;
    return strcmp(one, other) == 0 || (stat(one, &first) == 0 && stat(other, &second) == 0 &&
                                       first.st_dev == second.st_dev && first.st_ino == second.st_ino);
}

/* An overlay or a clone is neither its base nor a memory disk, though it has the data of one or the other. */
static bool is_same_disk(const struct disk_settings *wanted, const json_t *status)
{
    const char *base = report_text(status, "derives_from");
    if (wanted->overlay)
        return is_same_store(wanted->stores[0], base);
    if (*base)
        return false;
    if (wanted->store_count == 0)
        return !report_is_durable(status);
    const char *store = report_text(json_array_get(json_object_get(status, "stores"), 0), "name");
    return is_same_store(wanted->stores[0], store);
}

/*
 * Succeeds if the disk that is already mounted is the one that the line asks for. `mount -a` runs such a line again,
 * because the table of mounts shows another source and type than fstab does.
 */
static int expect_done(const struct attach_request *request, const struct attachment *running, struct failure *failure)
{
    const char *name = running->name.text;
    json_t *status;
    int error = client_status_of(name, &status, failure);
    if (error)
        return error;
    bool is_same = is_same_disk(&request->settings.disks[0], status);
    json_decref(status);
    if (!is_same)
        return fail(failure, EBUSY, "cannot mount on %s: another disk, \"%s\", is mounted there; unmount that first",
                    request->directory, name);
    if (running->partition != request->device.partition)
        return fail(failure, EBUSY, "cannot mount on %s: another part of \"%s\" is mounted there; unmount that first",
                    request->directory, name);
    return 0;
}

/* mount(8) repeats the options of fstab in a remount, so only one that the disk did not start with is a change. */
static int expect_same_disk(const struct attach_request *request, const struct attachment *running,
                            struct failure *failure)
{
    const char *wanted = request->device.disk_options;
    if (!running->disk_options[0] && wanted[1]) {
        log_line("an older Weir started \"%s\", so its own options were not compared, and stay as they were",
                 running->name.text);
        return 0;
    }
    for (const char *entry = wanted, *end; (end = strchr(entry + 1, '\n')); entry = end)
        if (strncmp(entry, "\nsize=", strlen("\nsize=")) != 0 &&
            !memmem(running->disk_options, strlen(running->disk_options), entry, (size_t)(end + 1 - entry)))
            return fail(failure, ENOTSUP,
                        "cannot remount %s: its %.*s cannot change while the disk runs; unmount it and mount it again",
                        request->directory, (int)strcspn(entry + 1, "="), entry + 1);
    return 0;
}

/* The size that the disk started with is still in fstab after it has grown, so that one asks for nothing. */
static int grow_if_asked(const struct attach_request *request, const struct attachment *running,
                         struct failure *failure)
{
    uintmax_t size_bytes = request->settings.disks[0].size_bytes;
    char text[48];
    (void)snprintf(text, sizeof text, "\nsize=%ju\n", size_bytes);
    if (!size_bytes || !running->disk_options[0] || strstr(running->disk_options, text))
        return 0;
    (void)snprintf(text, sizeof text, "%juB", size_bytes);
    json_t *options = json_pack("{ss}", "size", text);
    int error = options ? change_settings(running->name.text, options, failure) : fail_out_of_memory(failure);
    json_decref(options);
    return error;
}

static int remount(struct attach_request *request, const struct helper_call *call, struct attachment *running,
                   struct failure *failure)
{
    /* Without a line in fstab, mount(8) passes what the table of mounts shows, and that has Weir's own "discard". */
    bool is_from_table = strcmp(call->line.source, attachment_filesystem_device(running).text) == 0;
    if (!is_from_table && !mount_line_is_memory(&call->line) && mounting_options_discard(request->device.options))
        attach_request_note(request, "discard", "true");
    int error = expect_same_disk(request, running, failure);
    if (error || call->fake)
        return error;
    memcpy(running->directory, request->directory, sizeof running->directory);
    memcpy(running->options, request->device.options, sizeof request->device.options);
    /* A file system can grow only while it is writable. */
    bool grows_first = mounting_options_are_read_only(running->options);
    error = grows_first ? grow_if_asked(request, running, failure) : 0;
    if (!error)
        error = mounting_mount(running, failure);
    return error || grows_first ? error : grow_if_asked(request, running, failure);
}

/* nofail excuses a store that is absent, and no other failure. With a size, a file would be created instead. */
static bool is_excused(const struct attach_request *request, const struct helper_call *call)
{
    const char *store = call->line.source, *path = source_path_of(store);
    if (!mount_line_has(&call->line, "nofail") || mount_line_is_memory(&call->line) || !path)
        return false;
    bool would_create =
        request->settings.disks[0].size_bytes && source_is_path(store) && strncmp(store, "/dev/", strlen("/dev/")) != 0;
    return !would_create && access(path, F_OK) < 0 && errno == ENOENT;
}

static int carry_out(struct attach_request *request, const struct helper_call *call, struct failure *failure)
{
    struct run_folder folder;
    int error = run_folder_find(&folder, false, failure);
    if (error)
        return error;
    struct attached found;
    bool mounted = attached_find_mounted(&folder, request->directory, &found) && !found.abandoned;
    if (mount_line_has(&call->line, "remount")) {
        if (!mounted)
            return fail(failure, ENOENT, "cannot remount %s: no disk is mounted there", request->directory);
        return remount(request, call, &found.record, failure);
    }

    error = mount_line_take_source(&call->line, request, failure);
    if (error)
        return error;
    if (mounted) {
        request->settings.is_rehearsal = true;
        error = runtime_finish_settings(&request->settings, failure);
        return error ? error : expect_done(request, &found.record, failure);
    }
    if (is_excused(request, call)) {
        log_line("%s does not exist, so nothing is mounted on %s (nofail)", call->line.source, request->directory);
        return 0;
    }
    return call->fake ? attach_request_check(request, failure) : attach_request_start(request, failure);
}

/*
 * -n is accepted and ignored: /etc/mtab is never written, and UNMOUNT_OPTION must be recorded in any case, or an
 * unmount would not drain the disk.
 */
static int read_call(struct helper_call *call, int argc, char **argv, struct failure *failure)
{
    int letter;
    while ((letter = getopt(argc, argv, ":sfnvo:t:N:")) != -1 && letter != '?' && letter != ':') {
        call->line.sloppy |= letter == 's';
        call->fake |= letter == 'f';
        call->verbose |= letter == 'v';
        if (letter == 't')
            call->type = optarg;
        if (letter == 'N')
            call->mount_namespace = optarg;
        if (letter == 'o' && mnt_optstr_append_option(&call->options, optarg, NULL) < 0)
            return fail_out_of_memory(failure);
    }
    if (letter != -1 || argc - optind != 2)
        return fail(failure, EINVAL,
                    "usage: mount.weir STORE|tmpfs|none DIR [-sfnv] [-N NAMESPACE] [-o OPTION,...] [-t TYPE]");
    call->line.source = argv[optind];
    call->line.options = call->options ? call->options : "";
    call->directory = argv[optind + 1];
    return 0;
}

int mount_helper_mount(int argc, char **argv, struct failure *failure)
{
    struct helper_call call = {.line = {.source = "", .options = ""}, .directory = ""};
    struct attach_request request = {0};
    int error = attach_request_init(&request, failure);
    if (!error)
        error = read_call(&call, argc, argv, failure);
    request.device.quiet = !call.verbose;
    if (!error && call.mount_namespace)
        error = enter_namespace(call.mount_namespace, failure);
    if (!error)
        error = attach_request_set_directory(&request, call.directory, failure);
    if (!error && call.type)
        error = take_type(&request, call.type, failure);
    if (!error)
        error = mount_line_take_options(&call.line, &request, failure);
    if (!error && !mount_line_has(&call.line, "helper"))
        error = attach_request_set(&request, "options", UNMOUNT_OPTION, failure);
    if (!error)
        error = carry_out(&request, &call, failure);
    settings_free(&request.settings);
    free(call.options);
    return error;
}

static int run_on(const struct command *command, char *target, struct failure *failure)
{
    char end_of_options[] = "--";
    char *words[] = {(char *)command->name, end_of_options, target, NULL};
    optind = 0;
    return command->run(3, words, failure);
}

/* For umount -r, after the stop was refused. If this fails too, the refusal of the stop is what is reported. */
static bool turn_read_only(char *target)
{
    struct run_folder folder;
    struct attached found;
    struct failure ignored;
    if (run_folder_find(&folder, false, &ignored) < 0 || !attached_find_by_path(&folder, target, &found) ||
        !mounting_is_at(&found.record, found.record.directory))
        return false;
    return mounting_mount_with(&found.record, "remount,ro", &ignored) == 0 &&
           run_on(&command_sync, found.record.name.text, &ignored) == 0;
}

/* Neither -f nor -l means "discard my data", so neither becomes --force. */
int mount_helper_unmount(int argc, char **argv, struct failure *failure)
{
    const char *mount_namespace = NULL;
    bool falls_back = false, verbose = false;
    int letter;
    while ((letter = getopt(argc, argv, ":flnrvt:N:")) != -1 && letter != '?' && letter != ':') {
        falls_back |= letter == 'r';
        verbose |= letter == 'v';
        if (letter == 'N')
            mount_namespace = optarg;
    }
    if (letter != -1 || argc - optind != 1)
        return fail(failure, EINVAL, "usage: umount.weir DIR|DEVICE [-flnrv] [-N NAMESPACE] [-t TYPE]");
    char *target = argv[optind];
    int error = mount_namespace ? enter_namespace(mount_namespace, failure) : 0;
    if (error)
        return error;

    error = run_on(&command_stop, target, failure);
    if (error < 0 && falls_back && turn_read_only(target)) {
        log_line("%s is busy, so it was remounted read-only, and all of it is durable", target);
        return 0;
    }
    if (!error && verbose)
        printf("%s unmounted\n", target);
    return error;
}

int mount_helper_exit_status(int error)
{
    return error == -EINVAL || error == -EPERM ? MNT_EX_USAGE : MNT_EX_FAIL;
}
