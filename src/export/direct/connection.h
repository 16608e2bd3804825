/* One client's socket and mailbox. It has at most one request, so what it can cost the server is fixed. */
#pragma once

#include "base/base.h"
#include "export/direct/direct.h"

struct direct_connection;

/* Holds a connection from its accept to its end. Only the accepting thread fills one. */
typedef _Atomic(struct direct_connection *) direct_seat;

struct direct_offer {
    struct disk *disk;
    struct direct_greeting greeting;
    int arena_fd; /* read-only; -1 if there is none to give */
};

/* Greets the client, and serves it on the loop's thread. After a failure the socket is still the caller's. */
int direct_connection_open(const struct direct_offer *offer, int socket_fd, struct loop *loop, direct_seat *seat);

/* On its loop's thread. The connection hangs up once it has answered what the client has already sent. */
void direct_connection_dismiss(struct direct_connection *connection);

/* On its loop's thread while it has no request parked, or once every thread has stopped. */
void direct_connection_destroy(struct direct_connection *connection);
