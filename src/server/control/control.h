/*
 * Answers the clients of one disk's control socket. A client sends one line of JSON and gets one back;
 * docs/reference/server.md has the requests.
 *
 * Nothing here waits for a client. When there is no room for a new client, it displaces the oldest one that is not
 * waiting for the disk, and only half of the clients may wait. So no number of stuck clients keeps `weir status` or
 * `weir stop --force` out.
 *
 * A request can lie in the socket for any length of time, so one whose client has gone is dropped. A client can also
 * give up just as its request is read. So a command that discards data replies first, and acts only if the reply was
 * sent; and a client that gives up shuts its socket down, and then looks once more for a reply. The kernel orders the
 * send and the shutdown, so both sides agree on whether the command counts.
 */
#pragma once

#include "base/base.h"
#include "runtime/run_folder/run_folder.h"
#include "server/ipc/ipc.h"

#include <jansson.h>

/* A disk's control socket is the file in the run folder that has its name and this suffix. */
#define CONTROL_SUFFIX ".control"

/*
 * Returns the process id of the disk's keeper, or 0. The kernel names the process that began to listen on the control
 * socket, so this needs no answer from a server that may hang.
 */
pid_t control_find_keeper(const struct run_folder *folder, const char *name);

/* ---- The socket ---- */

struct control;
struct control_client;

struct control_options {
    struct loop *loop;
    int listening_fd; /* stays the caller's */
    disk_id disk;

    /* A worker's channel, through which waiting clients are left with the keeper. NULL in the keeper itself. */
    const struct channel *channel;

    /* Must end with control_reply, control_refuse or control_park, and must not close the control socket. */
    void (*handle)(void *context, struct control_client *client, json_t *request);
    void *context;
};

/* Returns 0, or a negative errno with *result at NULL. */
int control_open(const struct control_options *options, struct control **result);

/* Hangs up on every client. NULL is allowed. */
void control_close(struct control *control);

/* Takes on the clients that were waiting for an earlier worker, as if each had asked again. */
void control_inherit(struct control *control, struct descriptor_store *descriptors);

/* While a request is being handled: hands over the descriptor that came with it, or returns -1. */
int control_take_descriptor(struct control_client *client);

/* ---- Replying ---- */

/*
 * Takes the reference to the reply. With NULL, which is what Jansson returns when out of memory, it hangs up. Returns
 * whether the client was still there to be sent the reply. The client must not be used afterwards.
 */
bool control_reply(struct control_client *client, json_t *reply);

/* The reply to a request that has failed. control_refuse sends it at once. */
json_t *control_error(const char *text);
void control_refuse(struct control_client *client, const char *text);

/* A JSON string from any bytes. A path need not be UTF-8; if it is not, its bytes beyond ASCII become \xNN. */
json_t *json_text(const char *bytes);

/* ---- Replying later ---- */

enum control_wait {
    CONTROL_AWAITING_SYNC,
    CONTROL_AWAITING_STOP,
    CONTROL_AWAITING_RESTART,
    CONTROL_AWAITING_RESET,
    CONTROL_AWAITING_CHANGE, /* the next worker does not inherit this client, which asks again instead */
};

/* Lets the client wait for its reply. Returns false, having refused it, if too many already wait. */
bool control_park(struct control_client *client, enum control_wait wait);

/* Has `ended` called, once, when this parked client stops waiting: because it is replied to, or because it has gone. */
void control_on_wait_end(struct control_client *client, void (*ended)(void *context), void *context);

/* Replies to every client that waits for that. The reference to the reply stays the caller's. */
void control_reply_to_all(struct control *control, enum control_wait wait, json_t *reply);

/* ---- Upgrades ---- */

/*
 * An upgrade hangs up on the client that asked for it, which then asks again. So a request says how many tries the
 * client knows of, and if there has been another since, the reply is only how that one went.
 */
struct upgrades {
    unsigned try_count;     /* how often the keeper has moved to a new program */
    struct failure trouble; /* empty, or why the last of those did not last */
};

bool upgrade_is_requested(const struct upgrades *upgrades, const json_t *request);

/* The keys `upgrades` and `upgrade_trouble`. */
json_t *upgrade_describe(const struct upgrades *upgrades);
