/* Takes an image for one server, by starting the processes that hold it. */
#include "store/rbd/rbd.h"

#include "store/rbd/wire.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PREFIX "rbd:"

static bool is_rbd_name(const char *text)
{
    return strncmp(text, PREFIX, strlen(PREFIX)) == 0;
}

/* Takes the text up to the next separator, which must be neither empty nor too long. */
static bool take_part(const char **at, char part[RBD_PART_BYTES])
{
    size_t length = strcspn(*at, "/@");
    if (length == 0 || length >= RBD_PART_BYTES)
        return false;
    memcpy(part, *at, length);
    part[length] = '\0';
    *at += length;
    return true;
}

static bool take_separator(const char **at, char separator)
{
    bool found = **at == separator;
    *at += found;
    return found;
}

static bool parse_name(const char *at, struct rbd_name *name)
{
    if (!take_part(&at, name->pool) || !take_separator(&at, '/') || !take_part(&at, name->image))
        return false;
    if (take_separator(&at, '/')) {
        memcpy(name->space, name->image, sizeof name->space);
        if (!take_part(&at, name->image))
            return false;
    }
    return (!take_separator(&at, '@') || take_part(&at, name->snapshot)) && !*at;
}

static int read_name(struct rbd_remote *remote, struct failure *failure)
{
    const char *rest = remote->text + strlen(PREFIX);
    const char *colon = strchr(rest, ':');
    if (colon && strchr(colon, '='))
        return fail(failure, EINVAL, "cannot open %.*s: options after the name are not read; put them in CEPH_ARGS",
                    (int)MIN(colon - remote->text, RBD_PART_BYTES), remote->text);
    if (!parse_name(rest, &remote->name))
        return fail(failure, EINVAL,
                    "cannot open %.300s: that is no name of an image; write rbd:POOL/[NAMESPACE/]IMAGE[@SNAPSHOT] with "
                    "parts of up to %d bytes, or ./rbd:NAME for a file",
                    remote->text, RBD_PART_BYTES - 1);
    if (remote->name.snapshot[0] && !remote->read_only)
        return fail(failure, EROFS, "cannot write to %s: it is a snapshot; add --read-only", remote->text);
    return 0;
}

/*
 * The children keep every signal blocked, because a signal that stops the server must leave them alive to write its
 * data.
 */
static int start_supervisor(struct source *source, struct rbd_remote *remote)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    source->fd = ends[0];
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t pid = fork();
    if (pid == 0)
        rbd_supervisor_run(remote, ends[1]);
    int error = pid < 0 ? -errno : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    close(ends[1]);
    if (!error)
        ((struct rbd_claim *)source->state)->supervisor_fd = pidfd_open(pid, 0);
    return error;
}

static bool await_readable(int fd, int timeout_ms)
{
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms)) > 0;
}

static int await_report(const struct source *source, struct failure *failure)
{
    struct rbd_report report;
    if (!await_readable(source->fd, RBD_TIMEOUT_SECONDS * 1000))
        return fail(failure, ETIMEDOUT,
                    "cannot open %s: its cluster has not answered in %d seconds; look at \"ceph status\" and try again",
                    source->options.text, RBD_TIMEOUT_SECONDS);
    if (recv(source->fd, &report, sizeof report, 0) != sizeof report)
        return fail(failure, EIO, "cannot open %s: Ceph's client died; add --log-file PATH to CEPH_ARGS to see why",
                    source->options.text);
    if (report.error)
        *failure = report.failure;
    return report.error;
}

static int claim_image(struct source *source, struct failure *failure)
{
    struct rbd_claim *claim = source->state = malloc(sizeof *claim);
    if (!claim)
        return fail_out_of_memory(failure);
    *claim = (struct rbd_claim){.remote = shared_memory_create(sizeof *claim->remote), .supervisor_fd = -1};
    struct rbd_remote *remote = claim->remote;
    if (!remote)
        return fail_out_of_memory(failure);
    remote->text = source->options.text;
    remote->disk_name = source->options.disk_name;
    remote->read_only = source->options.read_only;
    remote->server_pid = getpid();

    int error = read_name(remote, failure);
    if (error)
        return error;
    error = start_supervisor(source, remote);
    if (error)
        return fail(failure, -error, "cannot start a process for %s: %s", remote->text, strerror(-error));
    error = await_report(source, failure);
    if (error)
        return error;
    if (!remote->shape.size_bytes)
        return fail(failure, ENODATA, "cannot open %s: it is empty; give it a size with \"rbd resize\"", remote->text);
    source->size_bytes = remote->shape.size_bytes;
    source->identity = strdup(remote->shape.identity);
    return source->identity ? 0 : fail_out_of_memory(failure);
}

/* Waits, so that the image is free once its server has ended. */
static void release_image(struct source *source)
{
    struct rbd_claim *claim = source->state;
    if (!claim)
        return;
    if (source->fd >= 0)
        (void)shutdown(source->fd, SHUT_WR);
    if (claim->supervisor_fd >= 0) {
        siginfo_t ending;
        (void)await_readable(claim->supervisor_fd, 2 * RBD_RELEASE_MS);
        (void)waitid(P_PIDFD, (id_t)claim->supervisor_fd, &ending, WEXITED | WNOHANG);
        close(claim->supervisor_fd);
    }
    shared_memory_free(claim->remote);
    free(claim);
}

/* The supervisor and the client go on as the program that claimed the image. */
static void hand_over_image(struct handover *handover, struct source *source)
{
    struct rbd_claim *claim = source->state = handover_object(handover, source->state, sizeof *claim);
    if (!claim)
        return;
    claim->remote = handover_shared(handover, "remote", claim->remote, sizeof *claim->remote);
    handover_fd(handover, "supervisor", &claim->supervisor_fd);
}

const struct source_kind rbd_store_kind = {
    .recognises = is_rbd_name,
    .claim = claim_image,
    .open = rbd_store_open,
    .release = release_image,
    .hand_over = hand_over_image,
};
