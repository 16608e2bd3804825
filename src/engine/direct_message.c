#include "engine/direct_message.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

union passed_fds {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(DIRECT_FDS * sizeof(int))];
};

enum disk_op direct_disk_op(enum direct_op op)
{
    static const enum disk_op ops[] = {
        [DIRECT_READ] = DISK_READ, [DIRECT_WRITE] = DISK_WRITE, [DIRECT_ZERO] = DISK_ZERO,
        [DIRECT_TRIM] = DISK_TRIM, [DIRECT_FLUSH] = DISK_FLUSH, [DIRECT_SYNC] = DISK_SYNC,
    };
    return ops[op];
}

struct direct_stats direct_stats_of(struct disk *disk)
{
    struct disk_stats stats;
    disk_get_stats(disk, &stats);
    return (struct direct_stats){
        .memory_bytes = stats.memory_bytes,
        .resident_bytes = stats.resident_bytes,
        .dirty_bytes = stats.dirty_bytes,
        .in_flight_bytes = stats.in_flight_bytes,
        .oldest_dirty_ns = stats.oldest_dirty_ns,
        .hit_bytes = stats.hit_bytes,
        .miss_bytes = stats.miss_bytes,
        .written_bytes = stats.written_bytes,
    };
}

int direct_send_greeting(int socket_fd, const struct direct_greeting *greeting, const int fds[DIRECT_FDS])
{
    size_t count = 0;
    while (count < DIRECT_FDS && fds[count] >= 0)
        count++;
    union passed_fds passed = {.bytes = {0}};
    passed.header.cmsg_len = CMSG_LEN(count * sizeof(int));
    passed.header.cmsg_level = SOL_SOCKET;
    passed.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&passed.header), fds, count * sizeof(int));
    const struct msghdr message = {
        .msg_iov = &(struct iovec){(void *)greeting, sizeof *greeting},
        .msg_iovlen = 1,
        .msg_control = &passed,
        .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0,
    };
    return sendmsg(socket_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int direct_receive_greeting(int socket_fd, struct direct_greeting *greeting, int fds[DIRECT_FDS])
{
    union passed_fds passed;
    struct msghdr message = {
        .msg_iov = &(struct iovec){greeting, sizeof *greeting},
        .msg_iovlen = 1,
        .msg_control = &passed,
        .msg_controllen = sizeof passed,
    };
    fds[DIRECT_MAILBOX_FD] = fds[DIRECT_ARENA_FD] = -1;
    ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC));
    if (got <= 0)
        return got ? -errno : -ECONNRESET;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));

    if (got != sizeof *greeting || greeting->magic != DIRECT_MAGIC || greeting->protocol != DIRECT_PROTOCOL)
        return -EPROTO;
    if (greeting->error < 0)
        return greeting->error;
    if (message.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    return fds[DIRECT_MAILBOX_FD] < 0 ? -EPROTO : 0;
}
