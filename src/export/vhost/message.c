#include "export/vhost/message.h"

#include "base/macros.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union ancillary {
    struct cmsghdr header;
    char room[CMSG_SPACE(VHOST_TABLE_REGIONS * sizeof(int))];
};

/* Returns whether they all fitted. */
static bool keep_descriptors(struct vhost_message *message, struct msghdr *received)
{
    bool fitted = !(received->msg_flags & MSG_CTRUNC);
    for (struct cmsghdr *part = CMSG_FIRSTHDR(received); part; part = CMSG_NXTHDR(received, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
            fitted &= message->fd_count < COUNT_OF(message->fds);
            if (fitted)
                message->fds[message->fd_count++] = fd;
            else
                close(fd);
        }
    }
    return fitted;
}

/* Never reads into the next message, whose descriptors would be taken for this one's. */
static int receive_part(struct vhost_message *message, int socket_fd, void *to, size_t length)
{
    union ancillary ancillary;
    struct msghdr received = {
        .msg_iov = &(struct iovec){to, length},
        .msg_iovlen = 1,
        .msg_control = &ancillary,
        .msg_controllen = sizeof ancillary,
    };
    ssize_t count = recvmsg(socket_fd, &received, MSG_CMSG_CLOEXEC);
    if (count <= 0)
        return count < 0 ? -errno : -ECONNRESET;
    message->received_bytes += (size_t)count;
    return keep_descriptors(message, &received) ? 0 : -EPROTO;
}

int vhost_message_receive(struct vhost_message *message, int socket_fd)
{
    struct vhost_header *header = &message->header;
    for (size_t at; (at = message->received_bytes) < sizeof *header;) {
        int error = receive_part(message, socket_fd, (char *)header + at, sizeof *header - at);
        if (error)
            return error;
    }
    if ((header->flags & VHOST_VERSION_MASK) != VHOST_VERSION || header->size > sizeof message->payload)
        return -EPROTO;
    for (size_t at; (at = message->received_bytes - sizeof *header) < header->size;) {
        int error = receive_part(message, socket_fd, (char *)&message->payload + at, header->size - at);
        if (error)
            return error;
    }
    return 0;
}

int vhost_message_send(const struct vhost_message *message, int socket_fd)
{
    struct iovec parts[] = {
        {(void *)&message->header, sizeof message->header},
        {(void *)&message->payload, message->header.size},
    };
    struct msghdr sent = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    union ancillary ancillary = {.room = {0}};
    if (message->fd_count) {
        ancillary.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(ancillary.room + CMSG_LEN(0), message->fds, sizeof(int));
        sent.msg_control = &ancillary;
        sent.msg_controllen = CMSG_SPACE(sizeof(int));
    }
    ssize_t count = sendmsg(socket_fd, &sent, MSG_NOSIGNAL);
    if (count < 0)
        return -errno;
    return (size_t)count == parts[0].iov_len + parts[1].iov_len ? 0 : -EAGAIN;
}

void vhost_message_clear(struct vhost_message *message)
{
    for (unsigned i = 0; i < message->fd_count; i++)
        if (message->fds[i] >= 0)
            close(message->fds[i]);
    memset(message, 0, sizeof *message);
}
