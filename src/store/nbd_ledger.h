/*
 * The changes (writes, zeroes and trims) of one connection that the server has not answered. The ledger is in memory
 * that outlives a worker, and is right at every instant, because the worker may be killed at any. Private to the NBD
 * store.
 *
 * libnbd does the sending and receiving, so two things can be in doubt when its process dies:
 * - a change that it had not finished sending, which the server will never answer;
 * - a reply that it had begun to read, which nobody else will see.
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

struct nbd_ledger {
    _Atomic uint64_t cookies[STORE_MAX_IN_FLIGHT]; /* one for each command of the store; 0 if nothing is unanswered */
    _Atomic uint64_t last_cookie;                  /* of the latest change; libnbd's cookies count upward */
    _Atomic uint64_t sent_cookie;                  /* the changes up to this one have been sent whole */
    atomic_bool mid_reply;                         /* libnbd may have read the start of a reply */
    atomic_bool unreadable;                        /* the replies are encrypted, or made no sense to libnbd */

    /* For whoever reads the replies in libnbd's place. */
    uint8_t last_bytes[NBD_REPLY_START_BYTES - 1];
    uint64_t give_up_ns; /* when the wait for replies that are not due ends; 0 until it begins */
};

/* For a new connection. */
void nbd_ledger_reset(struct nbd_ledger *ledger, struct nbd_handle *handle);

/* Follows every call that lets libnbd use the socket. Set `mid_reply` before one that lets it read. */
void nbd_ledger_follow(struct nbd_ledger *ledger, struct nbd_handle *handle);

/* Crosses off the changes that are answered in these next bytes from the server, which may begin inside a message. */
void nbd_ledger_scan(struct nbd_ledger *ledger, const uint8_t *bytes, size_t length);

bool nbd_ledger_has_unanswered(const struct nbd_ledger *ledger);
bool nbd_ledger_has_reply_due(const struct nbd_ledger *ledger);
