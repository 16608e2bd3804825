#include "store/nbd_fence.h"

#include "base/macros.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    PROBE_SECONDS = 5,
    DEAD_AFTER_MS = 20000, /* shorter notices sooner, but cuts more links that would have mended, unfenced */
    DEAD_AFTER_ATTEMPTS = 2,
    CHECK_EVERY_MS = 1000,
};

struct parcel {
    struct msghdr message;
    struct iovec segment;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void parcel_init(struct parcel *parcel)
{
    *parcel = (struct parcel){
        .message = {.msg_iov = &parcel->segment,
                    .msg_iovlen = 1,
                    .msg_control = parcel->control,
                    .msg_controllen = sizeof parcel->control},
        .segment = {&parcel->byte, 1},
    };
}

int nbd_fence_create(struct nbd_fence *fence)
{
    return socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, fence->ends) < 0 ? -errno : 0;
}

void nbd_fence_destroy(struct nbd_fence *fence)
{
    close(fence->ends[0]);
    close(fence->ends[1]);
}

/* Fails harmlessly on a socket that is not TCP. */
static void probe_when_idle(int socket_fd)
{
    const int on = 1;
    const int seconds = PROBE_SECONDS;
    (void)setsockopt(socket_fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    (void)setsockopt(socket_fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
    (void)setsockopt(socket_fd, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds);
}

int nbd_fence_keep(const struct nbd_fence *fence, int socket_fd)
{
    probe_when_idle(socket_fd);
    struct parcel parcel;
    parcel_init(&parcel);
    const struct cmsghdr header = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(parcel.control, &header, sizeof header);
    memcpy(parcel.control + CMSG_LEN(0), &socket_fd, sizeof socket_fd);
    return sendmsg(fence->ends[0], &parcel.message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

bool nbd_fence_cut_if_dead(int socket_fd)
{
    struct tcp_info info;
    socklen_t length = sizeof info;
    if (getsockopt(socket_fd, IPPROTO_TCP, TCP_INFO, &info, &length) < 0 || info.tcpi_last_ack_recv < DEAD_AFTER_MS ||
        MAX(info.tcpi_retransmits, info.tcpi_probes) < DEAD_AFTER_ATTEMPTS)
        return false;
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    (void)connect(socket_fd, &nowhere, sizeof nowhere);
    return true;
}

static int await_end(int socket_fd, int cancel_fd)
{
    (void)shutdown(socket_fd, SHUT_WR);
    for (;;) {
        char replies[16 * KIB];
        ssize_t got = recv(socket_fd, replies, sizeof replies, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN) || nbd_fence_cut_if_dead(socket_fd))
            return 0;
        struct pollfd waits[] = {{socket_fd, POLLIN, 0}, {cancel_fd, POLLIN, 0}};
        if (poll(waits, COUNT_OF(waits), CHECK_EVERY_MS) > 0 && waits[1].revents)
            return -ECANCELED;
    }
}

int nbd_fence_await(const struct nbd_fence *fence, int cancel_fd)
{
    struct parcel parcel;
    parcel_init(&parcel);
    /* Only a look, so that the socket is still there if this process dies while it waits. */
    if (recvmsg(fence->ends[1], &parcel.message, MSG_PEEK | MSG_CMSG_CLOEXEC) < 0)
        return errno == EAGAIN ? 0 : -errno;
    if (parcel.message.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    int socket_fd;
    memcpy(&socket_fd, parcel.control + CMSG_LEN(0), sizeof socket_fd);
    int error = await_end(socket_fd, cancel_fd);
    close(socket_fd);
    if (!error && recv(fence->ends[1], &parcel.byte, 1, 0) < 0)
        return -errno;
    return error;
}
