#include "export/nbd/input.h"

#include "export/nbd/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static void free_stash(struct nbd_connection *connection)
{
    free(connection->input.stash);
    connection->input.stash = NULL;
    nbd_connection_charge(connection, &connection->input.charged_bytes, 0);
}

void nbd_input_discard(struct nbd_connection *connection)
{
    free_stash(connection);
    connection->input.bytes = NULL;
    connection->input.length = 0;
}

void nbd_input_receive(struct nbd_connection *connection)
{
    struct nbd_input *input = &connection->input;
    struct nbd_thread *thread = connection->thread;
    if (!thread->receive_buffer)
        thread->receive_buffer = malloc(NBD_STEP_BYTES);
    if (!thread->receive_buffer) {
        connection->broken = true;
        return;
    }
    if (input->length)
        memcpy(thread->receive_buffer, input->bytes, input->length);
    input->bytes = thread->receive_buffer;
    free_stash(connection);

    size_t room = nbd_connection_step_bytes(connection) - input->length;
    ssize_t received = nbd_transport_receive(&connection->transport, input->bytes + input->length, room);
    if (received > 0)
        input->length += (size_t)received;
    else if (received == 0)
        connection->phase = NBD_PHASE_LEAVING;
    else if (received != -EAGAIN)
        connection->broken = true;
}

void nbd_input_end_turn(struct nbd_connection *connection)
{
    struct nbd_input *input = &connection->input;
    if (input->length == 0) {
        nbd_input_discard(connection);
        return;
    }
    if (input->stash)
        return;
    input->stash = malloc(input->length);
    if (!input->stash) {
        connection->broken = true;
        return;
    }
    input->bytes = memcpy(input->stash, input->bytes, input->length);
    nbd_connection_charge(connection, &input->charged_bytes, input->length);
}
