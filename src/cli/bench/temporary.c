#include "cli/bench/temporary.h"

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "cli/client/client.h"
#include "cli/commands/commands.h"
#include "server/frontend/frontend.h"
#include "server/server.h"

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

/* In the foreground even with a block device, so that it stays this process's child. */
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
        error = settings_finish(&request.settings, failure);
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

int temporary_start(struct temporary *temporary, uint64_t size_bytes, struct subject *subject, struct failure *failure)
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

/* It is asked again and again, because it refuses while anything, such as udev, has its device open. */
int temporary_stop(struct temporary *temporary, struct failure *failure)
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
