/*
 * Moves the keeper to another program by exec, so that it keeps its process id, its children and its leases.
 *
 *   old keeper   rehearse in a child --> exec --+
 *   new keeper                                  +--> read the hand-over --> ask for a restart --> start a worker
 *   old worker   serves ........................................................................ exits
 *
 * The old worker has its own copy of every descriptor, and serves until the new keeper runs. If the new program's first
 * worker does not start, the keeper goes back to the previous program by the same steps.
 * docs/internals/live-changes.md has the rules that keep two versions compatible.
 */
#include "server/keeper/state.h"

#include "core/arena/arena.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The version of all that two programs share at an upgrade, apart from the hand-over's own keys. */
enum { STATE_FORMAT = 1 };

enum { REHEARSAL_TIMEOUT_MS = 10000 };

/* What a rehearsal prints. Any program can exit with 0. */
#define REHEARSAL_PASSED "weir can take over\n"

/* ---- What is handed over ---- */

static void hand_over_process(struct handover *handover, struct keeper_process *process)
{
    handover_text(handover, "program", &process->program);
    handover_fd(handover, "guard", &process->guard_fd);
    HANDOVER_VALUE(handover, "log", process->log.text);
}

static void hand_over_keeper(struct handover *handover, struct keeper *keeper, int *previous_program_fd)
{
    uint32_t format = handover_is_reading(handover) ? 0 : STATE_FORMAT;
    HANDOVER_VALUE(handover, "state format", format);
    if (format != STATE_FORMAT) {
        handover_fail(handover, "the two versions lay out a running server's memory differently");
        return;
    }
    hand_over_process(handover, keeper->process);
    handover_fd(handover, "previous program", previous_program_fd);
    HANDOVER_VALUE(handover, "worker", keeper->worker.pid);
    HANDOVER_VALUE(handover, "restarts", keeper->restart_count);
    HANDOVER_VALUE(handover, "device must grow", keeper->device_must_grow);
    HANDOVER_VALUE(handover, "upgrade tries", keeper->upgrades.try_count);
    HANDOVER_VALUE(handover, "upgrade trouble", keeper->upgrades.trouble.text);
    channel_hand_over(handover, &keeper->channel);
    descriptor_store_hand_over(handover, &keeper->descriptors);
    disk_table_hand_over(handover, &keeper->table);
    if (!handover_has_failed(handover))
        frontends_hand_over(handover, &keeper->frontends, keeper->table);
    if (!handover_has_failed(handover))
        frontends_hand_over_disks(handover, keeper->frontends, keeper->table, 0);
}

/* Whether the exec would close the descriptor, and so might lose a device, a lock, or the last way to a file. */
static bool holds_something(int fd)
{
    struct statx file;
    return fcntl(fd, F_GETFD) & FD_CLOEXEC &&
           statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &file) == 0 &&
           (S_ISREG(file.stx_mode) || S_ISBLK(file.stx_mode) || S_ISCHR(file.stx_mode));
}

static int check_nothing_is_left(const struct handover *handover, int program_fd, struct failure *failure)
{
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return fail(failure, errno, "cannot list the keeper's descriptors: %s", strerror(errno));
    int error = 0;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is private */
    for (const struct dirent *entry; !error && (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd <= STDERR_FILENO || fd == program_fd || handover_has_fd(handover, fd) || !holds_something(fd))
            continue;
        char path[PATH_MAX] = "";
        (void)!readlinkat(dirfd(folder), entry->d_name, path, sizeof path - 1);
        error = fail(failure, ENOTSUP, "this version cannot hand over %.500s", path);
    }
    closedir(folder);
    return error;
}

/* ---- Running the other program ---- */

struct successor {
    int program_fd;
    const char *name; /* of the server, for `ps` to show */
    struct handover *handover;
};

/* Takes the socket. It returns only if the exec fails. */
static int run_program_on(const struct successor *successor, int socket_fd, bool is_rehearsal, struct failure *failure)
{
    char program[] = "weir", command[] = KEEPER_TAKE_OVER_COMMAND, check[] = KEEPER_REHEARSAL_OPTION;
    char number[16], name[DISK_NAME_MAX + 1];
    (void)snprintf(number, sizeof number, "%d", socket_fd);
    (void)snprintf(name, sizeof name, "%s", successor->name);
    char *arguments[] = {program, command, number, name, is_rehearsal ? check : NULL, NULL};
    int error = fcntl(socket_fd, F_SETFD, 0) < 0 ? -errno : lease_keep_over_exec(successor->program_fd, arguments);
    close(socket_fd);
    return fail(failure, -error, "it cannot be run: %s", strerror(-error));
}

static _Noreturn void become_rehearsal(const struct successor *successor, int socket_fd, int output_fd)
{
    struct failure failure = {""};
    if (dup2(output_fd, STDOUT_FILENO) >= 0 && dup2(output_fd, STDERR_FILENO) >= 0)
        run_program_on(successor, socket_fd, true, &failure);
    (void)dprintf(output_fd, "%s\n", failure.text);
    _exit(EXIT_FAILURE);
}

static int judge_rehearsal(pid_t pid, int output_fd, struct failure *failure)
{
    struct pollfd end = {.fd = pidfd_open(pid, 0), .events = POLLIN};
    bool has_ended = end.fd >= 0 && TEMP_FAILURE_RETRY(poll(&end, 1, REHEARSAL_TIMEOUT_MS)) > 0;
    if (end.fd >= 0)
        close(end.fd);
    int status = 0;
    if (!has_ended) {
        kill(pid, SIGKILL);
        return fail(failure, ETIMEDOUT, "it did not answer in %d seconds", REHEARSAL_TIMEOUT_MS / 1000);
    }
    (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    if (WIFSIGNALED(status))
        return fail(failure, EIO, "it crashed when it was tried: %s", sigdescr_np(WTERMSIG(status)));
    char output[512] = "";
    (void)!pread(output_fd, output, sizeof output - 1, 0);
    if (WEXITSTATUS(status) == 0 && strstr(output, REHEARSAL_PASSED))
        return 0;
    output[strcspn(output, "\n")] = '\0';
    return fail(failure, ENOTSUP, "%s%s", *output ? "it says: " : "it is not Weir", output);
}

/* Has a child run the program on a copy of the hand-over, which it reads in full, and changes nothing with. */
static int rehearse(const struct successor *successor, struct failure *failure)
{
    int socket_fd = handover_send(successor->handover, failure);
    if (socket_fd < 0)
        return socket_fd;
    int output_fd = memfd_create("weir-rehearsal", MFD_CLOEXEC);
    pid_t pid = output_fd < 0 ? -1 : fork();
    if (pid == 0)
        become_rehearsal(successor, socket_fd, output_fd);
    int error = pid < 0 ? fail(failure, errno, "cannot start a process: %s", strerror(errno)) : 0;
    close(socket_fd);
    if (!error)
        error = judge_rehearsal(pid, output_fd, failure);
    if (output_fd >= 0)
        close(output_fd);
    return error;
}

/* It returns only with a failure. */
static int move_to(struct keeper *keeper, int program_fd, int previous_program_fd, struct failure *failure)
{
    const struct successor successor = {program_fd, disk_table_server_name(keeper->table), handover_create()};
    if (!successor.handover)
        return fail_out_of_memory(failure);
    hand_over_keeper(successor.handover, keeper, &previous_program_fd);
    int error = handover_has_failed(successor.handover)
                    ? handover_finish(successor.handover, failure)
                    : check_nothing_is_left(successor.handover, program_fd, failure);
    if (!error)
        error = rehearse(&successor, failure);
    int socket_fd = error ? error : handover_send(successor.handover, failure);
    error = socket_fd < 0 ? socket_fd : run_program_on(&successor, socket_fd, false, failure);
    handover_free(successor.handover);
    return error;
}

/* ---- In the old program ---- */

static int move_to_installed(struct keeper *keeper, struct failure *failure)
{
    if (!keeper->has_announced || keeper->previous_program_fd >= 0)
        return fail(failure, EBUSY, "it is still starting; try again");
    if (keeper->is_finished || keeper->worker.awaits_detach || helper_is_running(&keeper->helper))
        return fail(failure, EBUSY, "its block device is being changed; try again");
    const char *program = keeper->process->program;
    int program_fd = open(program, O_PATH | O_CLOEXEC);
    if (program_fd < 0)
        return fail(failure, errno, "cannot open %.500s, which it was started from: %s", program, strerror(errno));
    int own_fd = open("/proc/self/exe", O_PATH | O_CLOEXEC);
    struct failure cause;
    int error = move_to(keeper, program_fd, own_fd, &cause);
    close(program_fd);
    if (own_fd >= 0)
        close(own_fd);
    return fail(failure, -error, "%.300s cannot take over, so nothing has changed; %.600s", program, cause.text);
}

int keeper_upgrade(struct keeper *keeper, struct failure *failure)
{
    const struct upgrades before = keeper->upgrades;
    keeper->upgrades = (struct upgrades){.try_count = before.try_count + 1};
    int error = move_to_installed(keeper, failure);
    keeper->upgrades = before;
    log_warning(disk_table_server_name(keeper->table), "is not upgraded: %s", failure->text);
    return error;
}

/* ---- In the new program ---- */

int keeper_receive(struct keeper *keeper, int socket_fd, bool is_rehearsal, struct failure *failure)
{
    struct handover *handover;
    int error = handover_receive(socket_fd, &handover, failure);
    if (error)
        return error;
    hand_over_keeper(handover, keeper, &keeper->previous_program_fd);
    error = handover_finish(handover, failure);
    handover_free(handover);
    if (!error && is_rehearsal)
        (void)dprintf(STDOUT_FILENO, REHEARSAL_PASSED);
    return error;
}

void keeper_confirm_upgrade(struct keeper *keeper)
{
    if (keeper->previous_program_fd < 0)
        return;
    close(keeper->previous_program_fd);
    keeper->previous_program_fd = -1;
    log_event(disk_table_server_name(keeper->table), "upgraded on command, to %s", keeper->process->program);
}

void keeper_roll_back(struct keeper *keeper, const struct failure *cause)
{
    ASSERT(keeper->previous_program_fd >= 0 && !keeper->worker.pid);
    const char *name = disk_table_server_name(keeper->table);
    struct failure *trouble = &keeper->upgrades.trouble, failure;
    fail(trouble, EIO, "the new program did not serve, so the previous one goes on: %.800s", cause->text);
    log_warning(name, "%s", trouble->text);
    move_to(keeper, keeper->previous_program_fd, -1, &failure);
    fail(trouble, EIO, "the new program did not serve at first, and the previous one cannot take over again; %.800s",
         failure.text);
    log_warning(name, "%s", trouble->text);
    close(keeper->previous_program_fd);
    keeper->previous_program_fd = -1;
}
