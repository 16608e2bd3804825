/* A client's byte stream. Nothing else reads or writes its socket. No call blocks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

struct nbd_tls;

struct nbd_transport {
    int fd;
    bool secure;                        /* the TLS handshake has succeeded */
    bool ending;                        /* TLS has nothing more to give */
    uint32_t handshake_events;          /* what an unfinished TLS handshake waits for, as epoll's events */
    struct gnutls_session_int *session; /* NULL before STARTTLS */
};

/* Takes over a non-blocking socket. `deep` lets the kernel hold more unread replies for it. */
void nbd_transport_open(struct nbd_transport *transport, int fd, bool deep);
void nbd_transport_close(struct nbd_transport *transport);

/* Starts or goes on with a TLS handshake. Returns 0, -EAGAIN, or the negative errno of a failure. */
int nbd_transport_secure(struct nbd_transport *transport, struct nbd_tls *tls);

/* Whether a receive would get further although the socket is not readable. */
bool nbd_transport_has_hidden_input(const struct nbd_transport *transport);

/*
 * These return a count of bytes or a negative errno, -EAGAIN included. Receiving 0 means the end. What a send leaves
 * must be what the next one starts with.
 */
ssize_t nbd_transport_receive(struct nbd_transport *transport, void *buffer, size_t length);
ssize_t nbd_transport_send(struct nbd_transport *transport, struct iovec *segments, size_t count);
