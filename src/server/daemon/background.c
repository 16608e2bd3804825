/* Detaches a server from the command that starts it, gives it a log, and tells that command how the start went. */
#include "server/daemon/internal.h"

#include "base/base.h"
#include "store/stack/stack.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libmount.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-journal.h>
#include <unistd.h>

/* A report goes through a pipe. It consists of this, and then the text for the command's standard output. */
struct start_result {
    int error;
    struct failure failure;
};

static int await_report(int fd, struct failure *failure)
{
    FILE *report = fdopen(fd, "r");
    if (!report) {
        close(fd);
        return fail_out_of_memory(failure);
    }
    struct start_result result;
    if (fread(&result, sizeof result, 1, report) == 1) {
        for (int byte; (byte = getc(report)) != EOF;)
            (void)putchar(byte);
    } else {
        result.error = fail(&result.failure, EIO, "the server died before it was ready; see the system's log");
    }
    (void)fclose(report);
    *failure = result.failure;
    return result.error;
}

static void silence(int fd)
{
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (nothing < 0)
        return;
    dup2(nothing, fd);
    close(nothing);
}

void daemon_close_descriptors(descriptor_test *is_kept, const void *context)
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) { /* NOLINT(concurrency-mt-unsafe): the stream is private */
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(folder) && !is_kept(fd, context))
            close(fd);
    }
    closedir(folder);
}

/* Whether a path or a URI goes through /dev/fd/FD or /proc/self/fd/FD. */
static bool names_descriptor(const char *text, int fd)
{
    static const char marker[] = "/fd/";
    for (const char *at = text; at && (at = strstr(at, marker)); at++)
        if (strtol(at + strlen(marker), NULL, 10) == fd)
            return true;
    return false;
}

/* The file of --config is not checked, because it has been read by now. */
static bool settings_name_descriptor(const struct settings *settings, int fd)
{
    bool is_named = names_descriptor(settings->socket_path, fd) || names_descriptor(settings->tls_psk_path, fd) ||
                    names_descriptor(settings->tls_certificates_path, fd);
    for (unsigned i = 0; i < settings->disk_count; i++) {
        const struct disk_settings *disk = &settings->disks[i];
        is_named |= names_descriptor(disk->journal, fd) || names_descriptor(disk->spill_path, fd) ||
                    names_descriptor(disk->vhost_user_path, fd) || names_descriptor(disk->read_cache, fd) ||
                    names_descriptor(disk->write_log, fd);
        for (unsigned store = 0; store < disk->store_count; store++)
            is_named |= names_descriptor(disk->stores[store], fd);
    }
    return is_named;
}

/*
 * Weir opens its own descriptors with O_CLOEXEC, and one that was inherited through exec cannot have that flag. The
 * sockets of LISTEN_FDS are not kept: LISTEN_PID names the command, so the server would never accept on them.
 */
static bool is_kept_by_server(int fd, const void *settings)
{
    return (fcntl(fd, F_GETFD) & FD_CLOEXEC) || settings_name_descriptor(settings, fd);
}

/*
 * autofs makes every process that touches its mount point wait for the mount, or for the unmount, except those of the
 * automounter's process group. Returns whether this process is in that group, for this folder or one above it.
 */
static bool is_in_automounters_group(const char *directory)
{
    char option[32];
    (void)snprintf(option, sizeof option, "pgrp=%d", getpgrp());
    struct libmnt_table *table = mnt_new_table_from_file("/proc/self/mountinfo");
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
    struct libmnt_fs *mount;
    bool found = false;
    while (table && iterator && !found && mnt_table_next_fs(table, iterator, &mount) == 0) {
        const char *target = mnt_fs_get_target(mount);
        size_t length = strlen(target);
        found = mnt_fs_match_fstype(mount, "autofs") && mnt_fs_match_options(mount, option) &&
                strncmp(directory, target, length) == 0 && (!directory[length] || directory[length] == '/');
    }
    mnt_free_iter(iterator);
    mnt_unref_table(table);
    return found;
}

static void leave_command(const struct settings *settings)
{
    daemon_close_descriptors(is_kept_by_server, settings);
    const char *directory = settings->device ? settings->device->directory : NULL;
    if (!directory || !is_in_automounters_group(directory))
        setsid();
    silence(STDIN_FILENO);
    silence(STDOUT_FILENO);
}

int daemon_fork(const struct settings *settings, int *report_fd, struct failure *failure)
{
    int ends[2];
    *report_fd = -1;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail(failure, errno, "cannot make a pipe: %s", strerror(errno));
    (void)fflush(stdout);
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[0]);
        *report_fd = ends[1];
        leave_command(settings);
        return 0;
    }
    int code = errno;
    close(ends[1]);
    if (pid > 0)
        return await_report(ends[0], failure);
    close(ends[0]);
    return fail(failure, code, "cannot start a process: %s", strerror(code));
}

static bool log_to(int fd)
{
    if (fd < 0)
        return false;
    dup2(fd, STDERR_FILENO);
    close(fd);
    return true;
}

bool daemon_log_to_journal(void)
{
    silence(STDIN_FILENO);
    silence(STDOUT_FILENO);
    silence(STDERR_FILENO); /* in case no log opens */
    return sd_booted() > 0 && log_to(sd_journal_stream_fd("weir", LOG_WARNING, false));
}

struct run_path daemon_open_log(const struct run_folder *folder, const char *name)
{
    if (daemon_log_to_journal())
        return (struct run_path){""};
    struct run_path path = run_folder_path(folder, name, ".log");
    (void)log_to(open(path.text, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600));
    return path;
}

void daemon_close_log(const struct run_path *path)
{
    FILE *log = fopen(path->text, "re");
    if (!log)
        return;
    char line[PIPE_BUF + 1];
    bool has_warning = false;
    while (!has_warning && fgets(line, sizeof line, log))
        has_warning = strstr(line, ": " LOG_WARNING_MARK) != NULL;
    (void)fclose(log);
    if (!has_warning)
        unlink(path->text);
}

bool daemon_has_remote_store(const struct settings *settings)
{
    for (unsigned i = 0; i < settings->disk_count; i++) {
        const struct disk_settings *disk = &settings->disks[i];
        const char *const others[] = {disk->journal, disk->read_cache, disk->write_log};
        for (size_t other = 0; other < COUNT_OF(others); other++)
            if (others[other] && !source_path_of(others[other]))
                return true;
        for (unsigned store = 0; store < disk->store_count; store++)
            if (!source_path_of(disk->stores[store]))
                return true;
    }
    return false;
}

void daemon_leave_folder(const struct settings *settings, const struct run_folder *folder)
{
    if (folder->path[0] != '/' || daemon_has_remote_store(settings))
        return;
    if (chdir("/") < 0)
        log_line("cannot leave the current folder, so it stays busy: %s", strerror(errno));
}

static FILE *begin_report(int *report_fd, const struct start_result *result)
{
    FILE *report = fdopen(*report_fd, "w");
    if (report)
        (void)fwrite(result, sizeof *result, 1, report);
    else
        close(*report_fd);
    *report_fd = -1;
    return report;
}

FILE *daemon_report_begin(int *report_fd)
{
    ASSERT(*report_fd >= 0);
    return begin_report(report_fd, &(struct start_result){0});
}

bool daemon_report_end(FILE *report)
{
    return report && fclose(report) == 0;
}

void daemon_report_failure(int *report_fd, int error, const struct failure *failure)
{
    if (*report_fd >= 0)
        (void)daemon_report_end(begin_report(report_fd, &(struct start_result){error, *failure}));
}
