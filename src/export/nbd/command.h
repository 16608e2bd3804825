/*
 * A request from its arrival to its answer.
 *
 *   current --> parked --> ready --> answered
 *       |___________________^
 *
 * The current command goes to the disk in *pieces* of at most a step, so that no length a client names is allocated.
 */
#pragma once

#include "export/nbd/connection.h"

struct nbd_piece {
    struct disk_request request;
    struct iovec segment;
    struct nbd_command *command;
    TAILQ_ENTRY(nbd_piece) link;
    struct loop_task returned; /* carries it from the disk's home thread back to the thread */
    bool ended;
    void *buffer; /* from malloc, or NULL */
    size_t buffer_bytes, charged_bytes;
};

struct nbd_command {
    struct nbd_request request;
    struct nbd_connection *connection;
    TAILQ_ENTRY(nbd_command) link;
    TAILQ_HEAD(, nbd_piece) pieces; /* by offset: those with the disk, and those that hold part of the answer */
    unsigned parked_pieces;
    uint32_t issued_bytes, sent_bytes;
    bool owes_flush; /* a write with FUA: one flush follows all its pieces */
    int error;       /* the first */
};

/* command.c */

enum nbd_step nbd_commands_step(struct nbd_connection *connection);

/* For a closed connection: frees every command that the disk has no piece of. */
void nbd_commands_abandon(struct nbd_connection *connection);
void nbd_commands_destroy(struct nbd_connection *connection);

/* The disk has given back the last parked piece. */
void nbd_command_unparked(struct nbd_command *command);

/* piece.c */

bool nbd_piece_is_allowed(const struct nbd_connection *connection);

/* The length of the command's next piece when at most `most` bytes are to be had. It may be 0. */
uint32_t nbd_piece_length(const struct nbd_command *command, size_t most);

/* Appends a piece with a buffer, unless buffer_bytes is 0. Without memory, fails the command and returns NULL. */
struct nbd_piece *nbd_piece_create(struct nbd_command *command, enum disk_op op, size_t buffer_bytes);

/* Returns true if the piece parked. Otherwise it has ended, and is gone unless it holds part of the answer. */
bool nbd_piece_submit(struct nbd_piece *piece);

/* Gives a parked piece the buffer that its bytes are in. */
void nbd_piece_adopt_buffer(struct nbd_piece *piece, void *buffer, size_t buffer_bytes);
void nbd_piece_destroy(struct nbd_piece *piece);

/* read.c and write.c. An `issue` returns NBD_STEP_MADE once the command need be current no longer. */

enum nbd_step nbd_read_issue(struct nbd_command *command);
enum nbd_step nbd_write_issue(struct nbd_command *command);

/* Sends a finished read's pieces, and returns whether that was all. */
bool nbd_read_answer(struct nbd_command *command);
