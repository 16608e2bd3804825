/* A client's byte stream. Nothing else reads or writes its socket. No call blocks. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

struct nbd_transport {
    int fd;
};

/* Takes over a non-blocking socket. `deep` lets the kernel hold more unread replies for it. */
void nbd_transport_open(struct nbd_transport *transport, int fd, bool deep);
void nbd_transport_close(struct nbd_transport *transport);

/* These return a count of bytes or a negative errno, -EAGAIN included. Receiving 0 means the end. */
ssize_t nbd_transport_receive(struct nbd_transport *transport, void *buffer, size_t length);
ssize_t nbd_transport_send(struct nbd_transport *transport, struct iovec *segments, size_t count);
