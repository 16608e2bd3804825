/* Turns store operations into libnbd commands. Private to the NBD store. */
#pragma once

#include "base/base.h"
#include "store/nbd/remote.h"

/* libnbd takes no vectors, so scattered data passes through slots. Only those that were ever used take memory. */
#define NBD_SLOT_BYTES (128 * KIB)
#define NBD_SLOT_COUNT 64 /* the bits of a word */

TAILQ_HEAD(nbd_commands, nbd_command);

/* Reads have a lane of their own, so that they never wait for the slots of writes. */
struct nbd_lane {
    struct nbd_commands waiting;
    char *slots;
    uint64_t busy_slots;
};

struct nbd_command {
    struct store_io *io;
    struct nbd_lane *lane;
    struct nbd_commands *queue; /* the one that it is in */
    struct nbd_commands *ended; /* where the reply puts it */
    uint64_t slots;
    uint64_t sent_bytes, piece_bytes; /* of all its requests so far, and of the latest */
    struct nbd_change *change;        /* its place in the ledger */
    int error;
    TAILQ_ENTRY(nbd_command) link;
};

void nbd_command_move(struct nbd_command *command, struct nbd_commands *queue);

/* Takes the slots that it needs, or returns false. */
bool nbd_command_reserve(struct nbd_command *command);

/* Sends it, or its next piece. Now or later, it moves to `ended` with `error` set. */
void nbd_command_send(struct nbd_command *command, const struct nbd_link *link);

/* For one that has ended: delivers what was read and frees its slots. Returns false if it has more to send. */
bool nbd_command_finish(struct nbd_command *command, struct nbd_link *link);
