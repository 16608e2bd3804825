#include "export/nbd/command.h"

#include "base/base.h"
#include "export/nbd/reply.h"

#include <stdlib.h>

static void destroy(struct nbd_command *command)
{
    for (struct nbd_piece *piece = TAILQ_FIRST(&command->pieces), *next; piece; piece = next) {
        next = TAILQ_NEXT(piece, link);
        nbd_piece_destroy(piece);
    }
    command->connection->command_count--;
    free(command);
}

static void destroy_all(struct nbd_commands *commands)
{
    for (struct nbd_command *command = TAILQ_FIRST(commands), *next; command; command = next) {
        next = TAILQ_NEXT(command, link);
        destroy(command);
    }
    TAILQ_INIT(commands);
}

/* Puts a command that is wholly issued on the list that fits it. */
static void enqueue(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    if (command->owes_flush && !command->parked_pieces && !command->error && connection->phase != NBD_PHASE_CLOSED) {
        command->owes_flush = false;
        struct nbd_piece *flush = nbd_piece_create(command, DISK_FLUSH, 0);
        if (flush)
            nbd_piece_submit(flush);
    }
    struct nbd_commands *list = command->parked_pieces ? &connection->parked : &connection->ready;
    TAILQ_INSERT_TAIL(list, command, link);
}

void nbd_command_unparked(struct nbd_command *command)
{
    if (command == command->connection->current)
        return;
    TAILQ_REMOVE(&command->connection->parked, command, link);
    enqueue(command);
}

static void retire_current(struct nbd_connection *connection)
{
    struct nbd_command *command = connection->current;
    connection->current = NULL;
    if (command->sent_bytes && command->sent_bytes == command->request.length)
        destroy(command);
    else
        enqueue(command);
}

void nbd_commands_abandon(struct nbd_connection *connection)
{
    if (connection->current)
        retire_current(connection);
    destroy_all(&connection->ready);
}

void nbd_commands_destroy(struct nbd_connection *connection)
{
    nbd_commands_abandon(connection);
    destroy_all(&connection->parked);
}

static enum disk_op op_without_payload(uint16_t type)
{
    switch (type) {
    case NBD_CMD_TRIM:
        return DISK_TRIM;
    case NBD_CMD_CACHE:
        return DISK_PREFETCH;
    case NBD_CMD_WRITE_ZEROES: /* the disk's zero is always a fast one */
        return DISK_ZERO;
    case NBD_CMD_BLOCK_STATUS:
        return DISK_EXTENTS;
    default:
        return DISK_FLUSH;
    }
}

static enum nbd_step issue_whole(struct nbd_command *command)
{
    if (command->error)
        return NBD_STEP_MADE;
    if (!nbd_piece_is_allowed(command->connection))
        return NBD_STEP_WAITS;

    const struct nbd_request *request = &command->request;
    enum disk_op op = op_without_payload(request->type);
    uint32_t extent_room = 0;
    if (op == DISK_EXTENTS)
        extent_room = request->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : NBD_MAX_EXTENTS;
    struct nbd_piece *piece = nbd_piece_create(command, op, extent_room * sizeof(struct extent));
    if (!piece)
        return NBD_STEP_MADE;
    piece->request.length = request->length;
    piece->request.extents = piece->buffer;
    piece->request.extent_room = extent_room;
    if ((request->flags & NBD_CMD_FLAG_FUA) && (op == DISK_ZERO || op == DISK_TRIM))
        piece->request.flags |= DISK_FUA;
    if (request->flags & NBD_CMD_FLAG_NO_HOLE)
        piece->request.flags |= DISK_NO_HOLE;
    if (request->flags & NBD_CMD_FLAG_FAST_ZERO)
        piece->request.flags |= DISK_FAST;
    nbd_piece_submit(piece);
    return NBD_STEP_MADE;
}

static enum nbd_step issue_current(struct nbd_connection *connection)
{
    struct nbd_command *command = connection->current;
    enum nbd_step step;
    if (command->request.type == NBD_CMD_READ)
        step = nbd_read_issue(command);
    else if (command->request.type == NBD_CMD_WRITE)
        step = nbd_write_issue(command);
    else
        step = issue_whole(command);
    if (step == NBD_STEP_MADE)
        retire_current(connection);
    return step;
}

/* Tells the disk of the run of reads that starts the input. */
static void expect_reads(struct nbd_connection *connection)
{
    uint64_t offsets[32];
    size_t count = 0, most = MIN(COUNT_OF(offsets), connection->input.length / NBD_REQUEST_BYTES);
    struct nbd_request request;
    while (count < most && nbd_request_decode(connection->input.bytes + count * NBD_REQUEST_BYTES, &request) &&
           request.type == NBD_CMD_READ)
        offsets[count++] = request.offset;
    if (count > 1)
        disk_expect_reads(connection->export->disk, offsets, count);
    connection->reads_expected = (unsigned)MAX(count, 1);
}

static enum nbd_step take_request(struct nbd_connection *connection)
{
    if (connection->input.length < NBD_REQUEST_BYTES)
        return NBD_STEP_NEEDS_INPUT;
    if (!connection->reads_expected)
        expect_reads(connection);
    connection->reads_expected--;
    struct nbd_request request;
    bool framed = nbd_request_decode(connection->input.bytes, &request);
    nbd_input_consume(&connection->input, NBD_REQUEST_BYTES);
    if (!framed || request.type == NBD_CMD_DISC) {
        connection->phase = NBD_PHASE_LEAVING;
        return NBD_STEP_MADE;
    }

    struct nbd_command *command = malloc(sizeof *command);
    if (!command) {
        connection->broken = true;
        return NBD_STEP_WAITS;
    }
    *command = (struct nbd_command){
        .request = request,
        .connection = connection,
        .owes_flush = request.type == NBD_CMD_WRITE && (request.flags & NBD_CMD_FLAG_FUA),
        .error = nbd_request_validate(&request, &connection->terms),
    };
    TAILQ_INIT(&command->pieces);
    connection->command_count++;
    connection->current = command;
    return issue_current(connection);
}

static enum nbd_step answer(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    if (!command->error && command->request.type == NBD_CMD_READ) {
        if (!nbd_read_answer(command))
            return NBD_STEP_WAITS;
    } else if (!command->error && command->request.type == NBD_CMD_BLOCK_STATUS) {
        const struct disk_request *result = &TAILQ_FIRST(&command->pieces)->request;
        nbd_reply_extents(connection, &command->request, result->extents, result->extent_count);
    } else {
        nbd_reply_status(connection, &command->request, command->error);
    }
    TAILQ_REMOVE(&connection->ready, command, link);
    destroy(command);
    return NBD_STEP_MADE;
}

/* Answers come first, since they free memory. */
enum nbd_step nbd_commands_step(struct nbd_connection *connection)
{
    if (!nbd_output_is_open(connection))
        return NBD_STEP_WAITS;
    struct nbd_command *finished = TAILQ_FIRST(&connection->ready);
    if (finished && (!connection->sender || connection->sender == finished))
        return answer(finished);
    if (connection->current)
        return issue_current(connection);
    if (connection->phase == NBD_PHASE_LEAVING || connection->command_count == NBD_MAX_COMMANDS)
        return NBD_STEP_WAITS;
    return take_request(connection);
}
