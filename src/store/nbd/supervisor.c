/*
 * The supervisor: a process that keeps one qemu-nbd running for a claimed image.
 *
 * qemu-nbd runs without --persistent, so it closes the image and ends when its last client has gone. The supervisor is
 * an idle client, which keeps it alive between two workers. So qemu-nbd needs no signal to end cleanly, can have all of
 * them blocked, and cannot outlive both the supervisor and the server.
 *
 * A new qemu-nbd starts only when the last one has been waited for. Its I/O is done by threads, so none is left then.
 */
#include "base/base.h"
#include "store/nbd/internal.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * The supervisor's descriptors. qemu-nbd inherits the first two: the socket at the number that socket activation
 * prescribes, and the claim, so that the image stays locked for as long as qemu-nbd could write to it.
 */
enum { LISTENING_FD = STDERR_FILENO + 1, CLAIM_FD, CONTROL_FD, SOCKET_FD, FIRST_FREE_FD };

enum { PAUSE_MS = 250, OUTPUT_BYTES = 512, EXIT_NOT_INSTALLED = 127 };

struct supervisor {
    const struct image_service *service;
    bool is_direct; /* qemu-nbd is to go round the page cache */
    pid_t pid;
    int pid_fd;
    struct nbd_link link;
};

/* Closes every other descriptor, since the claimer's locks and pipes must close when the claimer does. */
static bool arrange_descriptors(const struct image_service *service)
{
    struct nbd_remote *remote = service->source->state;
    int kept[] = {service->listening_fd, service->source->fd, service->control_fd, remote->socket_fd};
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        kept[i] = fcntl(kept[i], F_DUPFD, FIRST_FREE_FD);
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        if (dup2(kept[i], LISTENING_FD + (int)i) < 0)
            return false;
    remote->socket_fd = SOCKET_FD;
    closefrom(FIRST_FREE_FD);
    (void)close_range(STDIN_FILENO, STDERR_FILENO, 0);
    return open("/dev/null", O_RDWR) == STDIN_FILENO && dup2(STDIN_FILENO, STDOUT_FILENO) >= 0 &&
           dup2(STDIN_FILENO, STDERR_FILENO) >= 0 && chdir("/") == 0;
}

/* Weir holds the locks of the image itself. QEMU still locks the backing files, which do not inherit `locking`. */
static char *describe_image(const struct image_service *service)
{
    char *options = NULL;
    size_t length;
    FILE *stream = open_memstream(&options, &length);
    if (!stream)
        return NULL;
    (void)fprintf(stream, "driver=%s,file.driver=%s,file.locking=off,file.filename=", service->format,
                  service->is_device ? "host_device" : "file");
    /* In QEMU's options, a comma in a value is written twice. */
    for (const char *at = service->path; *at; at++)
        (void)fprintf(stream, *at == ',' ? "%c," : "%c", *at);
    return fclose(stream) == 0 ? options : NULL;
}

static _Noreturn void become_qemu_nbd(const struct supervisor *supervisor, int output_fd)
{
    const struct image_service *service = supervisor->service;
    const char *const words[] = {
        "qemu-nbd",
        "--shared=2",
        "--aio=threads",
        supervisor->is_direct ? "--cache=none" : "--cache=writeback",
        service->source->options.read_only ? "--read-only" : "--discard=unmap",
        "--image-opts",
        describe_image(service),
        NULL,
    };
    char own_pid[32];
    (void)snprintf(own_pid, sizeof own_pid, "LISTEN_PID=%d", getpid());
    const char *const environment[] = {"LISTEN_FDS=1", own_pid, NULL};
    (void)dup2(output_fd, STDERR_FILENO);
    closefrom(CONTROL_FD);
    execvpe(words[0], (char *const *)words, (char *const *)environment);
    int code = errno;
    dprintf(STDERR_FILENO, "it cannot be run: %s", strerror(code));
    _exit(code == ENOENT ? EXIT_NOT_INSTALLED : EXIT_FAILURE);
}

/* Hangs up, gives qemu-nbd that long to end by itself, and returns its status. */
static int end_qemu_nbd(struct supervisor *supervisor, int timeout_ms)
{
    nbd_link_close(&supervisor->link);
    if (supervisor->pid_fd >= 0) {
        (void)poll(&(struct pollfd){supervisor->pid_fd, POLLIN, 0}, 1, timeout_ms);
        close(supervisor->pid_fd);
    }
    kill(supervisor->pid, SIGKILL);
    int status = 0;
    (void)waitpid(supervisor->pid, &status, 0);
    return status;
}

/* Makes the failure from what qemu-nbd printed, if it printed anything. */
static int explain_end(const char *name, int status, int output_fd, int error, struct failure *failure)
{
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NOT_INSTALLED)
        return fail(failure, ENOPKG, "cannot open %s: qemu-nbd is missing; install qemu-utils", name);
    char output[OUTPUT_BYTES + 1] = "";
    if (pread(output_fd, output, OUTPUT_BYTES, 0) <= 0 || !output[0])
        return error;
    /* qemu-nbd begins with its own name, and then repeats its options in quotes. */
    const char *after_options = strstr(output, "': ");
    const char *cause = after_options ? after_options + strlen("': ") : output;
    return fail(failure, EIO, "cannot open %s: qemu-nbd says \"%.*s\"; see what \"qemu-img info\" makes of it", name,
                (int)strcspn(cause, "\n"), cause);
}

/* A file for qemu-nbd's messages, which keeps only the first of them. Returns -1 if there is none. */
static int create_output(void)
{
    int fd = memfd_create("weir-qemu-nbd-output", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && ftruncate(fd, OUTPUT_BYTES) == 0)
        (void)fcntl(fd, F_ADD_SEALS, F_SEAL_GROW);
    return fd;
}

/* qemu-nbd opens the image by name, and must never be given another file that has taken that name. */
static bool has_kept_its_name(const struct image_service *service)
{
    struct stat claimed, named;
    return fstat(CLAIM_FD, &claimed) == 0 && stat(service->path, &named) == 0 && claimed.st_dev == named.st_dev &&
           claimed.st_ino == named.st_ino;
}

/* Returns once qemu-nbd has opened the image. After a failure there is no qemu-nbd. */
static int start_qemu_nbd(struct supervisor *supervisor, struct failure *failure)
{
    const struct source *source = supervisor->service->source;
    const char *name = source->options.text;
    if (!has_kept_its_name(supervisor->service))
        return fail(failure, ESTALE, "cannot open %s: that name has passed to another file; try again", name);
    int output_fd = create_output();
    supervisor->pid = output_fd < 0 ? -1 : fork();
    if (supervisor->pid == 0)
        become_qemu_nbd(supervisor, output_fd);
    supervisor->pid_fd = supervisor->pid < 0 ? -1 : pidfd_open(supervisor->pid, 0);
    int error = supervisor->pid_fd < 0 ? fail(failure, errno, "cannot start qemu-nbd for %s: %s", name, strerror(errno))
                                       : nbd_link_dial(&supervisor->link, source, supervisor->pid_fd, failure);
    if (error && supervisor->pid > 0)
        error = explain_end(name, end_qemu_nbd(supervisor, 0), output_fd, error, failure);
    if (output_fd >= 0)
        close(output_fd);
    return error;
}

/* Hangs up on the connections that wait for a qemu-nbd which did not start, so that their operations fail promptly. */
static void turn_clients_away(void)
{
    int fd;
    while (poll(&(struct pollfd){LISTENING_FD, POLLIN, 0}, 1, 0) > 0 && (fd = accept(LISTENING_FD, NULL, NULL)) >= 0)
        close(fd);
}

/* Returns whether the server has let go of the image. It returns early when `pid_fd`, which may be -1, is readable. */
static bool await_release(int pid_fd, int timeout_ms)
{
    struct pollfd watched[] = {{CONTROL_FD, POLLRDHUP, 0}, {pid_fd, POLLIN, 0}};
    return TEMP_FAILURE_RETRY(poll(watched, COUNT_OF(watched), timeout_ms)) > 0 && watched[0].revents;
}

/* Each start is tried with direct I/O first, which the file system of the image or of a backing file may lack. */
static int start_either_way(struct supervisor *supervisor, struct failure *failure)
{
    supervisor->is_direct = true;
    int error = start_qemu_nbd(supervisor, failure);
    if (!error || error == -ETIMEDOUT)
        return error;
    turn_clients_away();
    supervisor->is_direct = false;
    error = start_qemu_nbd(supervisor, failure);
    if (error)
        turn_clients_away();
    return error;
}

_Noreturn void image_supervisor_run(const struct image_service *service)
{
    (void)prctl(PR_SET_NAME, "weir-qemu-super");
    /* If SIGCHLD were ignored, qemu-nbd's process id could be reused before it is waited for. */
    (void)signal(SIGCHLD, SIG_DFL);
    if (!arrange_descriptors(service))
        _exit(EXIT_FAILURE);
    struct supervisor supervisor = {.service = service};
    struct image_report report = {0};
    report.error = start_either_way(&supervisor, &report.failure);
    (void)send(CONTROL_FD, &report, sizeof report, MSG_NOSIGNAL);
    if (report.error)
        _exit(EXIT_FAILURE);
    for (int error = 0;; error = start_either_way(&supervisor, &report.failure)) {
        if (!error) {
            (void)await_release(supervisor.pid_fd, -1);
            (void)end_qemu_nbd(&supervisor, IMAGE_CLOSE_MS);
        }
        if (await_release(-1, PAUSE_MS))
            _exit(EXIT_SUCCESS);
    }
}
