/* Both sides of a freeze: the helper process, and the worker that starts it. */
#include "server/worker/freezer.h"

#include "server/worker/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <poll.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* A worker needs microseconds. One that takes this long is suspended, and the file system's users must not wait. */
enum { HOLD_TIMEOUT_MS = 5000 };

static bool send_report(int fd, const struct freeze_report *report)
{
    return send(fd, report, sizeof *report, MSG_NOSIGNAL) == sizeof *report;
}

static bool has_frozen(const struct freeze_report *report, dev_t device)
{
    for (unsigned at = 0; at < MOUNTING_MAX_OPEN; at++)
        if (report->frozen[at] && (!device || report->frozen[at] == device))
            return true;
    return false;
}

/* ---- The helper process. Its standard input is a socket to the worker. ---- */

/* A file system that somebody else has frozen is still already, and is theirs to thaw. Some types cannot be frozen. */
static int freeze_all(const struct open_mounts *mounts, struct freeze_report *report)
{
    for (unsigned at = 0; at < mounts->count; at++) {
        report->frozen[at] = mounts->all[at].device;
        (void)send_report(STDIN_FILENO, report);
        if (ioctl(mounts->all[at].fd, FIFREEZE, 0) == 0)
            continue;
        int code = errno;
        report->frozen[at] = 0;
        (void)send_report(STDIN_FILENO, report);
        if (code != EBUSY && code != EOPNOTSUPP)
            return fail(&report->outcome.failure, EIO, "its file system cannot be frozen: %s; dmesg may say more",
                        strerror(code));
    }
    return 0;
}

static void thaw_all(const struct open_mounts *mounts, struct freeze_report *report)
{
    for (unsigned at = mounts->count; at-- > 0;)
        if (has_frozen(report, mounts->all[at].device) && ioctl(mounts->all[at].fd, FITHAW, 0) < 0 && errno != EINVAL)
            report->outcome.error =
                fail(&report->outcome.failure, EIO,
                     "its file system stays frozen: %s; mend the disk, and run \"fsfreeze -u\"", strerror(errno));
    memset(report->frozen, 0, sizeof report->frozen);
}

static int hold_still(struct freeze_report *report)
{
    report->step = FREEZE_HOLDING;
    struct pollfd worker = {.fd = STDIN_FILENO, .events = POLLIN};
    if (send_report(STDIN_FILENO, report) && TEMP_FAILURE_RETRY(poll(&worker, 1, HOLD_TIMEOUT_MS)) > 0)
        return 0;
    return fail(&report->outcome.failure, ETIMEDOUT,
                "its worker took too long, so its file system was thawed; try again");
}

int worker_run_freezer(const char *device)
{
    (void)prctl(PR_SET_NAME, WORKER_FREEZER_NAME);
    struct freeze_report report;
    if (recv(STDIN_FILENO, &report, sizeof report, 0) != sizeof report)
        return EXIT_FAILURE;
    struct outcome *outcome = &report.outcome;
    bool freezes = !has_frozen(&report, 0);
    struct open_mounts mounts = {0};
    /* Most of the writing is done before the freeze, while the file system's users go on. */
    int error = freezes ? mounting_sync(device, &outcome->failure) : 0;
    if (!error)
        error = mounting_open_all(device, &mounts, &outcome->failure);
    if (!error && freezes)
        error = freeze_all(&mounts, &report);
    if (!error && freezes)
        error = hold_still(&report);
    outcome->error = error;
    thaw_all(&mounts, &report);
    mounting_close_all(&mounts);
    report.step = FREEZE_ENDED;
    return send_report(STDIN_FILENO, &report) ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* ---- The worker's side ---- */

/*
 * The program is run anew, because a fork would hold on to the worker's mappings. If the worker then died, its rings
 * would stay open, and its successor could not serve the very writes that the freeze waits for. The signals that the
 * server blocks stay blocked, so only SIGKILL can end the helper process before it has thawed.
 */
static int spawn(struct freezer *freezer, int socket_fd)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, socket_fd, STDIN_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    char name[] = WORKER_FREEZER_NAME, *const words[] = {name, freezer->device, NULL};
    int code = posix_spawn(&freezer->pid, "/proc/self/exe", &files, NULL, words, environ);
    posix_spawn_file_actions_destroy(&files);
    return -code;
}

void freezer_close(struct freezer *freezer)
{
    if (!freezer->pid)
        return;
    loop_remove(freezer->loop, &freezer->watch);
    close(freezer->watch.fd);
    freezer->pid = 0;
}

static void report_arrived(struct loop_watch *watch, uint32_t events);

/* The helper process thaws what freezer->report names, or if that is nothing, freezes. */
static int start_helper(struct freezer *freezer)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    freezer->watch = (struct loop_watch){.ready = report_arrived, .fd = ends[0]};
    int error = send_report(ends[0], &freezer->report) ? loop_add(freezer->loop, &freezer->watch, EPOLLIN) : -errno;
    if (!error && (error = spawn(freezer, ends[1])) < 0)
        loop_remove(freezer->loop, &freezer->watch);
    close(ends[1]);
    if (error) {
        close(ends[0]);
        freezer->pid = 0;
    }
    return error;
}

static void helper_ended(struct freezer *freezer)
{
    (void)TEMP_FAILURE_RETRY(waitpid(freezer->pid, NULL, 0));
    freezer_close(freezer);
    struct outcome outcome = freezer->report.outcome;
    if (has_frozen(&freezer->report, 0) && !freezer->is_clearing_up) {
        freezer->is_clearing_up = true;
        if (start_helper(freezer) == 0)
            return;
    }
    if (has_frozen(&freezer->report, 0))
        outcome.error = fail(&outcome.failure, EIO, "its file system may stay frozen; run \"fsfreeze -u\" on it");
    else if (freezer->report.step != FREEZE_ENDED || (freezer->is_clearing_up && !outcome.error))
        outcome.error = fail(&outcome.failure, EIO, "the process that freezes its file system died; try again");
    freezer->thawed(freezer, &outcome);
}

static void report_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct freezer *freezer = CONTAINER_OF(watch, struct freezer, watch);
    ssize_t got = recv(watch->fd, &freezer->report, sizeof freezer->report, MSG_DONTWAIT);
    /* A reset is reported before the packets that came earlier, and the end of the stream follows those. */
    if (got == 0) {
        helper_ended(freezer);
    } else if (got > 0 && freezer->report.step == FREEZE_HOLDING) {
        freezer->frozen(freezer);
        (void)send(watch->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

int freezer_start(struct freezer *freezer, const char *device)
{
    ASSERT(!freezer->pid);
    (void)snprintf(freezer->device, sizeof freezer->device, "%s", device);
    freezer->report = (struct freeze_report){0};
    freezer->is_clearing_up = false;
    return start_helper(freezer);
}
