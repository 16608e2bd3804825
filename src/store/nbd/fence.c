/* Keeps a copy of each connection's socket, and ends the old connection before a new one begins. See internal.h. */
#include "base/base.h"
#include "store/nbd/internal.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <linux/unix_diag.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* How long a change that cannot be fenced is given to land. Longer is safer, but the disk's flushes wait meanwhile. */
#define DOUBT_NS (10 * SECOND_NS)

enum {
    PROBE_SECONDS = 5,
    /* A shorter time notices a dead peer sooner, but cuts, without a fence, more links that would have recovered. */
    DEAD_AFTER_MS = 20000,
    DEAD_AFTER_ATTEMPTS = 2,
    CHECK_EVERY_MS = 1000,
    PEER_CHECK_EVERY_MS = 10,
    STATE_ESTABLISHED = 1, /* TCP_ESTABLISHED, whose header cannot be included beside linux/tcp.h */
};

int nbd_fence_create(struct nbd_fence *fence)
{
    fence->tracker = shared_memory_create(sizeof *fence->tracker);
    if (!fence->tracker)
        return -errno;
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, fence->ends) == 0)
        return 0;
    int error = -errno;
    shared_memory_free(fence->tracker);
    return error;
}

void nbd_fence_destroy(struct nbd_fence *fence)
{
    close(fence->ends[0]);
    close(fence->ends[1]);
    shared_memory_free(fence->tracker);
}

void nbd_fence_hand_over(struct handover *handover, struct nbd_fence *fence)
{
    handover_fd(handover, "fence end 0", &fence->ends[0]);
    handover_fd(handover, "fence end 1", &fence->ends[1]);
    fence->tracker = handover_shared(handover, "tracker", fence->tracker, sizeof *fence->tracker);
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

/* Returns false unless the socket is TCP and its connection is sound: the count starts again when one is cut. */
static bool count_acknowledged(int socket_fd, uint64_t *bytes)
{
    struct tcp_info info;
    socklen_t length = sizeof info;
    if (getsockopt(socket_fd, IPPROTO_TCP, TCP_INFO, &info, &length) < 0 || info.tcpi_state != STATE_ESTABLISHED ||
        length < offsetof(struct tcp_info, tcpi_bytes_acked) + sizeof info.tcpi_bytes_acked || !info.tcpi_bytes_acked)
        return false;
    *bytes = info.tcpi_bytes_acked;
    return true;
}

/* At least as many bytes as have ever been written to the socket. */
static uint64_t most_written_bytes(int socket_fd)
{
    int queued_bytes;
    uint64_t acknowledged_bytes;
    /* In this order, bytes that are acknowledged between the two calls count twice, and none is missed. */
    if (ioctl(socket_fd, SIOCOUTQ, &queued_bytes) < 0 || !count_acknowledged(socket_fd, &acknowledged_bytes))
        return UINT64_MAX;
    return acknowledged_bytes + (uint64_t)queued_bytes;
}

int nbd_fence_keep(const struct nbd_fence *fence, struct nbd_handle *handle)
{
    int socket_fd = nbd_aio_get_fd(handle);
    uint64_t handshake_bytes = 0;
    (void)count_acknowledged(socket_fd, &handshake_bytes);
    nbd_tracker_reset(fence->tracker, handle, handshake_bytes);
    probe_when_idle(socket_fd);
    ssize_t sent = passing_send(fence->ends[0], "", 1, 0, &socket_fd, 1);
    return (int)MIN(sent, 0);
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

/* A sock_diag(7) query about one Unix socket. */
struct question {
    struct nlmsghdr header;
    struct unix_diag_req request;
};

/* The attribute that was asked for comes first, and whatever follows it is cut off. */
struct answer {
    struct nlmsghdr header;
    struct unix_diag_msg message;
    struct nlattr attribute;
    uint32_t peer_inode; /* 0 once the peer's last descriptor has been closed */
};

static int ask_kernel(int diag_fd, uint32_t inode)
{
    const struct question question = {
        .header = {.nlmsg_len = sizeof question, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        .request = {.sdiag_family = AF_UNIX,
                    .udiag_ino = inode,
                    .udiag_show = UDIAG_SHOW_PEER,
                    .udiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
    };
    if (send(diag_fd, &question, sizeof question, 0) < 0)
        return -errno;
    struct answer answer;
    if (recv(diag_fd, &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer ||
        answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || answer.attribute.nla_type != UNIX_DIAG_PEER)
        return -EOPNOTSUPP;
    return answer.peer_inode != 0;
}

/*
 * Returns 1 while any process has the other end open, even if it has shut it down, and 0 after that. Returns a negative
 * errno for a socket of another family, and where the kernel has no sock_diag or forbids it.
 */
static int unix_peer_is_open(int socket_fd)
{
    int family;
    socklen_t length = sizeof family;
    struct stat status;
    if (getsockopt(socket_fd, SOL_SOCKET, SO_DOMAIN, &family, &length) < 0 || fstat(socket_fd, &status) < 0)
        return -errno;
    if (family != AF_UNIX)
        return -EAFNOSUPPORT;
    int diag_fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (diag_fd < 0)
        return -errno;
    int result = ask_kernel(diag_fd, (uint32_t)status.st_ino);
    close(diag_fd);
    return result;
}

struct old_connection {
    struct nbd_tracker *tracker;
    int socket_fd, cancel_fd;
    bool has_ended; /* nothing more can be read from it */
};

/* Takes in whatever the server has sent, or waits a while for it to send something. */
static int read_replies(struct old_connection *old)
{
    uint8_t bytes[16 * KIB];
    /* The bytes stay in the socket until they are in the tracker, in case this process dies too. */
    ssize_t got = recv(old->socket_fd, bytes, sizeof bytes, MSG_DONTWAIT | MSG_PEEK);
    if (got > 0) {
        nbd_tracker_scan(old->tracker, bytes, (size_t)got);
        (void)recv(old->socket_fd, bytes, (size_t)got, MSG_DONTWAIT);
        return 0;
    }
    old->has_ended = got == 0 || errno != EAGAIN || nbd_fence_cut_if_dead(old->socket_fd);
    if (old->has_ended)
        return 0;
    struct pollfd waits[] = {{old->socket_fd, POLLIN, 0}, {old->cancel_fd, POLLIN, 0}};
    return poll(waits, COUNT_OF(waits), CHECK_EVERY_MS) > 0 && waits[1].revents ? -ECANCELED : 0;
}

/*
 * Waits for changes that may never be answered, on a socket that cannot show when the server has let go of it.
 * Their replies may still come, and usually do so at once.
 */
static int wait_out_doubt(struct old_connection *old)
{
    struct nbd_tracker *tracker = old->tracker;
    uint64_t now_ns = clock_now_ns();
    if (!tracker->give_up_ns)
        tracker->give_up_ns = now_ns + DOUBT_NS;
    else if (now_ns >= tracker->give_up_ns)
        return 0;
    uint64_t report_ns = now_ns + CHECK_EVERY_MS * MILLISECOND_NS;
    int error = 0;
    while (!error && !old->has_ended && nbd_tracker_has_unanswered(tracker) && clock_now_ns() < report_ns)
        error = read_replies(old);
    return !error && nbd_tracker_has_unanswered(tracker) ? STORE_UNFENCED : error;
}

static int await_peer_close(const struct old_connection *old)
{
    int is_open;
    while ((is_open = unix_peer_is_open(old->socket_fd)) > 0)
        if (poll(&(struct pollfd){old->cancel_fd, POLLIN, 0}, 1, PEER_CHECK_EVERY_MS) > 0)
            return -ECANCELED;
    return is_open;
}

static int await_end(struct old_connection *old)
{
    nbd_tracker_drop_unsent(old->tracker, most_written_bytes(old->socket_fd));
    int error = 0;
    while (!error && !old->has_ended && nbd_tracker_has_reply_due(old->tracker))
        error = read_replies(old);
    if (error)
        return error;

    bool shows_close = unix_peer_is_open(old->socket_fd) >= 0;
    if (!shows_close && nbd_tracker_has_unanswered(old->tracker))
        error = wait_out_doubt(old);
    if (error)
        return error;

    (void)shutdown(old->socket_fd, SHUT_WR);
    while (!error && !old->has_ended)
        error = read_replies(old);
    return !error && shows_close && nbd_tracker_has_unanswered(old->tracker) ? await_peer_close(old) : error;
}

int nbd_fence_await(const struct nbd_fence *fence, int cancel_fd)
{
    char byte;
    struct passed_fds kept = {0};
    /* This only peeks, so that the socket is still there if this process dies while it waits. */
    ssize_t got = passing_receive(fence->ends[1], &byte, 1, MSG_PEEK, &kept);
    if (got < 0)
        return got == -EAGAIN ? 0 : (int)got;
    struct old_connection old = {.tracker = fence->tracker, .socket_fd = kept.all[0], .cancel_fd = cancel_fd};
    int error = kept.count ? await_end(&old) : -EMFILE;
    passing_close(&kept);
    if (!error && recv(fence->ends[1], &byte, 1, 0) < 0)
        return -errno;
    return error;
}

void nbd_fence_hang_up(const struct nbd_fence *fence)
{
    char byte;
    struct passed_fds kept = {0};
    if (passing_receive(fence->ends[1], &byte, 1, 0, &kept) > 0 && kept.count)
        (void)shutdown(kept.all[0], SHUT_RDWR);
    passing_close(&kept);
}
