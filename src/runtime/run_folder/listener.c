/* Makes listening sockets, and replaces those that dead servers have left behind. */
#include "runtime/run_folder/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

static struct sockaddr_un unix_address(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, strnlen(path, SOCKET_PATH_MAX));
    return address;
}

int listener_connect_unix(const char *path, int flags)
{
    if (strlen(path) > SOCKET_PATH_MAX)
        return -ENAMETOOLONG;
    struct sockaddr_un address = unix_address(path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (fd < 0)
        return -errno;
    return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? close_after_error(fd) : fd;
}

static int refuse(const char *place, int error, struct failure *failure)
{
    return fail(failure, -error, "cannot listen on %s: %s", place, strerror(-error));
}

static int clear_dead_socket(const char *path, struct failure *failure)
{
    struct stat file;
    if (lstat(path, &file) < 0)
        return errno == ENOENT ? 0 : refuse(path, -errno, failure);
    if (!S_ISSOCK(file.st_mode))
        return fail(failure, EEXIST, "cannot listen on %s: it exists and is not a socket; choose another path", path);

    int probe = listener_connect_unix(path, SOCK_NONBLOCK);
    if (probe >= 0)
        close(probe);
    if (probe >= 0 || probe == -EAGAIN)
        return fail(failure, EADDRINUSE,
                    "cannot listen on %s: it is in use by a running server; stop that, or choose another path", path);
    if (probe != -ECONNREFUSED)
        return refuse(path, probe, failure);
    return unlink(path) < 0 ? refuse(path, -errno, failure) : 0;
}

static int bind_unix(struct listener *listener, const char *path, struct failure *failure)
{
    struct sockaddr_un address = unix_address(path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return refuse(path, -errno, failure);
    /* The file takes its mode from the socket, so there is no moment at which others may connect. */
    if (fchmod(fd, 0600) < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0)
        return refuse(path, close_after_error(fd), failure);

    struct stat file;
    char *absolute = realpath(path, NULL);
    if (!absolute || lstat(path, &file) < 0 || listen(fd, SOMAXCONN) < 0) {
        int error = close_after_error(fd);
        free(absolute);
        unlink(path);
        return refuse(path, error, failure);
    }
    *listener = (struct listener){.fd = fd, .path = absolute, .device = file.st_dev, .inode = file.st_ino};
    return 0;
}

int listener_open_unix(struct listener *listener, const struct run_folder *folder, const char *path,
                       struct failure *failure)
{
    if (strlen(path) > SOCKET_PATH_MAX)
        return fail(failure, ENAMETOOLONG,
                    "cannot listen on %s: the path is too long for a socket, which allows %d bytes; shorten it with "
                    "WEIR_RUN_DIR or --name",
                    path, SOCKET_PATH_MAX);

    /* Between its bind and its listen a socket looks dead, so servers take turns. */
    int turn = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (turn < 0)
        return refuse(path, -errno, failure);
    if (flock(turn, LOCK_EX) < 0)
        return refuse(path, close_after_error(turn), failure);
    int error = clear_dead_socket(path, failure);
    if (!error)
        error = bind_unix(listener, path, failure);
    close(turn);
    return error;
}

static int bind_tcp(const struct addrinfo *address)
{
    const int on = 1;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
        bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        return close_after_error(fd);
    return fd;
}

int listener_open_tcp(struct listener *listener, const struct addrinfo *addresses, const char *text,
                      struct failure *failure)
{
    int fd = -EADDRNOTAVAIL;
    for (; addresses && (fd == -EADDRNOTAVAIL || fd == -EAFNOSUPPORT); addresses = addresses->ai_next)
        fd = bind_tcp(addresses);
    if (fd == -EADDRINUSE)
        return fail(failure, EADDRINUSE, "cannot listen on %s: the port is in use; choose another, or 0 for any", text);
    if (fd < 0)
        return refuse(text, fd, failure);
    *listener = (struct listener){.fd = fd};
    return 0;
}

void listener_close(struct listener *listener)
{
    if (listener->fd < 0)
        return;
    struct stat file;
    if (listener->path && lstat(listener->path, &file) == 0 && file.st_dev == listener->device &&
        file.st_ino == listener->inode)
        unlink(listener->path);
    free(listener->path);
    close(listener->fd);
    *listener = (struct listener){.fd = -1};
}

void listener_hand_over(struct handover *handover, const char *key, struct listener *listener)
{
    handover_enter(handover, "%s", key);
    handover_fd(handover, "socket", &listener->fd);
    handover_text(handover, "path", &listener->path);
    HANDOVER_VALUE(handover, "device", listener->device);
    HANDOVER_VALUE(handover, "inode", listener->inode);
    handover_leave(handover);
}
