#include "store/nbd/unix_peer.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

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

int unix_peer_is_open(int socket_fd)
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
