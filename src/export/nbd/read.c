/*
 * Reads. Cached data goes out from pinned frames; the rest is read into pieces, several at a time, and sent in order.
 *
 * A structured reply is a chunk for each piece, and other replies may come between them. A simple reply, or one with
 * DF, is *unbroken*: once begun it holds up all others, and it cannot report an error. So it begins as late as memory
 * allows.
 */
#include "export/nbd/command.h"

#include "export/nbd/reply.h"

static bool is_unbroken(const struct nbd_command *command)
{
    return !command->connection->terms.structured || (command->request.flags & NBD_CMD_FLAG_DF);
}

/* What goes before the next `length` bytes. */
static struct iovec make_header(const struct nbd_command *command, uint32_t length, uint8_t *room)
{
    const struct nbd_request *request = &command->request;
    const uint8_t *end;
    if (!is_unbroken(command))
        end = nbd_reply_put_data_chunk(room, request, command->sent_bytes, length);
    else if (command->sent_bytes)
        end = room;
    else if (command->connection->terms.structured)
        end = nbd_reply_put_data_chunk(room, request, 0, request->length);
    else
        end = nbd_reply_put_simple(room, request, 0);
    return (struct iovec){room, (size_t)(end - room)};
}

static void note_sent(struct nbd_command *command, uint32_t length)
{
    command->sent_bytes += length;
    command->connection->sender =
        is_unbroken(command) && command->sent_bytes < command->request.length ? command : NULL;
}

static bool send_cached(struct nbd_command *command, uint32_t length)
{
    uint8_t room[NBD_MAX_DATA_HEADER_BYTES];
    uint64_t offset = command->request.offset + command->issued_bytes;
    if (!nbd_output_cached(command->connection, make_header(command, length, room), offset, length))
        return false;
    command->issued_bytes += length;
    note_sent(command, length);
    return true;
}

static bool send_first_piece(struct nbd_command *command)
{
    struct nbd_piece *piece = TAILQ_FIRST(&command->pieces);
    if (!piece || !piece->ended || !nbd_output_make_room(command->connection, piece->buffer_bytes))
        return false;
    uint8_t room[NBD_MAX_DATA_HEADER_BYTES];
    uint32_t length = (uint32_t)piece->buffer_bytes;
    nbd_output_buffer(command->connection, make_header(command, length, room), piece->buffer, length);
    piece->buffer = NULL;
    nbd_piece_destroy(piece);
    note_sent(command, length);
    return true;
}

bool nbd_read_answer(struct nbd_command *command)
{
    while (command->sent_bytes < command->request.length)
        if (!send_first_piece(command))
            return false;
    return true;
}

static void read_piece(struct nbd_command *command, uint32_t length)
{
    struct nbd_piece *piece = nbd_piece_create(command, DISK_READ, length);
    if (!piece)
        return;
    piece->request.length = length;
    command->issued_bytes += length;
    nbd_piece_submit(piece);
}

/* Returns false if it has to wait. */
static bool advance(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    bool begun = connection->sender == command;
    uint32_t length = nbd_piece_length(command, NBD_STEP_BYTES);
    bool allowed = nbd_piece_is_allowed(connection);
    if (TAILQ_EMPTY(&command->pieces)) {
        if (!nbd_output_make_room(connection, length))
            return false;
        if (send_cached(command, length))
            return true;
        /* The memory may all be in replies that wait for this one to end. */
        allowed |= begun;
    } else if ((begun || !is_unbroken(command) || !allowed) && send_first_piece(command)) {
        return true;
    }
    if (!allowed || length == 0 || !nbd_output_is_open(connection))
        return false;
    read_piece(command, length);
    return true;
}

enum nbd_step nbd_read_issue(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    while (!command->error && (command->issued_bytes < command->request.length || connection->sender == command))
        if (!advance(command))
            return NBD_STEP_WAITS;
    /* The header has promised data that there is not, and the protocol's only way to say so is to hang up. */
    if (connection->sender == command)
        connection->broken = true;
    return NBD_STEP_MADE;
}
