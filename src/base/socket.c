/* Work on sockets that several folders need: accepting connections, and passing descriptors. */
#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#define PAUSE_NS (20 * MILLISECOND_NS)

static void pause_accepting(struct acceptor *acceptor)
{
    loop_remove(acceptor->loop, &acceptor->watch);
    loop_set_timer(acceptor->loop, &acceptor->pause, clock_now_ns() + PAUSE_NS);
}

static void resume_accepting(struct loop_timer *timer)
{
    struct acceptor *acceptor = CONTAINER_OF(timer, struct acceptor, pause);
    if (loop_add(acceptor->loop, &acceptor->watch, EPOLLIN) < 0)
        pause_accepting(acceptor);
}

static void client_waiting(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct acceptor *acceptor = CONTAINER_OF(watch, struct acceptor, watch);
    if (acceptor->must_wait && acceptor->must_wait(acceptor)) {
        pause_accepting(acceptor);
        return;
    }
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0)
        acceptor->admit(acceptor, fd);
    else if (errno != EAGAIN && errno != ECONNABORTED)
        pause_accepting(acceptor); /* out of descriptors, say: the client stays queued, so trying again would spin */
}

int acceptor_open(struct acceptor *acceptor, struct loop *loop, int listening_fd)
{
    acceptor->loop = loop;
    acceptor->watch = (struct loop_watch){.ready = client_waiting, .fd = listening_fd};
    acceptor->pause.expired = resume_accepting;
    return loop_add(loop, &acceptor->watch, EPOLLIN);
}

void acceptor_close(struct acceptor *acceptor)
{
    if (!acceptor->loop)
        return;
    loop_remove(acceptor->loop, &acceptor->watch);
    loop_set_timer(acceptor->loop, &acceptor->pause, NEVER_NS);
    acceptor->loop = NULL;
}

union ancillary {
    struct cmsghdr header;
    char room[CMSG_SPACE(PASSING_PACKET_FDS * sizeof(int))];
};

ssize_t passing_send(int socket_fd, const void *bytes, size_t length, int flags, const int *fds, unsigned fd_count)
{
    struct iovec segment = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &segment, .msg_iovlen = 1};
    union ancillary ancillary;
    if (fd_count > 0) {
        size_t fd_bytes = fd_count * sizeof *fds;
        memset(&ancillary, 0, CMSG_SPACE(fd_bytes));
        ancillary.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(fd_bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(ancillary.room + CMSG_LEN(0), fds, fd_bytes);
        message.msg_control = &ancillary;
        message.msg_controllen = CMSG_SPACE(fd_bytes);
    }
    ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket_fd, &message, flags | MSG_NOSIGNAL));
    return sent < 0 ? -errno : sent;
}

static void keep_descriptors(struct passed_fds *fds, const struct cmsghdr *part)
{
    for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
        if (fds->count < PASSING_MAX_FDS) {
            fds->all[fds->count++] = fd;
        } else {
            close(fd);
            fds->some_lost = true;
        }
    }
}

ssize_t passing_receive(int socket_fd, void *bytes, size_t length, int flags, struct passed_fds *fds)
{
    union ancillary ancillary;
    struct iovec segment = {bytes, length};
    struct msghdr message = {
        .msg_iov = &segment, .msg_iovlen = 1, .msg_control = &ancillary, .msg_controllen = sizeof ancillary};
    ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket_fd, &message, flags | MSG_CMSG_CLOEXEC));
    if (got < 0)
        return -errno;
    if (message.msg_flags & MSG_CTRUNC)
        fds->some_lost = true;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part))
        if (part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS)
            keep_descriptors(fds, part);
    return got;
}

unsigned passing_receive_many(int socket_fd, int *fds, unsigned room)
{
    ASSERT(room <= PASSING_PACKET_FDS);
    union ancillary ancillary;
    struct iovec segment = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &segment,
                             .msg_iovlen = 1,
                             .msg_control = &ancillary,
                             .msg_controllen = CMSG_LEN(room * sizeof *fds)};
    if (recvmsg(socket_fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0 || !CMSG_FIRSTHDR(&message))
        return 0;
    size_t fd_bytes = ancillary.header.cmsg_len - CMSG_LEN(0);
    memcpy(fds, ancillary.room + CMSG_LEN(0), fd_bytes);
    return (unsigned)(fd_bytes / sizeof *fds);
}

int passing_take(struct passed_fds *fds, unsigned index)
{
    if (index >= fds->count)
        return -1;
    int fd = fds->all[index];
    fds->all[index] = -1;
    return fd;
}

void passing_close(struct passed_fds *fds)
{
    for (unsigned i = 0; i < fds->count; i++)
        if (fds->all[i] >= 0)
            close(fds->all[i]);
    *fds = (struct passed_fds){0};
}

int descriptor_reopen(int fd, int flags)
{
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int reopened = open(path, flags | O_CLOEXEC);
    return reopened < 0 ? -errno : reopened;
}

int close_after_error(int fd)
{
    int error = -errno;
    close(fd);
    return error;
}

bool socket_address_is_local(const struct sockaddr *address)
{
    const void *whole = address;
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)whole)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)whole)->sin6_addr);
    return address->sa_family == AF_UNIX;
}

pid_t socket_peer_pid(int socket_fd)
{
    struct ucred peer;
    return getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 ? peer.pid : 0;
}
