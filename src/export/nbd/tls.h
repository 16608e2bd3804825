/* What a server proves itself with, and checks its clients against. docs/guide/tls.md has the file layouts. */
#pragma once

#include "base/base.h"

#include <gnutls/gnutls.h>

struct nbd_tls;

/* These read every file now, so the result may be inherited through fork, and no handshake waits for a disk. */
int nbd_tls_load_certificates(const char *folder, struct nbd_tls **tls, struct failure *failure);
int nbd_tls_load_keys(const char *path, struct nbd_tls **tls, struct failure *failure);
void nbd_tls_free(struct nbd_tls *tls);

/* From any thread. Returns a server's session on a non-blocking socket, or NULL when out of memory. */
gnutls_session_t nbd_tls_begin(struct nbd_tls *tls, int fd);

/* Tells the client why its handshake failed with this GnuTLS error, and counts it. */
void nbd_tls_refuse(gnutls_session_t session, int error);

/* How many handshakes have failed, and why the last did; NULL if none has. */
unsigned nbd_tls_refusals(const struct nbd_tls *tls, const char **cause);
