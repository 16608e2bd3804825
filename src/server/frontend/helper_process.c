#include "server/frontend/helper_process.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

_Static_assert(sizeof(struct verdict) <= PIPE_BUF, "a verdict arrives whole");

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
    struct verdict verdict;
    if (read(watch->fd, &verdict, sizeof verdict) != sizeof verdict)
        verdict.error = fail(&verdict.failure, EIO, "the process that attaches and detaches the disk died; try again");
    (void)TEMP_FAILURE_RETRY(waitpid(helper->pid, NULL, 0));
    forget(helper);
    helper->done(helper, &verdict);
}

static _Noreturn void run(struct helper *helper, helper_job *job, int report_fd)
{
    if (helper->prepare)
        helper->prepare(helper);
    struct verdict verdict = {0};
    verdict.error = job(helper->ways, &verdict.failure);
    _exit(write(report_fd, &verdict, sizeof verdict) < 0);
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

void helper_start(struct helper *helper, helper_job *job, void (*done)(struct helper *, const struct verdict *))
{
    helper->done = done;
    struct verdict verdict = {0};
    int error = helper->ways->attaching ? spawn(helper, job) : 0;
    if (error)
        verdict.error = fail(&verdict.failure, EIO, "cannot start a process: %s", strerror(-error));
    if (!helper->pid)
        done(helper, &verdict);
}

void helper_abandon(struct helper *helper)
{
    if (!helper->pid)
        return;
    kill(helper->pid, SIGKILL);
    forget(helper);
}
