/*
 * Measures one subject, on a temporary disk if it needs one.
 *
 * A child process does the measuring. So each subject starts with no mappings or threads left by an earlier one, and an
 * interrupt need not wait for a call that may never return.
 */
#include "cli/bench/internal.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/attach/attach.h"
#include "cli/client/client.h"
#include "runtime/runtime.h"
#include "server/frontend/frontend.h"
#include "server/server.h"
#include "store/stack/stack.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define STOP_TIMEOUT_NS (30 * SECOND_NS)
#define STOP_REPEAT_NS SECOND_NS
#define STOP_POLL_NS (5 * MILLISECOND_NS)

/* A memory disk that lasts for one subject. Its server is a child of this process. */
struct temporary {
    struct disk_name name;
    pid_t keeper_pid; /* 0 if there is none */
};

/* The server runs in the foreground even with a block device, so that it stays this process's child. */
static int serve(const char *name, uint64_t size_bytes, const struct subject *subject, struct failure *failure)
{
    char size[32];
    (void)snprintf(size, sizeof size, "%" PRIu64 "B", size_bytes);
    const char *const options[][2] = {
        {"name", name},           {"size", size}, {"memory", size}, {"wired", subject->wired ? "true" : NULL},
        {"via", subject->driver},
    };
    struct attach_request request = {0};
    int error =
        subject->driver ? attach_request_init(&request, failure) : settings_add_disk(&request.settings, failure);
    for (size_t i = 0; i < COUNT_OF(options) && !error; i++)
        if (options[i][1])
            error = attach_request_set(&request, options[i][0], options[i][1], failure);
    if (!error)
        error = runtime_finish_settings(&request.settings, failure);
    if (!error && subject->driver)
        rights_plan_without_shield(&request.settings, &request.device);
    if (!error)
        error = server_run(&request.settings, failure);
    settings_free(&request.settings);
    return error;
}

/* The terminal's signals are the parent's to handle, and its death stops the server. */
static bool become_server(pid_t parent, int announce_fd)
{
    int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    return setsid() >= 0 && prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent &&
           dup2(announce_fd, STDOUT_FILENO) >= 0 && dup2(nothing, STDERR_FILENO) >= 0;
}

static int locate(const char *name, struct subject *subject, struct failure *failure)
{
    json_t *status;
    int error = client_status_of(name, &status, failure);
    if (error)
        return error;
    const char *place = subject->access == ACCESS_NBD ? report_uri(status) : name;
    (void)snprintf(subject->place, sizeof subject->place, "%s",
                   subject->driver ? report_text(status, "device") : place);
    subject->server_pid = (pid_t)report_count(status, "worker_pid");
    json_decref(status);
    return 0;
}

/*
 * Fills in the subject's place and server. The child writes to `failure`, so that must be in shared memory. Whatever it
 * returns, end with temporary_stop.
 */
static int temporary_start(struct temporary *temporary, uint64_t size_bytes, struct subject *subject,
                           struct failure *failure)
{
    pid_t parent = getpid();
    *temporary = (struct temporary){0};
    (void)snprintf(temporary->name.text, sizeof temporary->name.text, "bench-%d", parent);
    if (subject->driver && geteuid() != 0)
        return fail(failure, EPERM, "a block device needs root");
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail(failure, errno, "cannot make a pipe: %s", strerror(errno));
    fail(failure, EIO, "the server died before it was ready");
    pid_t pid = fork();
    if (pid == 0)
        _exit(!become_server(parent, ends[1]) || serve(temporary->name.text, size_bytes, subject, failure) < 0);
    if (pid < 0)
        fail(failure, errno, "cannot start a process: %s", strerror(errno));
    temporary->keeper_pid = MAX(pid, 0);

    /* A server prints its URI or its device once it works. */
    close(ends[1]);
    char first;
    bool is_ready = TEMP_FAILURE_RETRY(read(ends[0], &first, 1)) == 1;
    close(ends[0]);
    return is_ready ? locate(temporary->name.text, subject, failure) : -EIO;
}

/* The server is asked again and again, because it refuses while anything, such as udev, has its device open. */
static int temporary_stop(struct temporary *temporary, struct failure *failure)
{
    uint64_t start_ns = clock_now_ns(), next_request_ns = 0;
    while (temporary->keeper_pid && waitpid(temporary->keeper_pid, NULL, WNOHANG) == 0) {
        uint64_t waited_ns = clock_now_ns() - start_ns;
        if (waited_ns > STOP_TIMEOUT_NS)
            return fail(failure, EBUSY, "the temporary disk does not stop; \"weir stop %s\" will say why",
                        temporary->name.text);
        if (waited_ns >= next_request_ns) {
            kill(temporary->keeper_pid, SIGTERM);
            next_request_ns += STOP_REPEAT_NS;
        }
        nanosleep(&(struct timespec){.tv_nsec = STOP_POLL_NS}, NULL);
    }
    temporary->keeper_pid = 0;
    return 0;
}

#define ERASE_LINE "\r\033[K"

/* The running disk, if there is one, that a subject's URI or device leads to. */
struct owner {
    pid_t server_pid;
    char device[32]; /* a block device through which the kernel can reach the same data */
};

static bool is_same_device(const char *path, const char *other_path)
{
    struct stat one, other;
    return stat(path, &one) == 0 && stat(other_path, &other) == 0 && S_ISBLK(one.st_mode) &&
           one.st_rdev == other.st_rdev;
}

/* A target given as a URI or a device may be one of the user's running disks. */
static int find_owner(const struct subject *subject, const struct medium *medium, struct owner *owner,
                      struct failure *failure)
{
    json_t *statuses;
    int error = client_survey(&statuses, failure);
    if (error)
        return error;
    owner->server_pid = medium->peer_pid;
    for (size_t i = 0; i < json_array_size(statuses); i++) {
        const json_t *status = json_array_get(statuses, i);
        if (medium->peer_pid ? report_count(status, "keeper_pid") == (uint64_t)medium->peer_pid
                             : is_same_device(subject->place, report_text(status, "device"))) {
            owner->server_pid = (pid_t)report_count(status, "worker_pid");
            (void)snprintf(owner->device, sizeof owner->device, "%s", report_text(status, "device"));
        }
    }
    json_decref(statuses);
    return 0;
}

static int measure_medium(const struct plan *plan, const struct subject *subject, const struct medium *medium,
                          struct trial *trial)
{
    struct failure *failure = &trial->reason;
    if (medium->size_bytes < DD_BLOCK_BYTES)
        return fail(failure, ERANGE, "%.500s is smaller than one block of 64 KiB; name a larger one", subject->place);
    struct owner owner = {.server_pid = subject->server_pid};
    memcpy(owner.device, plan->device, sizeof owner.device);
    int error = plan->target && !owner.server_pid ? find_owner(subject, medium, &owner, failure) : 0;
    if (error)
        return error;

    /*
     * A target that will be overwritten is claimed as a store would be. So it is refused if it is mounted or in use,
     * and cannot become so meanwhile.
     */
    const struct source_options options = {.text = subject->access == ACCESS_PATH ? subject->place : owner.device};
    bool claims = plan->target && plan->writes && options.text[0];
    struct source claim;
    error = claims ? source_claim(&claim, &options, failure) : 0;
    if (error)
        return error;
    trial->method = medium->method;
    trial->state = TRIAL_FAILED;
    error = phases_run(plan, medium, owner.server_pid, &trial->measurements, failure);
    if (!error)
        trial->state = TRIAL_MEASURED;
    if (claims)
        source_release(&claim, false);
    return error;
}

static int measure(const struct plan *plan, const struct subject *subject, struct trial *trial)
{
    struct medium medium;
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
    int error = medium_open(&medium, plan, subject, &trial->reason);
    if (!error)
        error = measure_medium(plan, subject, &medium, trial);
    medium_close(&medium);
    return error;
}

static void draw_progress(const struct plan *plan, size_t subject_index, const struct trial *trial)
{
    unsigned phase = trial->measurements.current_phase;
    size_t percent = 100 * (subject_index * PHASE_COUNT + phase) / (plan->subject_count * PHASE_COUNT);
    (void)fprintf(stderr, ERASE_LINE "%2zu%% %s: %s", percent, plan->subjects[subject_index].name,
                  trial->method ? phases[phase].title : "starting");
}

/* Returns the signal that interrupted it, or 0. */
static int await_child(pid_t child, const sigset_t *signals, const struct plan *plan, size_t subject_index,
                       struct trial *trial)
{
    const struct timespec interval = {.tv_nsec = PROGRESS_INTERVAL_NS};
    int interruption = 0, status = 0;
    bool drawn = false;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (progress_is_wanted()) {
            draw_progress(plan, subject_index, trial);
            drawn = true;
        }
        int number = sigtimedwait(signals, NULL, isatty(STDERR_FILENO) ? &interval : NULL);
        if (number > 0 && number != SIGCHLD) {
            interruption = number;
            kill(child, SIGKILL);
        }
    }
    if (drawn)
        (void)fputs(ERASE_LINE, stderr);
    if (WIFSIGNALED(status)) {
        trial->state = TRIAL_FAILED;
        fail(&trial->reason, EIO, "the measuring process died: %s", strsignal(WTERMSIG(status)));
    }
    return interruption;
}

static pid_t start_child(const struct plan *plan, const struct subject *subject, struct trial *trial)
{
    pid_t parent = getpid(), child = fork();
    if (child == 0)
        _exit(prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent || measure(plan, subject, trial) < 0);
    if (child < 0)
        fail(&trial->reason, errno, "cannot start a process: %s", strerror(errno));
    return child;
}

static void hold_signals(sigset_t *held, sigset_t *before)
{
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    (void)signal(SIGCHLD, SIG_DFL); /* if it is ignored, a child leaves no status */
    sigemptyset(held);
    sigaddset(held, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        struct sigaction action;
        if (sigaction(endings[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(held, endings[i]);
    }
    pthread_sigmask(SIG_BLOCK, held, before);
}

int trial_run(const struct plan *plan, size_t subject_index, struct trial *trial, struct failure *failure)
{
    sigset_t held, before;
    hold_signals(&held, &before);
    struct subject subject = plan->subjects[subject_index];
    struct temporary temporary = {0};
    bool needs_server =
        !plan->target && (subject.access == ACCESS_CLIENT || subject.access == ACCESS_NBD || subject.driver);
    int error = needs_server ? temporary_start(&temporary, plan->size_bytes, &subject, &trial->reason) : 0;
    pid_t child = error ? -1 : start_child(plan, &subject, trial);
    int interruption = child > 0 ? await_child(child, &held, plan, subject_index, trial) : 0;
    error = temporary_stop(&temporary, failure);
    if (interruption && error)
        log_line("%s", failure->text);
    if (interruption)
        (void)raise(interruption);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}
