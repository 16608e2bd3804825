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

static void forget(struct errand *errand)
{
    loop_remove(errand->loop, &errand->report);
    close(errand->report.fd);
    errand->pid = 0;
}

static void report_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct errand *errand = CONTAINER_OF(watch, struct errand, report);
    struct verdict verdict;
    if (read(watch->fd, &verdict, sizeof verdict) != sizeof verdict)
        verdict.error = fail(&verdict.failure, EIO, "the process that attaches and detaches the disk died; try again");
    (void)TEMP_FAILURE_RETRY(waitpid(errand->pid, NULL, 0));
    forget(errand);
    errand->done(errand, &verdict);
}

static _Noreturn void run(struct errand *errand, errand_job *job, int report_fd)
{
    if (errand->prepare)
        errand->prepare(errand);
    struct verdict verdict = {0};
    verdict.error = job(errand->ways, &verdict.failure);
    _exit(write(report_fd, &verdict, sizeof verdict) < 0);
}

static int spawn(struct errand *errand, errand_job *job)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -errno;
    errand->report = (struct loop_watch){.ready = report_arrived, .fd = ends[0]};
    int error = loop_add(errand->loop, &errand->report, EPOLLIN);
    errand->pid = error ? 0 : fork();
    if (errand->pid < 0)
        error = -errno;
    if (!error && errand->pid == 0)
        run(errand, job, ends[1]);
    close(ends[1]);
    if (error)
        forget(errand);
    return error;
}

void errand_start(struct errand *errand, errand_job *job, void (*done)(struct errand *, const struct verdict *))
{
    errand->done = done;
    struct verdict verdict = {0};
    int error = errand->ways->attaching ? spawn(errand, job) : 0;
    if (error)
        verdict.error = fail(&verdict.failure, EIO, "cannot start a process: %s", strerror(-error));
    if (!errand->pid)
        done(errand, &verdict);
}

void errand_abandon(struct errand *errand)
{
    if (!errand->pid)
        return;
    kill(errand->pid, SIGKILL);
    forget(errand);
}
