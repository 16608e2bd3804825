/* TLS: the server's credentials, the checking of clients, and a connection's bytes after STARTTLS. */
#include "export/nbd/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

/* Added to the system's policy. Plain PSK is left out: it has no forward secrecy. */
#define CERTIFICATE_PRIORITIES "-VERS-TLS1.0:-VERS-TLS1.1"
#define KEY_PRIORITIES CERTIFICATE_PRIORITIES ":+ECDHE-PSK:+DHE-PSK"

enum {
    MAX_FILE_BYTES = 16 << 20,
    MAX_HANDSHAKE_BYTES = 64 << 10, /* what an unknown client can make us hold; a long chain needs a fifth */
};

struct key {
    const char *user, *hexadecimal;
};

struct nbd_tls {
    gnutls_priority_t priorities;
    gnutls_certificate_credentials_t certificates; /* either this or `psk` is set */
    gnutls_psk_server_credentials_t psk;
    gnutls_typed_vdata_st client_purpose;
    gnutls_datum_t key_file; /* cut into the strings of `keys` */
    struct key *keys;
    size_t key_count;
    atomic_uint refusal_count;
    atomic_int last_error;
};

static int read_file(const char *path, gnutls_datum_t *content, struct failure *failure)
{
    struct stat file;
    if (stat(path, &file) < 0 || faccessat(AT_FDCWD, path, R_OK, AT_EACCESS) < 0)
        return fail(failure, errno, "cannot read %s for TLS: %s", path, strerror(errno));
    if (!S_ISREG(file.st_mode) || file.st_size > MAX_FILE_BYTES)
        return fail(failure, EIO, "cannot read %s for TLS: it is not a file of at most 16 MiB; check the path", path);
    int code = gnutls_load_file(path, content);
    return code < 0 ? fail(failure, EIO, "cannot read %s for TLS: %s", path, gnutls_strerror(code)) : 0;
}

static void wipe(gnutls_datum_t *content)
{
    if (content->data)
        explicit_bzero(content->data, content->size);
    gnutls_free(content->data);
}

enum certificate_file { AUTHORITY, CERTIFICATE, PRIVATE_KEY, REVOCATIONS, CERTIFICATE_FILE_COUNT };

static const char *const certificate_files[] = {"ca-cert.pem", "server-cert.pem", "server-key.pem", "ca-crl.pem"};

static int refuse_file(const char *folder, const char *name, int code, struct failure *failure)
{
    return fail(failure, EIO, "cannot use %s/%s for TLS: %s", folder, name,
                code < 0 ? gnutls_strerror(code) : "it holds nothing of that kind in PEM form");
}

static int take_certificates(struct nbd_tls *tls, const char *folder, const gnutls_datum_t *files,
                             struct failure *failure)
{
    if (gnutls_certificate_allocate_credentials(&tls->certificates) < 0)
        return fail_out_of_memory(failure);
    int count = gnutls_certificate_set_x509_trust_mem(tls->certificates, &files[AUTHORITY], GNUTLS_X509_FMT_PEM);
    if (count <= 0)
        return refuse_file(folder, certificate_files[AUTHORITY], count, failure);
    if (files[REVOCATIONS].data) {
        count = gnutls_certificate_set_x509_crl_mem(tls->certificates, &files[REVOCATIONS], GNUTLS_X509_FMT_PEM);
        if (count <= 0)
            return refuse_file(folder, certificate_files[REVOCATIONS], count, failure);
    }
    int code = gnutls_certificate_set_x509_key_mem(tls->certificates, &files[CERTIFICATE], &files[PRIVATE_KEY],
                                                   GNUTLS_X509_FMT_PEM);
    if (code < 0)
        return refuse_file(folder, "server-cert.pem and server-key.pem", code, failure);
    tls->client_purpose =
        (gnutls_typed_vdata_st){.type = GNUTLS_DT_KEY_PURPOSE_OID, .data = (unsigned char *)GNUTLS_KP_TLS_WWW_CLIENT};
    return 0;
}

static int load_certificates(struct nbd_tls *tls, const char *folder, struct failure *failure)
{
    gnutls_datum_t files[CERTIFICATE_FILE_COUNT] = {0};
    int error = 0;
    for (size_t i = 0; i < COUNT_OF(files) && !error; i++) {
        char path[PATH_MAX + NAME_MAX];
        (void)snprintf(path, sizeof path, "%s/%s", folder, certificate_files[i]);
        /* The revocation list is optional, but a dangling link to it is an error: it would let revoked clients in. */
        if (i != REVOCATIONS || lstat(path, &(struct stat){0}) == 0)
            error = read_file(path, &files[i], failure);
    }
    if (!error)
        error = take_certificates(tls, folder, files, failure);
    for (size_t i = 0; i < COUNT_OF(files); i++)
        wipe(&files[i]);
    return error;
}

static int find_key(gnutls_session_t session, const char *user, gnutls_datum_t *key)
{
    const struct nbd_tls *tls = gnutls_session_get_ptr(session);
    for (size_t i = 0; i < tls->key_count; i++) {
        const char *digits = tls->keys[i].hexadecimal;
        if (strcmp(tls->keys[i].user, user) == 0)
            return gnutls_hex_decode2(&(gnutls_datum_t){(unsigned char *)digits, (unsigned)strlen(digits)}, key);
    }
    return 1; /* GnuTLS makes up a key, so a wrong name looks like a wrong key */
}

static bool parse_key(char *line, struct key *key)
{
    char *colon = strrchr(line, ':');
    if (!colon || colon == line)
        return false;
    *colon = '\0';
    *key = (struct key){line, colon + 1};
    size_t length = strlen(key->hexadecimal);
    return length > 0 && length % 2 == 0 && strspn(key->hexadecimal, "0123456789abcdefABCDEF") == length;
}

static int load_keys(struct nbd_tls *tls, const char *path, struct failure *failure)
{
    int error = read_file(path, &tls->key_file, failure);
    if (error)
        return error;
    tls->keys = calloc(tls->key_file.size / strlen("u:00") + 1, sizeof *tls->keys);
    if (!tls->keys || gnutls_psk_allocate_server_credentials(&tls->psk) < 0)
        return fail_out_of_memory(failure);
    gnutls_psk_set_server_credentials_function(tls->psk, find_key);

    char *rest = (char *)tls->key_file.data; /* gnutls_load_file ends it with a zero */
    for (unsigned number = 1; rest; number++) {
        char *line = strsep(&rest, "\n");
        line[strcspn(line, "\r")] = '\0';
        if (*line && !parse_key(line, &tls->keys[tls->key_count++]))
            return fail(failure, EIO, "%s:%u: not a key of the form USER:HEXADECIMAL; psktool makes such files", path,
                        number);
    }
    return tls->key_count ? 0 : fail(failure, EIO, "%s has no key; add one with psktool", path);
}

static int load(int (*fill)(struct nbd_tls *, const char *, struct failure *), const char *path, const char *priorities,
                struct nbd_tls **result, struct failure *failure)
{
    struct nbd_tls *tls = calloc(1, sizeof *tls);
    if (!tls)
        return fail_out_of_memory(failure);
    int code = gnutls_priority_init2(&tls->priorities, priorities, NULL, GNUTLS_PRIORITY_INIT_DEF_APPEND);
    int error = code < 0 ? fail(failure, EIO, "cannot use this system's TLS policy: %s", gnutls_strerror(code))
                         : fill(tls, path, failure);
    if (error)
        nbd_tls_free(tls);
    else
        *result = tls;
    return error;
}

int nbd_tls_load_certificates(const char *folder, struct nbd_tls **tls, struct failure *failure)
{
    return load(load_certificates, folder, CERTIFICATE_PRIORITIES, tls, failure);
}

int nbd_tls_load_keys(const char *path, struct nbd_tls **tls, struct failure *failure)
{
    return load(load_keys, path, KEY_PRIORITIES, tls, failure);
}

void nbd_tls_free(struct nbd_tls *tls)
{
    if (!tls)
        return;
    if (tls->certificates)
        gnutls_certificate_free_credentials(tls->certificates);
    if (tls->psk)
        gnutls_psk_free_server_credentials(tls->psk);
    if (tls->priorities)
        gnutls_priority_deinit(tls->priorities);
    wipe(&tls->key_file);
    free(tls->keys);
    free(tls);
}

static int demand_proof(struct nbd_tls *tls, gnutls_session_t session)
{
    if (tls->psk)
        return gnutls_credentials_set(session, GNUTLS_CRD_PSK, tls->psk);
    gnutls_certificate_server_set_request(session, GNUTLS_CERT_REQUIRE);
    gnutls_session_set_verify_cert2(session, &tls->client_purpose, 1, 0);
    return gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, tls->certificates);
}

/* From any thread. Returns a server's session on a non-blocking socket, or NULL when out of memory. */
static gnutls_session_t begin_session(struct nbd_tls *tls, int fd)
{
    gnutls_session_t session;
    if (gnutls_init(&session, GNUTLS_SERVER | GNUTLS_NONBLOCK | GNUTLS_NO_SIGNAL | GNUTLS_NO_TICKETS) < 0)
        return NULL;
    if (gnutls_priority_set(session, tls->priorities) < 0 || demand_proof(tls, session) < 0) {
        gnutls_deinit(session);
        return NULL;
    }
    gnutls_session_set_ptr(session, tls);
    gnutls_handshake_set_max_packet_length(session, MAX_HANDSHAKE_BYTES);
    gnutls_handshake_set_timeout(session, 0); /* the connection has a deadline, and GnuTLS's own would poll */
    gnutls_transport_set_int(session, fd);
    return session;
}

/* Tells the client why its handshake failed with this GnuTLS error, and counts the failure. */
static void refuse_client(gnutls_session_t session, int error)
{
    struct nbd_tls *tls = gnutls_session_get_ptr(session);
    tls->last_error = error;
    tls->refusal_count++;
    (void)gnutls_alert_send_appropriate(session, error);
}

unsigned nbd_tls_refusals(const struct nbd_tls *tls, const char **cause)
{
    unsigned count = tls->refusal_count;
    *cause = count ? gnutls_strerror(tls->last_error) : NULL;
    return count;
}

/* ---- One connection ---- */

enum { RECORD_BYTES = 16 << 10 };

static bool means_wait(ssize_t result)
{
    return result == GNUTLS_E_AGAIN || result == GNUTLS_E_INTERRUPTED;
}

int nbd_transport_secure(struct nbd_transport *transport, struct nbd_tls *tls)
{
    if (!transport->session)
        transport->session = begin_session(tls, transport->fd);
    if (!transport->session)
        return -ENOMEM;
    int result = gnutls_handshake(transport->session);
    transport->handshake_events = 0;
    if (means_wait(result)) {
        transport->handshake_events = gnutls_record_get_direction(transport->session) ? EPOLLOUT : EPOLLIN;
        return -EAGAIN;
    }
    if (result < 0) {
        refuse_client(transport->session, result);
        return -EACCES;
    }
    transport->secure = true;
    return 0;
}

bool nbd_transport_has_hidden_input(const struct nbd_transport *transport)
{
    return transport->secure && (transport->ending || gnutls_record_check_pending(transport->session) > 0);
}

/* Anything but data ends the stream. That includes a warning or a renegotiation, for which no NBD client has a use. */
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
 * The record's bytes count as unsent until then. So the caller offers them again at the start of its next send, and
 * the cursor then skips them.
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
