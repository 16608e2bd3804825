/* Writes. The payload goes to the disk as it arrives. */
#include "export/nbd/command.h"

#include <errno.h>
#include <string.h>

/*
 * A piece is written straight from the receive buffer, and takes the whole buffer with it if it parks. That is too dear
 * to repeat, so while one is parked, and the next is likely to, pieces get copies of just their own size.
 */
static void write_piece(struct nbd_command *command, uint32_t length)
{
    struct nbd_connection *connection = command->connection;
    bool in_place = !connection->input.stash && !connection->parked_writes && !nbd_connection_is_lean(connection);
    struct nbd_piece *piece = nbd_piece_create(command, DISK_WRITE, in_place ? 0 : length);
    if (!piece)
        return;
    piece->request.length = length;
    if (in_place)
        piece->segment = (struct iovec){connection->input.bytes, length};
    else
        memcpy(piece->buffer, connection->input.bytes, length);

    if (nbd_piece_submit(piece) && in_place) {
        /* The rest of the input stays readable there: no piece comes back during a turn. */
        nbd_piece_adopt_buffer(piece, connection->thread->receive_buffer, NBD_STEP_BYTES);
        connection->thread->receive_buffer = NULL;
    }
}

enum nbd_step nbd_write_issue(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    while (command->issued_bytes < command->request.length) {
        uint32_t length = nbd_piece_length(command, connection->input.length);
        if (length == 0 && connection->phase == NBD_PHASE_LEAVING) {
            command->error = -EINVAL; /* the rest will never come */
            break;
        }
        if (length == 0)
            return NBD_STEP_NEEDS_INPUT;
        /* A write that has failed is still read to its end, where the next request starts. */
        if (!command->error) {
            if (!nbd_piece_is_allowed(connection))
                return NBD_STEP_WAITS;
            write_piece(command, length);
        }
        nbd_input_consume(&connection->input, length);
        command->issued_bytes += length;
    }
    return NBD_STEP_MADE;
}
