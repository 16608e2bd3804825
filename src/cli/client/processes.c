#include "cli/client/processes.h"

#include "base/base.h"
#include "runtime/runtime.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* By name, since a stat of just any descriptor could wait for a file system that hangs. */
static bool leads_to_lock_file(int links_fd, const char *number)
{
    char path[PATH_MAX] = "";
    const char *suffix = readlinkat(links_fd, number, path, sizeof path - 1) > 0 ? strrchr(path, '.') : NULL;
    return suffix && strcmp(suffix, LOCK_SUFFIX) == 0;
}

/* The kernel lists a lock under just those descriptors that hold it, so this passes by clients that only watch. */
static bool holds_write_lock(pid_t pid, const char *number)
{
    char path[NAME_MAX + 32], facts[512] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fdinfo/%s", pid, number);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool is_read = read(fd, facts, sizeof facts - 1) > 0;
    close(fd);
    return is_read && strstr(facts, "OFDLCK") && strstr(facts, "WRITE");
}

/* Returns how many disks' names the process holds, or 0 if the wanted lock file is not among them. */
static unsigned count_names(pid_t pid, const struct stat *wanted)
{
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *links = opendir(path);
    if (!links)
        return 0;
    unsigned count = 0;
    bool holds_wanted = false;
    for (const struct dirent *link; (link = readdir(links));) {
        if (!leads_to_lock_file(dirfd(links), link->d_name) || !holds_write_lock(pid, link->d_name))
            continue;
        struct stat file;
        count++;
        holds_wanted |= fstatat(dirfd(links), link->d_name, &file, 0) == 0 && file.st_dev == wanted->st_dev &&
                        file.st_ino == wanted->st_ino;
    }
    closedir(links);
    return holds_wanted ? count : 0;
}

/* The kernel names the process that began to listen, whether or not any accepts the connection. Returns 0 for none. */
static pid_t find_keeper(const struct client *client)
{
    struct ucred peer = {0};
    int fd =
        listener_connect_unix(run_folder_path(&client->folder, client->name.text, CONTROL_SUFFIX).text, SOCK_NONBLOCK);
    if (fd >= 0) {
        (void)getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
        close(fd);
    }
    return peer.pid;
}

static void consider(struct processes *processes, pid_t pid, pid_t keeper_pid, const struct stat *lock_file)
{
    /* The pidfd comes first. If the id passes to another process after this, signals through the pidfd just fail. */
    int pidfd = pidfd_open(pid, 0);
    if (pidfd < 0)
        return;
    unsigned name_count = count_names(pid, lock_file);
    if (name_count == 0) {
        close(pidfd);
        return;
    }
    processes->pidfds[processes->count++] = pidfd;
    processes->disk_count = MAX(processes->disk_count, name_count);
    if (pid == keeper_pid)
        processes->keeper_pidfd = pidfd;
}

void processes_find(struct processes *processes, const struct client *client)
{
    *processes = (struct processes){.keeper_pidfd = -1};
    struct stat lock_file;
    DIR *entries = fstat(client->watch_fd, &lock_file) == 0 ? opendir("/proc") : NULL;
    if (!entries)
        return;
    pid_t keeper_pid = find_keeper(client);
    for (const struct dirent *entry; processes->count < PROCESSES_MAX && (entry = readdir(entries));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0)
            consider(processes, pid, keeper_pid, &lock_file);
    }
    closedir(entries);
}

void processes_close(struct processes *processes)
{
    while (processes->count > 0)
        close(processes->pidfds[--processes->count]);
}

void processes_replace_worker(const struct processes *processes)
{
    for (unsigned i = 0; i < processes->count; i++)
        if (processes->pidfds[i] != processes->keeper_pidfd)
            (void)pidfd_send_signal(processes->pidfds[i], SIGKILL, NULL, 0);
    (void)pidfd_send_signal(processes->keeper_pidfd, SIGCONT, NULL, 0);
}

void processes_kill(const struct processes *processes, uint64_t deadline_ns)
{
    /* The keeper goes first, or it would start another worker. */
    if (processes->keeper_pidfd >= 0)
        (void)pidfd_send_signal(processes->keeper_pidfd, SIGKILL, NULL, 0);
    for (unsigned i = 0; i < processes->count; i++)
        (void)pidfd_send_signal(processes->pidfds[i], SIGKILL, NULL, 0);
    for (unsigned i = 0; i < processes->count; i++) {
        uint64_t left_ns = deadline_ns - MIN(deadline_ns, clock_now_ns());
        (void)poll(&(struct pollfd){.fd = processes->pidfds[i], .events = POLLIN}, 1, (int)(left_ns / MILLISECOND_NS));
    }
}
