/*
 * Takes an image in a format other than raw for one server, and starts the processes that serve it.
 *
 * Weir locks the file as it does a raw one. From then on the image is an NBD export like any other, with the same
 * fence, on a socket that nobody else can reach.
 */
#include "store/nbd/nbd.h"

#include "base/base.h"
#include "store/file/file.h"
#include "store/nbd/internal.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* These are QEMU's names. Its manual recommends only qcow2 for writing, and offers the others for conversion. */
static const struct image_format {
    const char *name;
    bool is_writable;
} formats[] = {{"qcow2", true}, {"vmdk", false}, {"vhdx", false}, {"vdi", false}, {"vpc", false}};

static const struct image_format *format_of(const char *text)
{
    for (const struct image_format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (strncmp(text, format->name, strlen(format->name)) == 0 && text[strlen(format->name)] == ':')
            return format;
    return NULL;
}

static bool is_image_name(const char *text)
{
    return format_of(text) != NULL;
}

static int claim_file(struct source *source, const struct image_format *format, const char *path,
                      struct failure *failure)
{
    const struct source_options *options = &source->options;
    if (!format->is_writable && !options->read_only)
        return fail(failure, EROFS,
                    "cannot write to %s: %s images are only read; add --overlay or --read-only, or convert it with "
                    "\"qemu-img convert\"",
                    options->text, format->name);
    if (access(path, F_OK) < 0 && errno == ENOENT)
        return fail(failure, ENOENT,
                    "cannot open %s: it does not exist; check the path, or make the image with \"qemu-img create\"",
                    options->text);
    int fd =
        file_claim(&(struct file_options){.path = path, .read_only = options->read_only}, &source->created, failure);
    if (fd < 0)
        return fd;
    source->fd = fd;
    char real[PATH_MAX];
    if (asprintf(&source->identity, "%s:%s", format->name, realpath(path, real) ? real : path) >= 0)
        return 0;
    source->identity = NULL;
    return fail_out_of_memory(failure);
}

/*
 * The socket is bound in a private folder, and both lose their names at once. It can then be reached only through
 * remote->socket_fd, and nothing is left behind by a crash. An abstract socket would be open to every user.
 */
static int listen_in(const char *parent, int listening_fd, struct nbd_remote *remote)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char folder[32];
    (void)snprintf(folder, sizeof folder, "%s/weir-XXXXXX", parent);
    if (!mkdtemp(folder))
        return -errno;
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    if (bind(listening_fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(listening_fd, SOMAXCONN) == 0)
        remote->socket_fd = open(address.sun_path, O_PATH | O_CLOEXEC);
    int error = remote->socket_fd < 0 ? -errno : 0;
    (void)unlink(address.sun_path);
    (void)rmdir(folder);
    return error;
}

/* The children keep the signals blocked, because a signal that stops the server must leave them to write its data. */
static int fork_supervisor(struct image_service *service, struct nbd_remote *remote)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    remote->control_fd = ends[0];
    service->control_fd = ends[1];
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t pid = fork();
    if (pid == 0)
        image_supervisor_run(service);
    int error = pid < 0 ? -errno : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    close(ends[1]);
    if (!error)
        remote->supervisor_fd = pidfd_open(pid, 0);
    return error;
}

static int start_supervisor(struct source *source, const struct image_format *format, const char *path)
{
    struct nbd_remote *remote = source->state;
    char folder[PATH_MAX] = "", absolute[2 * PATH_MAX];
    struct stat status;
    if (fstat(source->fd, &status) < 0 || (path[0] != '/' && !getcwd(folder, sizeof folder)))
        return -errno;
    (void)snprintf(absolute, sizeof absolute, "%s%s%s", folder, folder[0] ? "/" : "", path);
    remote->needs_name = !source->options.read_only && S_ISREG(status.st_mode);

    struct image_service service = {
        .source = source,
        .format = format->name,
        .path = absolute,
        .is_device = S_ISBLK(status.st_mode),
        .listening_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
    };
    if (service.listening_fd < 0)
        return -errno;
    /* /dev/shm comes first, as it is there early in a boot, and stays mounted at a shutdown. */
    int error = listen_in("/dev/shm", service.listening_fd, remote);
    if (error)
        error = listen_in("/tmp", service.listening_fd, remote);
    if (!error)
        error = fork_supervisor(&service, remote);
    close(service.listening_fd);
    return error;
}

static int await_report(const struct source *source, struct failure *failure)
{
    const struct nbd_remote *remote = source->state;
    struct image_report report;
    if (TEMP_FAILURE_RETRY(recv(remote->control_fd, &report, sizeof report, 0)) != sizeof report)
        return fail(failure, EIO, "cannot open %s: the process that starts qemu-nbd died; try again",
                    source->options.text);
    if (report.error)
        *failure = report.failure;
    return report.error;
}

static int claim_image(struct source *source, struct failure *failure)
{
    const char *text = source->options.text;
    const struct image_format *format = format_of(text);
    const char *path = text + strlen(format->name) + 1;
    int error = claim_file(source, format, path, failure);
    if (!error)
        error = nbd_remote_create(source, failure);
    if (error)
        return error;
    error = start_supervisor(source, format, path);
    if (error)
        return fail(failure, -error, "cannot start qemu-nbd for %s: %s", text, strerror(-error));
    struct nbd_link link;
    error = await_report(source, failure);
    if (!error)
        error = nbd_remote_measure(source, &link, failure);
    if (!error)
        nbd_link_close(&link);
    return error;
}

/* Waits, so that the image is closed and free once its server has ended. */
static void release_image(struct source *source)
{
    struct nbd_remote *remote = source->state;
    if (!remote)
        return;
    /* qemu-nbd ends when its last client has gone, and the fence may still hold a connection open. */
    nbd_fence_hang_up(&remote->fence);
    if (remote->supervisor_fd >= 0) {
        siginfo_t ending;
        (void)shutdown(remote->control_fd, SHUT_WR);
        (void)TEMP_FAILURE_RETRY(poll(&(struct pollfd){remote->supervisor_fd, POLLIN, 0}, 1, 2 * IMAGE_CLOSE_MS));
        (void)waitid(P_PIDFD, (id_t)remote->supervisor_fd, &ending, WEXITED | WNOHANG);
    }
    nbd_remote_destroy(source);
}

const struct source_kind image_store_kind = {
    .recognises = is_image_name,
    .claim = claim_image,
    .open = nbd_store_open,
    .release = release_image,
    .hand_over = nbd_remote_hand_over,
};
