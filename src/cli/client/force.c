/*
 * Stops a disk by force. Each step is taken only if the one before has not ended the disk in time:
 *
 * 1. Ask the server.
 * 2. Cut its block device off, which frees a thread that waits in the kernel for that very device. Kill its worker,
 *    which loses nothing, and ask again.
 * 3. Kill the whole server, and clear up after it.
 *
 * Other disks of the same server must keep their data. If there are any, step 3 is never taken, and step 2 only if the
 * keeper is alive to start a new worker.
 */
#include "cli/client/internal.h"

#include "base/base.h"
#include "server/control/control.h"
#include "server/frontend/frontend.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <unistd.h>

/* A keeper, a worker and a helper process, with room for dead workers that have not gone yet. */
enum { PROCESSES_MAX = 16 };

/*
 * The processes of a server that does not answer. They are found in /proc, as those that hold the lock on the disk's
 * name. They are kept as pidfds, so that a signal cannot reach another process that later gets the same id.
 */
struct processes {
    int pidfds[PROCESSES_MAX];
    unsigned count;
    int keeper_pidfd;    /* one of those; -1 if the keeper has died, or does not listen yet */
    unsigned disk_count; /* how many disks the server has */
};

/* This goes by the name, because a stat of an unknown descriptor could wait for a file system that hangs. */
static bool leads_to_lock_file(int links_fd, const char *number)
{
    char path[PATH_MAX] = "";
    const char *suffix = readlinkat(links_fd, number, path, sizeof path - 1) > 0 ? strrchr(path, '.') : NULL;
    return suffix && strcmp(suffix, LOCK_SUFFIX) == 0;
}

/* The kernel lists a lock only under the descriptors that hold it, so a client that merely watches does not count. */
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

static void add_if_holder(struct processes *processes, pid_t pid, pid_t keeper_pid, const struct stat *lock_file)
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

/* End with processes_close. */
static void processes_find(struct processes *processes, const struct client *client)
{
    *processes = (struct processes){.keeper_pidfd = -1};
    struct stat lock_file;
    DIR *entries = fstat(client->watch_fd, &lock_file) == 0 ? opendir("/proc") : NULL;
    if (!entries)
        return;
    pid_t keeper_pid = control_find_keeper(&client->folder, client->name.text);
    for (const struct dirent *entry; processes->count < PROCESSES_MAX && (entry = readdir(entries));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0)
            add_if_holder(processes, pid, keeper_pid, &lock_file);
    }
    closedir(entries);
}

static void processes_close(struct processes *processes)
{
    while (processes->count > 0)
        close(processes->pidfds[--processes->count]);
}

/* Kills all but the keeper, and lets the keeper run if it was stopped, so that it starts a new worker. */
static void processes_replace_worker(const struct processes *processes)
{
    ASSERT(processes->keeper_pidfd >= 0);
    for (unsigned i = 0; i < processes->count; i++)
        if (processes->pidfds[i] != processes->keeper_pidfd)
            (void)pidfd_send_signal(processes->pidfds[i], SIGKILL, NULL, 0);
    (void)pidfd_send_signal(processes->keeper_pidfd, SIGCONT, NULL, 0);
}

/* Kills them all, and waits for them to end, at most until the deadline. */
static void processes_kill(const struct processes *processes, uint64_t deadline_ns)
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

/*
 * How long to wait for each answer, and for the disk to end. A keeper needs over two seconds to answer in place of a
 * worker that is stuck.
 */
#define TIMEOUT_NS (4 * SECOND_NS)
#define DEATH_TIMEOUT_NS SECOND_NS
enum { RELEASE_PERIOD_US = 2000 };

struct forced_stop {
    struct client client;
    bool is_accepted;   /* the server has replied, so it will stop if it ever can */
    bool may_be_queued; /* a server that cannot tell a withdrawn request from a live one has not replied */
};

static bool ends_in_time(const struct client *client)
{
    uint64_t deadline_ns = clock_now_ns() + TIMEOUT_NS;
    while (!name_is_released(client->watch_fd) && clock_now_ns() < deadline_ns)
        usleep(RELEASE_PERIOD_US);
    return name_is_released(client->watch_fd);
}

static void report_loss(const struct client *client, const json_t *reply)
{
    if (report_count(reply, "discarded_bytes") > 0)
        log_line("discarded %s of unwritten changes to \"%s\"", report_size(reply, "discarded_bytes").text,
                 client->name.text);
    if (json_is_null(json_object_get(reply, "discarded_bytes")))
        log_line("discarded whatever changes to \"%s\" were unwritten", client->name.text);
    if (report_count(reply, "undrained_bytes") > 0)
        log_line("%s of \"%s\" is only in its write log; start the disk or run \"weir recover --write-log\" before "
                 "anything else opens the store",
                 report_size(reply, "undrained_bytes").text, client->name.text);
}

/*
 * Weir 0.1.0 acts on a request however long ago its client gave up. So the request is sent only to a server that has
 * just answered a harmless one. That version's status lacks the key `stop_pending`.
 */
static int ask(struct forced_stop *stop, struct failure *failure)
{
    const struct client *client = &stop->client;
    json_t *reply;
    int error = client_status(client, &reply, failure);
    if (error)
        return error;
    bool heeds_withdrawal = json_object_get(reply, "stop_pending");
    json_decref(reply);

    error = client_ask(client, json_pack("{ss sb}", "command", "stop", "force", true), &reply, failure);
    if (!error)
        report_loss(client, reply);
    json_decref(reply);
    stop->is_accepted |= !error;
    stop->may_be_queued |= error == -ETIMEDOUT && !heeds_withdrawal;
    return error;
}

static bool ends_when_asked(struct forced_stop *stop)
{
    const struct client *client = &stop->client;
    struct failure ignored;
    /* Once the name is free, the control socket may be a new disk's. */
    if (name_is_released(client->watch_fd))
        return true;
    return ask(stop, &ignored) == -ETIMEDOUT ? name_is_released(client->watch_fd) : ends_in_time(client);
}

static void cut_device_off(const struct client *client)
{
    struct attached found;
    if (attached_find_device_of(&client->folder, client->name.text, &found))
        driver_cut_off(&found.record);
}

/* A process that has been killed never runs its own code again, so the disk has ended even if the process is stuck. */
static int kill_server(const struct client *client, struct failure *failure)
{
    const char *name = client->name.text;
    log_line("\"%s\" does not stop, so its server is being killed", name);
    /* The keeper may fork between the first search and its death. */
    for (int search = 0; search < 2; search++) {
        struct processes processes;
        processes_find(&processes, client);
        processes_kill(&processes, clock_now_ns() + DEATH_TIMEOUT_NS);
        processes_close(&processes);
    }
    if (name_is_released(client->watch_fd))
        return 0;
    log_line("the server of \"%s\" is stuck in the kernel, and keeps its memory and its stores until that ends; it may "
             "be waiting for another disk in its cgroup",
             name);
    return attached_evict(&client->folder, name, failure);
}

static int give_up(const struct forced_stop *stop, const char *cause, struct failure *failure)
{
    bool may_yet_stop = stop->is_accepted || stop->may_be_queued;
    return fail(failure, ETIMEDOUT, "\"%s\" does not stop, and %s; %s", stop->client.name.text, cause,
                may_yet_stop ? "it has the request, and will discard its data when it runs again"
                             : "nothing was discarded, so try again when \"weir status\" gets an answer");
}

static int end_stuck_server(struct forced_stop *stop, struct failure *failure)
{
    const struct client *client = &stop->client;
    struct processes processes;
    processes_find(&processes, client);
    bool has_keeper = processes.keeper_pidfd >= 0;
    unsigned disk_count = processes.disk_count;
    if (disk_count == 1)
        cut_device_off(client);
    if (has_keeper) {
        log_line("\"%s\" does not stop, so its worker is being killed", client->name.text);
        processes_replace_worker(&processes);
    }
    processes_close(&processes);

    if (has_keeper ? ends_when_asked(stop) : name_is_released(client->watch_fd))
        return 0;
    if (disk_count == 0)
        return give_up(stop, "/proc shows no process of its server that could be killed", failure);
    if (disk_count > 1)
        return give_up(stop, "killing its server would lose the data of its other disks", failure);
    return kill_server(client, failure);
}

int client_force_stop(const struct client *client, struct failure *failure)
{
    struct forced_stop stop = {.client = *client};
    stop.client.timeout_ms = TIMEOUT_NS / MILLISECOND_NS;
    int error = ends_when_asked(&stop) ? 0 : end_stuck_server(&stop, failure);
    if (!error && name_is_abandoned(&client->folder, client->name.text))
        error = attached_clear_up(&client->folder, client->name.text, true, failure);
    return error;
}
