/* One message with its descriptors, on a non-blocking socket. */
#pragma once

#include "base/base.h"
#include "export/vhost/wire.h"

#include <stddef.h>

struct vhost_message {
    struct vhost_header header;
    union vhost_payload payload;
    struct passed_fds fds;
    size_t received_bytes;
};

/*
 * Goes on with a message that began zeroed. Returns 0 once it is whole, -EAGAIN until then, -EPROTO if it is not
 * vhost-user, or the socket's error.
 */
int vhost_message_receive(struct vhost_message *message, int socket_fd);

/* A front end waits for each reply, so a full socket is an error like any other. */
int vhost_message_send(const struct vhost_message *message, int socket_fd);

/* Closes its descriptors and zeroes it. */
void vhost_message_clear(struct vhost_message *message);
