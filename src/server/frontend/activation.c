#include "server/frontend/activation.h"

#include <errno.h>
#include <string.h>
#include <systemd/sd-daemon.h>

union address {
    struct sockaddr any;
    struct sockaddr_un local;
    struct sockaddr_storage room; /* also a zero after the longest path */
};

static int check_socket(int fd, bool exposed, struct failure *failure)
{
    union address address = {.room = {0}};
    if (sd_is_socket(fd, AF_UNSPEC, SOCK_STREAM, true) <= 0 ||
        getsockname(fd, &address.any, &(socklen_t){sizeof address}) < 0)
        return fail(failure, ENOTSOCK,
                    "descriptor %d of LISTEN_FDS is not a listening stream socket; use ListenStream= and Accept=no",
                    fd);
    if (!exposed && !listener_is_local(&address.any))
        return fail(failure, EINVAL,
                    "anyone who can reach the socket of LISTEN_FDS could use the disk; bind it to 127.0.0.1, or add "
                    "--tls-certificates, --tls-psk or --insecure");
    return 0;
}

/* NULL for TCP, and for an abstract name. */
static char *path_of(int fd)
{
    union address address = {.room = {0}};
    if (getsockname(fd, &address.any, &(socklen_t){sizeof address}) < 0 || address.any.sa_family != AF_UNIX ||
        !address.local.sun_path[0])
        return NULL;
    return strndup(address.local.sun_path, sizeof address.local.sun_path);
}

int activation_take(struct listener *listeners, unsigned room, bool exposed, struct failure *failure)
{
    int count = sd_listen_fds(true);
    if (count < 0)
        return fail(failure, EBADF, "cannot take the sockets of LISTEN_FDS: %s; unset it", strerror(-count));
    if ((unsigned)count > room)
        return fail(failure, EMFILE, "LISTEN_FDS hands over %d sockets; give at most %u", count, room);
    for (int i = 0; i < count; i++) {
        int error = check_socket(SD_LISTEN_FDS_START + i, exposed, failure);
        if (error)
            return error;
    }
    for (int i = 0; i < count; i++)
        listeners[i] = (struct listener){.fd = SD_LISTEN_FDS_START + i, .path = path_of(SD_LISTEN_FDS_START + i)};
    return count;
}
