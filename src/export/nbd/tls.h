/* What a server proves itself with, and checks its clients against. docs/guide/tls.md has the file layouts. */
#pragma once

#include "export/nbd/nbd.h"

#include <gnutls/gnutls.h>

/* From any thread. Returns a server's session on a non-blocking socket, or NULL when out of memory. */
gnutls_session_t nbd_tls_begin(struct nbd_tls *tls, int fd);

/* Tells the client why its handshake failed with this GnuTLS error, and counts it. */
void nbd_tls_refuse(gnutls_session_t session, int error);
