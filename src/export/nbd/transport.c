#include "export/nbd/transport.h"

#include "export/nbd/transport_tls.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    /* Unix sockets do not grow by themselves, and replies that do not fit cost a copy. The kernel doubles this. */
    DEEP_SEND_BUFFER_BYTES = 1 << 20,

    /* A peer that lost power gives its place back after two minutes. */
    KEEPALIVE_IDLE_SECONDS = 60,
    KEEPALIVE_INTERVAL_SECONDS = 10,
    KEEPALIVE_PROBES = 6,
};

/* A socket works without any of these, so a refusal is no reason to turn the client away. */
static void tune(int fd, int level, int option, int value)
{
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

void nbd_transport_open(struct nbd_transport *transport, int fd, bool deep)
{
    transport->fd = fd;
    int domain = AF_UNIX;
    (void)getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    if (domain != AF_UNIX) {
        tune(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        tune(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        tune(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
        tune(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
        tune(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    } else if (deep) {
        tune(fd, SOL_SOCKET, SO_SNDBUF, DEEP_SEND_BUFFER_BYTES);
    }
}

void nbd_transport_close(struct nbd_transport *transport)
{
    if (transport->session)
        nbd_transport_tls_close(transport);
    close(transport->fd);
    *transport = (struct nbd_transport){.fd = -1};
}

ssize_t nbd_transport_receive(struct nbd_transport *transport, void *buffer, size_t length)
{
    if (transport->session)
        return nbd_transport_tls_receive(transport, buffer, length);
    ssize_t received = recv(transport->fd, buffer, length, 0);
    return received < 0 ? -errno : received;
}

ssize_t nbd_transport_send(struct nbd_transport *transport, struct iovec *segments, size_t count)
{
    if (transport->session)
        return nbd_transport_tls_send(transport, segments, count);
    struct msghdr message = {.msg_iov = segments, .msg_iovlen = count};
    ssize_t sent = sendmsg(transport->fd, &message, MSG_NOSIGNAL);
    return sent < 0 ? -errno : sent;
}
