/*
 * A disk's control socket. A client sends one line of JSON and gets one back; docs/reference/commands.md has the
 * messages.
 *
 * Nothing here blocks. A newcomer displaces the oldest client that is not waiting for the disk, and only half may wait,
 * so no number of stuck clients keeps `weir status` or `weir stop --force` out.
 *
 * A request can wait in the socket for any length of time, so one whose client has gone is dropped. A client can also
 * give up just as its request is read. So a command that discards data replies first, and acts only if the reply was
 * sent; and a client that gives up shuts its socket down, and then looks once more for a reply. The kernel orders the
 * send and the shutdown, so both sides agree on whether the command counts.
 */
#pragma once

#include "base/base.h"
#include "server/worker/syncer.h"
#include "server/ipc/ipc.h"

#include <jansson.h>

enum { CONTROL_MAX_CLIENTS = 64, CONTROL_MAX_REQUEST_BYTES = 1024 };

enum control_state {
    CONTROL_FREE,
    CONTROL_READING,
    CONTROL_AWAITING_SYNC,
    CONTROL_AWAITING_STOP,
    CONTROL_AWAITING_RESTART,
    CONTROL_REPLYING
};

struct control_client {
    struct control *control;
    struct loop_watch watch;
    enum control_state state;
    uint64_t arrival;                    /* its place in the order of connections */
    char deposit_key[DEPOSIT_KEY_BYTES]; /* empty unless the keeper has a copy of the connection */
    struct sync_waiter sync;
    char request[CONTROL_MAX_REQUEST_BYTES];
    size_t request_bytes;
    char *reply;
    size_t reply_bytes, sent_bytes;
};

struct control {
    struct loop *loop;
    const struct deposits *deposits; /* optional: lets waiting clients outlast this process */
    /* Ends with control_reply, control_refuse or control_park. */
    void (*handle)(struct control_client *client, json_t *request);
    struct acceptor acceptor;
    uint64_t arrivals;
    struct control_client clients[CONTROL_MAX_CLIENTS];
};

/* The caller has set `loop`, `deposits` and `handle`, and zeroed the rest. The listening socket stays the caller's. */
int control_open(struct control *control, int listening_fd);

/* Also if it is not open. */
void control_close(struct control *control);

/* Takes on the clients that were waiting for an earlier worker, as if each had asked again. */
void control_inherit(struct control *control, struct deposits *deposits);

/* In the keeper: hangs up on them instead. */
void control_disinherit(int listening_fd, struct deposits *deposits);

/*
 * Takes the reference to the reply. With NULL, which is how Jansson runs out of memory, it hangs up. Returns whether
 * the client was still there to be sent the reply.
 */
bool control_reply(struct control_client *client, json_t *reply);
json_t *control_error(const char *text);
void control_refuse(struct control_client *client, const char *text);

/* Lets the client wait for its reply. Returns false, having refused it, if too many already do. */
bool control_park(struct control_client *client, enum control_state state);

/* Replies to every client that is in that state. The reference stays the caller's. */
void control_reply_to_all(struct control *control, enum control_state state, json_t *reply);
