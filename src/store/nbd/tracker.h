/*
 * Tracks the changes (writes, zeroes and trims) of one connection that the server has not answered. The tracker is in
 * memory that outlives a worker. It must be right at every instant, because the worker may be killed at any.
 *
 * libnbd does the sending and receiving, so two things can be in doubt when its process dies:
 * - a change that it had not finished sending, which the server will never answer;
 * - a reply whose start came in fragments and was partly read, which nobody else will see.
 * A reply is *due* if neither doubt can explain its absence.
 */
#pragma once

#include "store/store.h"

#include <libnbd.h>
#include <stdatomic.h>

/* Every kind of reply begins with a magic number, four bytes that vary, and the cookie of its request. */
enum { NBD_REPLY_START_BYTES = 16 };

/* The cookie of a change while libnbd has not yet returned the real one. */
#define NBD_UNKNOWN_COOKIE UINT64_MAX

struct nbd_change {
    _Atomic uint64_t cookie; /* 0 once it is answered */
    uint64_t end_bytes;      /* it has not been sent whole before this much has been written to the socket */
};

struct nbd_tracker {
    struct nbd_change changes[STORE_MAX_IN_FLIGHT]; /* one for each command of the store */
    uint64_t issued_bytes;        /* the least that the socket will have been given once libnbd has sent all it has */
    _Atomic uint64_t last_cookie; /* of the latest command; libnbd's cookies count upward */
    _Atomic uint64_t sent_cookie; /* the changes up to this one have been sent whole */
    atomic_bool mid_reply;        /* libnbd may have read a reply that is not crossed off */
    atomic_bool unreadable;       /* the replies are encrypted, or made no sense to libnbd */

    /* For the fence, which reads the replies once libnbd has gone. */
    uint8_t last_bytes[NBD_REPLY_START_BYTES - 1];
    uint64_t give_up_ns; /* when the wait for replies that are not due ends; 0 until it begins */
};

/* For a new connection, to whose socket at least `written_bytes` have been written. */
void nbd_tracker_reset(struct nbd_tracker *tracker, struct nbd_handle *handle, uint64_t written_bytes);

/* Call it before every call that lets libnbd read from the socket. */
void nbd_tracker_preview(struct nbd_tracker *tracker, int socket_fd);

/* Call it after every call that lets libnbd use the socket. */
void nbd_tracker_follow(struct nbd_tracker *tracker, struct nbd_handle *handle);

/* Crosses off the changes that are answered in these next bytes from the server, which may begin inside a message. */
void nbd_tracker_scan(struct nbd_tracker *tracker, const uint8_t *bytes, size_t length);

/* Crosses off the changes that the server can never perform, since at most this much was written to the socket. */
void nbd_tracker_drop_unsent(struct nbd_tracker *tracker, uint64_t written_bytes);

bool nbd_tracker_has_unanswered(const struct nbd_tracker *tracker);
bool nbd_tracker_has_reply_due(const struct nbd_tracker *tracker);
