/* Both sides of a freeze: the helper process, and the worker that starts it. */
#include "server/worker/freezer.h"

#include "blockdev/blockdev.h"
#include "server/worker/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <poll.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* A worker needs microseconds. One that takes this long is suspended, and the file system's users must not wait. */
enum { HOLD_TIMEOUT_MS = 5000 };

/* The helper process's standard input is a socket to the worker, and this is the note. */
enum { NOTE_FILENO = 3 };

/* The devices whose file systems Weir may have frozen; 0 for none. */
struct note {
    dev_t frozen[MOUNTING_MAX_OPEN];
};

static struct note read_note(int fd)
{
    struct note note = {0};
    return pread(fd, &note, sizeof note, 0) == sizeof note ? note : (struct note){0};
}

/* A device of 0 stands for any. */
static bool has_frozen(struct note note, dev_t device)
{
    for (unsigned at = 0; at < MOUNTING_MAX_OPEN; at++)
        if (note.frozen[at] && (!device || note.frozen[at] == device))
            return true;
    return false;
}

/* ---- The helper process ---- */

static bool send_report(const struct freeze_report *report)
{
    return send(STDIN_FILENO, report, sizeof *report, MSG_NOSIGNAL) == sizeof *report;
}

static bool write_note(const struct note *note)
{
    return pwrite(NOTE_FILENO, note, sizeof *note, 0) == sizeof *note;
}

/* A file system that somebody else has frozen is still already, and is theirs to thaw. Some types cannot be frozen. */
static int freeze_all(const struct open_mounts *mounts, struct failure *failure)
{
    struct note note = {0};
    for (unsigned at = 0; at < mounts->count; at++) {
        note.frozen[at] = mounts->all[at].device;
        if (write_note(&note) && ioctl(mounts->all[at].fd, FIFREEZE, 0) == 0)
            continue;
        int code = errno;
        note.frozen[at] = 0;
        (void)write_note(&note);
        if (code != EBUSY && code != EOPNOTSUPP)
            return fail(failure, EIO, "its file system cannot be frozen: %s; dmesg may say more", strerror(code));
    }
    return 0;
}

static int thaw_all(const struct open_mounts *mounts, struct failure *failure)
{
    struct note note = read_note(NOTE_FILENO);
    int error = 0;
    for (unsigned at = mounts->count; at-- > 0;)
        if (has_frozen(note, mounts->all[at].device) && ioctl(mounts->all[at].fd, FITHAW, 0) < 0 && errno != EINVAL)
            error = fail(failure, EIO, "its file system stays frozen: %s; mend the disk, and run \"fsfreeze -u\"",
                         strerror(errno));
    (void)write_note(&(struct note){0});
    return error;
}

static int hold_still(struct failure *failure)
{
    struct pollfd worker = {.fd = STDIN_FILENO, .events = POLLIN};
    if (send_report(&(struct freeze_report){.step = FREEZE_HOLDING}) &&
        TEMP_FAILURE_RETRY(poll(&worker, 1, HOLD_TIMEOUT_MS)) > 0)
        return 0;
    return fail(failure, ETIMEDOUT, "its worker took too long, so its file system was thawed; try again");
}

static int freeze_briefly(const char *device, const struct open_mounts *mounts, struct failure *failure)
{
    /* Most of the writing is done before the freeze, while the file system's users go on. */
    int error = mounting_sync(device, failure);
    if (!error)
        error = freeze_all(mounts, failure);
    if (!error)
        error = hold_still(failure);
    int thaw_error = thaw_all(mounts, failure);
    return thaw_error ? thaw_error : error;
}

/* The lock is taken on a file of this process's own, so it ends with the process. */
static int lock_note(struct failure *failure)
{
    int fd = descriptor_reopen(NOTE_FILENO, O_RDONLY);
    if (fd >= 0 && TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) == 0)
        return 0;
    return fail(failure, EIO, "its freeze cannot be noted: %s", strerror(fd < 0 ? -fd : errno));
}

int worker_run_freezer(const char *device)
{
    (void)prctl(PR_SET_NAME, WORKER_FREEZER_NAME);
    uint8_t only_thaws;
    if (recv(STDIN_FILENO, &only_thaws, 1, 0) != 1)
        return EXIT_FAILURE;
    struct freeze_report report = {.step = FREEZE_ENDED};
    struct failure *failure = &report.outcome.failure;
    struct open_mounts mounts = {0};
    int error = lock_note(failure);
    if (!error)
        error = mounting_open_all(device, &mounts, failure);
    if (!error)
        error = thaw_all(&mounts, failure);
    if (!error && !only_thaws)
        error = freeze_briefly(device, &mounts, failure);
    mounting_close_all(&mounts);
    report.outcome.error = error;
    return send_report(&report) ? EXIT_SUCCESS : EXIT_FAILURE;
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
    posix_spawn_file_actions_adddup2(&files, freezer->note_fd, NOTE_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&files, NOTE_FILENO + 1);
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

static int start_helper(struct freezer *freezer)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    freezer->watch = (struct loop_watch){.ready = report_arrived, .fd = ends[0]};
    freezer->report = (struct freeze_report){0};
    bool is_told = send(ends[0], &(uint8_t){freezer->only_thaws}, 1, MSG_NOSIGNAL) == 1;
    int error = is_told ? loop_add(freezer->loop, &freezer->watch, EPOLLIN) : -errno;
    if (!error && (error = spawn(freezer, ends[1])) < 0)
        loop_remove(freezer->loop, &freezer->watch);
    close(ends[1]);
    if (error) {
        close(ends[0]);
        freezer->pid = 0;
    }
    return error;
}

bool freezer_has_frozen(const struct freezer *freezer)
{
    return has_frozen(read_note(freezer->note_fd), 0);
}

static void helper_ended(struct freezer *freezer)
{
    (void)TEMP_FAILURE_RETRY(waitpid(freezer->pid, NULL, 0));
    freezer_close(freezer);
    struct outcome outcome = freezer->report.outcome;
    bool tries_again = freezer_has_frozen(freezer) && !freezer->has_died;
    freezer->has_died |= freezer->report.step != FREEZE_ENDED;
    freezer->only_thaws = true;
    if (tries_again && freezer->has_died && start_helper(freezer) == 0)
        return;
    if (freezer_has_frozen(freezer))
        outcome.error = fail(&outcome.failure, EIO, "its file system may stay frozen; run \"fsfreeze -u\" on it");
    else if (freezer->has_died && !outcome.error)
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

static int begin(struct freezer *freezer, const char *device, bool only_thaws)
{
    ASSERT(!freezer->pid);
    (void)snprintf(freezer->device, sizeof freezer->device, "%s", device);
    freezer->only_thaws = only_thaws;
    freezer->has_died = false;
    return start_helper(freezer);
}

int freezer_start(struct freezer *freezer, const char *device)
{
    return begin(freezer, device, false);
}

int freezer_clear_up(struct freezer *freezer, const char *device)
{
    return begin(freezer, device, true);
}
