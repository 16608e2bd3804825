/* Runs an attach or a detach in a process of its own, which reports through a pipe. frontend.h says why. */
#include "server/frontend/frontend.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

_Static_assert(sizeof(struct outcome) <= PIPE_BUF, "an outcome arrives whole");

static void forget(struct helper *helper)
{
    loop_remove(helper->loop, &helper->report);
    close(helper->report.fd);
    helper->pid = 0;
}

static void report_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct helper *helper = CONTAINER_OF(watch, struct helper, report);
    struct outcome outcome;
    if (read(watch->fd, &outcome, sizeof outcome) != sizeof outcome)
        outcome.error = fail(&outcome.failure, EIO, "the process that attaches and detaches the disk died; try again");
    (void)TEMP_FAILURE_RETRY(waitpid(helper->pid, NULL, 0));
    forget(helper);
    helper->done(helper, &outcome);
}

static _Noreturn void run(struct helper *helper, helper_job *job, int report_fd)
{
    if (helper->prepare)
        helper->prepare(helper);
    struct outcome outcome = {0};
    outcome.error = job(helper->frontends, &outcome.failure);
    _exit(write(report_fd, &outcome, sizeof outcome) < 0);
}

static int spawn(struct helper *helper, helper_job *job)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -errno;
    helper->report = (struct loop_watch){.ready = report_arrived, .fd = ends[0]};
    int error = loop_add(helper->loop, &helper->report, EPOLLIN);
    helper->pid = error ? 0 : fork();
    if (helper->pid < 0)
        error = -errno;
    if (!error && helper->pid == 0)
        run(helper, job, ends[1]);
    close(ends[1]);
    if (error)
        forget(helper);
    return error;
}

void helper_start(struct helper *helper, helper_job *job, void (*done)(struct helper *, const struct outcome *))
{
    helper->done = done;
    struct outcome outcome = {0};
    int error = frontends_need_helper(helper->frontends) ? spawn(helper, job) : 0;
    if (error)
        outcome.error = fail(&outcome.failure, EIO, "cannot start a process: %s", strerror(-error));
    if (!helper->pid)
        done(helper, &outcome);
}

void helper_abandon(struct helper *helper)
{
    if (!helper->pid)
        return;
    kill(helper->pid, SIGKILL);
    forget(helper);
}
