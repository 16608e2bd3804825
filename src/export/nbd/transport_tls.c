#include "export/nbd/transport_tls.h"

#include "base/base.h"
#include "export/nbd/tls.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

enum { RECORD_BYTES = 16 << 10 };

static bool means_wait(ssize_t result)
{
    return result == GNUTLS_E_AGAIN || result == GNUTLS_E_INTERRUPTED;
}

int nbd_transport_secure(struct nbd_transport *transport, struct nbd_tls *tls)
{
    if (!transport->session)
        transport->session = nbd_tls_begin(tls, transport->fd);
    if (!transport->session)
        return -ENOMEM;
    int result = gnutls_handshake(transport->session);
    transport->handshake_events = 0;
    if (means_wait(result)) {
        transport->handshake_events = gnutls_record_get_direction(transport->session) ? EPOLLOUT : EPOLLIN;
        return -EAGAIN;
    }
    if (result < 0) {
        nbd_tls_refuse(transport->session, result);
        return -EACCES;
    }
    transport->secure = true;
    return 0;
}

bool nbd_transport_has_hidden_input(const struct nbd_transport *transport)
{
    return transport->secure && (transport->ending || gnutls_record_check_pending(transport->session) > 0);
}

/* Whatever is not data ends the stream: a warning or a renegotiation too, which no NBD client has a use for. */
ssize_t nbd_transport_tls_receive(struct nbd_transport *transport, void *buffer, size_t length)
{
    size_t received = 0;
    while (received < length && !transport->ending) {
        ssize_t got = gnutls_record_recv(transport->session, (char *)buffer + received, length - received);
        if (means_wait(got))
            break;
        transport->ending = got <= 0;
        received += (size_t)MAX(got, 0);
    }
    return received || transport->ending ? (ssize_t)received : -EAGAIN;
}

struct cursor {
    const struct iovec *segment, *end;
    size_t offset;
};

/* Moves on by up to `length` bytes, copying them if `to` is given. Returns how many there were. */
static size_t advance(struct cursor *cursor, char *to, size_t length)
{
    size_t done = 0;
    while (done < length && cursor->segment < cursor->end) {
        size_t part = MIN(length - done, cursor->segment->iov_len - cursor->offset);
        if (to)
            memcpy(to + done, (const char *)cursor->segment->iov_base + cursor->offset, part);
        done += part;
        cursor->offset += part;
        if (cursor->offset == cursor->segment->iov_len)
            *cursor = (struct cursor){cursor->segment + 1, cursor->end, 0};
    }
    return done;
}

/*
 * GnuTLS keeps a record that the socket would not take, and sends that when it is next called, whatever it is given.
 * Its bytes count as unsent until then, so the caller offers them again, first, and they are passed over.
 */
ssize_t nbd_transport_tls_send(struct nbd_transport *transport, const struct iovec *segments, size_t count)
{
    struct cursor cursor = {segments, segments + count, 0};
    size_t total = 0;
    for (;;) {
        char record[RECORD_BYTES];
        struct cursor ahead = cursor;
        size_t length = advance(&ahead, record, sizeof record);
        ssize_t sent = length ? gnutls_record_send(transport->session, record, length) : 0;
        if (sent < 0 && !means_wait(sent))
            return -EPIPE;
        if (sent <= 0)
            return total || sent == 0 ? (ssize_t)total : -EAGAIN;
        total += advance(&cursor, NULL, (size_t)sent);
    }
}

void nbd_transport_tls_close(struct nbd_transport *transport)
{
    if (transport->secure)
        (void)gnutls_bye(transport->session, GNUTLS_SHUT_WR);
    gnutls_deinit(transport->session);
}
