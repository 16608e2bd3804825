/*
 * The guard is a process that holds up a shutdown until a server's data is on its stores. scopes.c says where it stands
 * among systemd's units.
 *
 * It sleeps until the server ends or SIGTERM comes. During a shutdown, it then waits until systemd has stopped all that
 * it can stop first, and stops the disks. If a disk is still in use, the guard makes what was written durable and ends,
 * so that the shutdown can go on to the disk's users. At any other time, it passes SIGTERM on to the server.
 */
#include "server/daemon/internal.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "server/control/control.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

/* For an instant between two of systemd's jobs none is running, so the guard waits for several quiet polls in a row. */
enum { POLL_MS = 100, QUIET_POLLS = 3 };

/* A request is sent again if the worker died before it replied. The bound is for a request that kills every worker. */
enum { MAX_ATTEMPTS = 10 };

/* A server that has drained needs only a moment to close its stores. Their file systems are unmounted next. */
enum { EXIT_TIMEOUT_MS = 10000 };

struct guard {
    const struct guard_config *config;
    struct run_folder folder; /* with an absolute path, since the guard leaves the current folder */
    int server_fd;            /* a pipe that hangs up when the server's last process ends */
    pid_t keeper_pid;
    int keeper_fd; /* a pidfd */
};

static bool becomes_readable(int fd, int timeout_ms)
{
    struct pollfd watch = {.fd = fd, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&watch, 1, timeout_ms)) > 0;
}

static bool server_ends_within(const struct guard *guard, int timeout_ms)
{
    return becomes_readable(guard->server_fd, timeout_ms);
}

/* Returns false if the server ends first. */
static bool await_sigterm(const struct guard *guard)
{
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGTERM);
    struct pollfd watches[] = {
        {.fd = guard->server_fd, .events = POLLIN},
        {.fd = signalfd(-1, &wanted, SFD_CLOEXEC), .events = POLLIN},
    };
    (void)TEMP_FAILURE_RETRY(poll(watches, 2, -1));
    return !watches[0].revents;
}

static void ask_keeper_to_stop(const struct guard *guard)
{
    (void)pidfd_send_signal(guard->keeper_fd, SIGTERM, NULL, 0);
}

/*
 * Returns true once a shutdown is waiting for nothing but guards, or false if the server ends first. Until then a
 * service that is stopping may yet write to the disk, even one that has nothing open on it now.
 */
static bool await_turn(const struct guard *guard)
{
    sd_bus *bus = NULL;
    bool has_passed_signal_on = false;
    for (unsigned quiet_polls = 0; quiet_polls < QUIET_POLLS;) {
        int shutting_down = bus || manager_connect(&bus) == 0 ? manager_is_shutting_down(bus) : -ENOTCONN;
        int job_count = shutting_down > 0 ? manager_count_running_jobs(bus, GUARD_UNITS) : shutting_down;
        if (job_count < 0)
            bus = sd_bus_close_unref(bus);
        if (shutting_down == 0 && !has_passed_signal_on) {
            ask_keeper_to_stop(guard);
            has_passed_signal_on = true;
        }

        /* A manager that does not answer counts as quiet, since the data must be written in any case. */
        quiet_polls = shutting_down != 0 && job_count <= 0 ? quiet_polls + 1 : 0;
        if (server_ends_within(guard, POLL_MS))
            break;
    }
    sd_bus_close_unref(bus);
    return !server_ends_within(guard, 0);
}

/* Returns the reply, however long it takes, or NULL if the disk cannot be reached. */
static json_t *ask(const struct guard *guard, const char *name, const char *command)
{
    json_t *reply = NULL;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && !reply; attempt++) {
        int fd = listener_connect_unix(run_folder_path(&guard->folder, name, CONTROL_SUFFIX).text, 0);
        if (fd < 0)
            return NULL;
        if (dprintf(fd, "{\"command\":\"%s\"}\n", command) > 0)
            reply = json_loadfd(fd, JSON_DISABLE_EOF_CHECK, NULL);
        close(fd);
    }
    return reply;
}

enum command_result { COMMAND_DONE, COMMAND_REFUSED, COMMAND_UNANSWERED };

/* If the disk refuses the command, this logs why. */
static enum command_result run_command(const struct guard *guard, const char *name, const char *command)
{
    json_t *reply = ask(guard, name, command);
    if (!reply)
        return COMMAND_UNANSWERED;
    const char *refusal = json_string_value(json_object_get(reply, "error"));
    enum command_result result = refusal ? COMMAND_REFUSED : COMMAND_DONE;
    if (refusal)
        log_warning(name, "at shutdown, the %s failed: %s", command, refusal);
    json_decref(reply);
    return result;
}

/* systemd takes a mount of the device for a local one, and would unmount it only after the network has gone. */
static void unmount_device(const struct guard *guard, const char *name)
{
    json_t *status = ask(guard, name, "status");
    const char *device = json_string_value(json_object_get(status, "device"));
    if (device)
        mounting_unmount_all(device);
    json_decref(status);
}

/* Returns false if the disk is known to be still running. */
static bool secure_disk(const struct guard *guard, const char *name)
{
    if (!guard->config->only_syncs) {
        unmount_device(guard, name);
        if (run_command(guard, name, "stop") != COMMAND_REFUSED)
            return true;
    }
    sync(); /* this reaches file systems on partitions, on volumes and in other namespaces too */
    enum command_result result = run_command(guard, name, "sync");
    if (result == COMMAND_DONE)
        log_warning(name, "is still running; what was written to it so far is durable, and the shutdown goes on");
    else if (result == COMMAND_UNANSWERED)
        log_warning(name,
                    "at shutdown, it gave no answer to a sync; unless it has stopped, it may hold unwritten data");
    return false;
}

/* The disks are looked for only now, since some may have been added, and others' names may have been taken again. */
static void secure_disks(const struct guard *guard)
{
    struct disk_name *names = NULL;
    int count = run_folder_list(&guard->folder, &names, &(struct failure){""});
    bool any_refused = false;
    for (int i = 0; i < count; i++)
        if (control_find_keeper(&guard->folder, names[i].text) == guard->keeper_pid)
            any_refused |= !secure_disk(guard, names[i].text);
    free(names);
    if (guard->config->only_syncs)
        return;

    /* A disk that is still in use now stops as soon as the rest of the shutdown has freed it. */
    ask_keeper_to_stop(guard);
    if (any_refused)
        return;

    /*
     * A disk that gave no answer may only have lost its socket, and still be writing. Only the end of the keeper shows
     * that all is written.
     */
    (void)becomes_readable(guard->keeper_fd, -1);
    (void)server_ends_within(guard, EXIT_TIMEOUT_MS);
}

static bool is_kept_by_guard(int fd, const void *context)
{
    const struct guard *guard = context;
    return fd == guard->server_fd || fd == guard->keeper_fd;
}

/* The guard must not hold the server's locks, or the terminal, pipes and current folder of the command. */
static _Noreturn void run_guard(const struct guard *guard)
{
    if (guard->config->leaves_session)
        setsid();
    daemon_close_descriptors(is_kept_by_guard, guard);
    daemon_log_to_journal();
    (void)!chdir("/");
    if (await_sigterm(guard) && await_turn(guard))
        secure_disks(guard);
    _exit(EXIT_SUCCESS);
}

int guard_fork(const struct guard_config *config, pid_t *pid, int *server_fd, struct failure *failure)
{
    struct guard guard = {.config = config, .folder = *config->folder, .keeper_pid = getpid()};
    char folder[PATH_MAX];
    if (realpath(guard.folder.path, folder) && strlen(folder) < sizeof guard.folder.path)
        memcpy(guard.folder.path, folder, strlen(folder) + 1);

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail(failure, errno, "cannot make a pipe: %s", strerror(errno));
    guard.server_fd = ends[0];
    guard.keeper_fd = pidfd_open(getpid(), 0);

    /* The guard inherits the keeper's blocked signals, SIGTERM among them. */
    *pid = guard.keeper_fd < 0 ? -1 : fork();
    if (*pid == 0)
        run_guard(&guard);
    int error = *pid < 0 ? fail(failure, errno, "cannot start a process: %s", strerror(errno)) : 0;
    close(ends[0]);
    if (guard.keeper_fd >= 0)
        close(guard.keeper_fd);
    if (error)
        close(ends[1]);
    else
        *server_fd = ends[1];
    return error;
}
