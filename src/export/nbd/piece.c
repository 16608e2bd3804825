#include "export/nbd/command.h"

#include "base/base.h"

#include <errno.h>
#include <stdlib.h>

bool nbd_piece_is_allowed(const struct nbd_connection *connection)
{
    return connection->piece_bytes < (nbd_connection_is_lean(connection) ? NBD_LEAN_STEP_BYTES : NBD_PARKED_BYTES);
}

uint32_t nbd_piece_length(const struct nbd_command *command, size_t most)
{
    most = MIN(most, nbd_connection_step_bytes(command->connection));
    uint32_t rest = command->request.length - command->issued_bytes;
    if (rest <= most)
        return rest;
    uint64_t overhang = (command->request.offset + command->issued_bytes + most) % NBD_PAGE_BYTES;
    return (uint32_t)(most - MIN(most, overhang));
}

static void charge(struct nbd_piece *piece, size_t bytes)
{
    struct nbd_connection *connection = piece->command->connection;
    connection->piece_bytes += bytes - piece->charged_bytes;
    nbd_connection_charge(connection, &piece->charged_bytes, bytes);
}

static void charge_in_full(struct nbd_piece *piece)
{
    charge(piece, sizeof *piece + sizeof *piece->command + piece->buffer_bytes);
}

void nbd_piece_adopt_buffer(struct nbd_piece *piece, void *buffer, size_t buffer_bytes)
{
    piece->buffer = buffer;
    piece->buffer_bytes = buffer_bytes;
    charge_in_full(piece);
}

void nbd_piece_destroy(struct nbd_piece *piece)
{
    charge(piece, 0);
    TAILQ_REMOVE(&piece->command->pieces, piece, link);
    free(piece->buffer);
    free(piece);
}

static void end(struct nbd_piece *piece)
{
    piece->ended = true;
    if (!piece->command->error)
        piece->command->error = piece->request.error;
    if (piece->request.op == DISK_READ || piece->request.op == DISK_EXTENTS)
        charge_in_full(piece);
    else
        nbd_piece_destroy(piece);
}

static void returned(struct loop_task *task)
{
    struct nbd_piece *piece = CONTAINER_OF(task, struct nbd_piece, returned);
    struct nbd_command *command = piece->command;
    command->connection->parked_writes -= piece->request.op == DISK_WRITE;
    end(piece);
    if (--command->parked_pieces == 0)
        nbd_command_unparked(command);
    nbd_connection_schedule(command->connection);
}

/* On the disk's home thread, so it reads only what never changes. */
static void disk_done(struct disk_request *request)
{
    struct nbd_piece *piece = CONTAINER_OF(request, struct nbd_piece, request);
    loop_post(piece->command->connection->thread->loop, &piece->returned);
}

struct nbd_piece *nbd_piece_create(struct nbd_command *command, enum disk_op op, size_t buffer_bytes)
{
    struct nbd_piece *piece = malloc(sizeof *piece);
    void *buffer = buffer_bytes ? malloc(buffer_bytes) : NULL;
    if (!piece || (buffer_bytes && !buffer)) {
        free(piece);
        free(buffer);
        command->error = -ENOMEM;
        return NULL;
    }
    *piece = (struct nbd_piece){
        .request = {.op = op,
                    .offset = command->request.offset + command->issued_bytes,
                    .segments = &piece->segment,
                    .done = disk_done},
        .segment = {buffer, buffer_bytes},
        .command = command,
        .returned.run = returned,
        .buffer = buffer,
        .buffer_bytes = buffer_bytes,
    };
    TAILQ_INSERT_TAIL(&command->pieces, piece, link);
    return piece;
}

bool nbd_piece_submit(struct nbd_piece *piece)
{
    struct nbd_connection *connection = piece->command->connection;
    bool writes = piece->request.op == DISK_WRITE;
    if (disk_submit(connection->export->disk, &piece->request)) {
        end(piece);
        return false;
    }
    piece->command->parked_pieces++;
    connection->parked_writes += writes;
    charge_in_full(piece);
    return true;
}
