/* One store operation on its way to an NBD server, as one libnbd command or a series of them. */
#pragma once

#include "base/base.h"
#include "store/nbd/internal.h"

/* libnbd takes no vectors, so scattered data passes through slots. A slot takes memory only once it has been used. */
#define NBD_SLOT_BYTES (128 * KIB)
#define NBD_SLOT_COUNT 64 /* the bits of a word */

TAILQ_HEAD(nbd_commands, nbd_command);

/* Commands that wait to be sent, with their slots. Reads have their own, so they never wait for the slots of writes. */
struct send_queue {
    struct nbd_commands waiting;
    char *slots;
    uint64_t busy_slots;
};

struct nbd_command {
    struct store_io *io;
    struct send_queue *send_queue;
    struct nbd_commands *queue; /* the list that it is in */
    struct nbd_commands *ended; /* the list that its reply moves it to */
    uint64_t slots;
    uint64_t sent_bytes, part_bytes; /* the length of all its parts so far, and of the latest */
    struct nbd_change *change;       /* its place in the tracker */
    int error;
    TAILQ_ENTRY(nbd_command) link;
};

void nbd_command_move(struct nbd_command *command, struct nbd_commands *queue);

/* Takes the slots that the command needs, or returns false. */
bool nbd_command_reserve(struct nbd_command *command);

/* Sends the command, or its next part. Now or later, the command moves to `ended` with `error` set. */
void nbd_command_send(struct nbd_command *command, const struct nbd_link *link);

/* For a command that has ended: delivers what was read, and frees its slots. Returns false if it has more to send. */
bool nbd_command_finish(struct nbd_command *command, struct nbd_link *link);
