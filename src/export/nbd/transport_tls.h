/* A transport after STARTTLS. Private to transport.c, whose contracts these keep. */
#pragma once

#include "export/nbd/transport.h"

ssize_t nbd_transport_tls_receive(struct nbd_transport *transport, void *buffer, size_t length);
ssize_t nbd_transport_tls_send(struct nbd_transport *transport, const struct iovec *segments, size_t count);
void nbd_transport_tls_close(struct nbd_transport *transport);
