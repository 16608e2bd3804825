/* Bytes that were received and not yet acted on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct nbd_connection;

struct nbd_input {
    uint8_t *bytes; /* in the stash if there is one, and otherwise in the buffer that this turn received into */
    size_t length;
    uint8_t *stash; /* what an earlier turn left over */
    size_t charged_bytes;
};

/*
 * Appends what the socket has, to input that is shorter than a lean step. At the end of the stream the connection
 * starts leaving; on an error it breaks.
 */
void nbd_input_receive(struct nbd_connection *connection);

/* Moves what is left out of the thread's buffer. */
void nbd_input_end_turn(struct nbd_connection *connection);
void nbd_input_discard(struct nbd_connection *connection);

static inline void nbd_input_consume(struct nbd_input *input, size_t length)
{
    input->bytes += length;
    input->length -= length;
}
