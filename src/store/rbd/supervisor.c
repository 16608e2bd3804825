/* The supervisor: a process that keeps one client of the cluster running for a claimed image. */
#include "store/rbd/wire.h"

#include "rbd_paths.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MODULE "weir-rbd.so"
#define QUOTE(name) #name
#define NAME_OF(macro) QUOTE(macro)

enum { CONTROL_FD = STDERR_FILENO + 1, PAUSE_MS = 250 };

/* A program may lie in a folder that others write to, so a module beside it counts only if it has the same owner. */
static bool find_beside_program(char path[PATH_MAX + sizeof MODULE])
{
    struct stat program;
    struct stat module;
    if (!realpath("/proc/self/exe", path) || stat(path, &program) < 0)
        return false;
    memcpy(strrchr(path, '/') + 1, MODULE, sizeof MODULE);
    return lstat(path, &module) == 0 && module.st_uid == program.st_uid;
}

static int run_module(struct rbd_remote *remote, struct failure *failure)
{
    char beside[PATH_MAX + sizeof MODULE];
    const char *path = find_beside_program(beside) ? beside : RBD_MODULE_FOLDER "/" MODULE;
    if (access(path, F_OK) < 0)
        return fail(failure, ENOPKG,
                    "cannot open %s: Weir's module for Ceph, %s, is missing; install weir-ceph, or install "
                    "librbd-dev and build Weir afresh",
                    remote->text, path);
    void *module = dlopen(path, RTLD_NOW);
    if (!module)
        return fail(failure, ENOPKG, "cannot open %s: Weir's module for Ceph does not load: %s; install librbd1",
                    remote->text, dlerror());
    typeof(RBD_MODULE_ENTRY) *entry = dlsym(module, NAME_OF(RBD_MODULE_ENTRY));
    if (!entry)
        return fail(failure, ENOPKG, "cannot open %s: %s belongs to another version of Weir; install Weir afresh",
                    remote->text, path);
    entry(remote, CONTROL_FD);
    return 0;
}

static _Noreturn void become_client(struct rbd_remote *remote)
{
    (void)prctl(PR_SET_NAME, "weir-rbd");
    struct rbd_report report = {0};
    report.error = run_module(remote, &report.failure);
    if (report.error && !remote->claimed)
        (void)send(CONTROL_FD, &report, sizeof report, MSG_NOSIGNAL);
    _exit(EXIT_SUCCESS);
}

static bool await_control_shutdown(int timeout_ms)
{
    return poll(&(struct pollfd){.fd = CONTROL_FD, .events = POLLRDHUP}, 1, timeout_ms) > 0;
}

/* Returns when the client is gone. */
static void watch_client(const struct rbd_remote *remote, pid_t pid)
{
    struct pollfd watched[] = {{.fd = pidfd_open(pid, 0), .events = POLLIN}, {.fd = CONTROL_FD, .events = POLLRDHUP}};
    if (watched->fd >= 0) {
        (void)TEMP_FAILURE_RETRY(poll(watched, COUNT_OF(watched), -1));
        (void)poll(watched, 1, remote->claimed ? RBD_RELEASE_MS : 0);
        close(watched->fd);
    }
    kill(pid, SIGKILL);
    (void)waitpid(pid, NULL, 0);
}

/*
 * Closes every other descriptor, since the claimer's locks and pipes must close when the claimer does. The standard
 * streams go to /dev/null, since librados would print to them.
 */
static bool keep_only_control(int control_fd)
{
    if (dup2(control_fd, CONTROL_FD) < 0)
        return false;
    closefrom(CONTROL_FD + 1);
    for (int fd = 0; fd < CONTROL_FD; fd++)
        close(fd);
    return open("/dev/null", O_RDWR) == STDIN_FILENO && dup2(STDIN_FILENO, STDOUT_FILENO) >= 0 &&
           dup2(STDIN_FILENO, STDERR_FILENO) >= 0;
}

_Noreturn void rbd_supervisor_run(struct rbd_remote *remote, int control_fd)
{
    (void)prctl(PR_SET_NAME, "weir-rbd-super");
    /* If SIGCHLD were ignored, a client's process id could be reused before it is waited for. */
    (void)signal(SIGCHLD, SIG_DFL);
    if (!keep_only_control(control_fd))
        _exit(EXIT_FAILURE);
    do {
        pid_t pid = fork();
        if (pid == 0)
            become_client(remote);
        if (pid > 0)
            watch_client(remote, pid);
    } while (remote->claimed && !remote->permanent_error && !await_control_shutdown(PAUSE_MS));
    _exit(EXIT_SUCCESS);
}
