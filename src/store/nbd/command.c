#include "store/nbd/command.h"

#include <errno.h>
#include <string.h>

enum { REQUEST_HEADER_BYTES = 28 }; /* or more, with extended headers */

void nbd_command_move(struct nbd_command *command, struct nbd_commands *queue)
{
    if (command->queue)
        TAILQ_REMOVE(command->queue, command, link);
    TAILQ_INSERT_TAIL(queue, command, link);
    command->queue = queue;
}

static bool is_scattered(const struct store_io *io)
{
    if (io->op != STORE_READ && io->op != STORE_WRITE)
        return false;
    for (int i = 1; i < io->segment_count; i++)
        if (io->segments[i].iov_base != (char *)io->segments[i - 1].iov_base + io->segments[i - 1].iov_len)
            return true;
    return false;
}

bool nbd_command_reserve(struct nbd_command *command)
{
    if (!is_scattered(command->io))
        return true;
    command->slots = slots_find(command->send_queue->busy_slots, divide_up(command->io->length, NBD_SLOT_BYTES));
    command->send_queue->busy_slots |= command->slots;
    return command->slots != 0;
}

static char *buffer_of(const struct nbd_command *command)
{
    if (!command->slots)
        return command->io->segments[0].iov_base;
    return command->send_queue->slots + slots_first(command->slots) * NBD_SLOT_BYTES;
}

static void end(struct nbd_command *command, int error)
{
    if (!command->error)
        command->error = error;
    nbd_command_move(command, command->ended);
}

/* libnbd holds its lock during this call, so the command is only moved here, and is completed later. */
static int take_reply(void *context, int *code) /* NOLINT(readability-non-const-parameter) */
{
    struct nbd_command *command = context;
    /* No server can give this error. It is libnbd's own, for the commands of a connection that has ended. */
    if (*code != ENOTCONN)
        command->change->cookie = 0;
    end(command, -*code);
    return 1;
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
static int take_extent(void *context, const char *kind, uint64_t offset, uint32_t *entries, size_t count, int *code)
{
    (void)code;
    struct store_io *io = ((struct nbd_command *)context)->io;
    if (strcmp(kind, LIBNBD_CONTEXT_BASE_ALLOCATION) == 0 && count >= 2 && offset + entries[0] > io->offset)
        io->extent = (struct extent){MIN(offset + entries[0] - io->offset, io->length),
                                     entries[1] & (EXTENT_HOLE | EXTENT_ZERO)};
    return 0;
}

static int64_t ask_extent(struct nbd_command *command, const struct nbd_link *link, nbd_completion_callback replied)
{
    struct store_io *io = command->io;
    uint64_t start = round_down(io->offset, link->shape.block_bytes);
    uint64_t stop = MIN(round_up(io->offset + io->length, link->shape.block_bytes), link->shape.size_bytes);
    io->extent = (struct extent){io->length, 0};
    nbd_extent_callback found = {.callback = take_extent, .user_data = command};
    return nbd_aio_block_status(link->handle, MIN(stop - start, NBD_MAX_PART_BYTES), start, found, replied,
                                LIBNBD_CMD_FLAG_REQ_ONE);
}

static int64_t issue(struct nbd_command *command, const struct nbd_link *link)
{
    const struct store_io *io = command->io;
    nbd_completion_callback replied = {.callback = take_reply, .user_data = command};
    uint32_t durably = !link->shape.can_flush && link->shape.can_fua ? LIBNBD_CMD_FLAG_FUA : 0;
    uint64_t offset = io->offset + command->sent_bytes;
    uint64_t length = io->op == STORE_EXTENT ? io->length : MIN(io->length - command->sent_bytes, link->part_bytes);
    command->part_bytes = length;
    command->sent_bytes += length;
    switch (io->op) {
    case STORE_READ:
        return nbd_aio_pread(link->handle, buffer_of(command), length, offset, replied, 0);
    case STORE_WRITE:
        if (command->slots)
            slots_copy(io, buffer_of(command));
        return nbd_aio_pwrite(link->handle, buffer_of(command), length, offset, replied, durably);
    case STORE_ZERO:
        return nbd_aio_zero(link->handle, length, offset, replied,
                            durably | (io->keep_allocated ? LIBNBD_CMD_FLAG_NO_HOLE : 0));
    case STORE_TRIM:
        return nbd_aio_trim(link->handle, length, offset, replied, durably);
    case STORE_FLUSH:
        return nbd_aio_flush(link->handle, replied, 0);
    case STORE_EXTENT:
        break;
    }
    return ask_extent(command, link, replied);
}

/* A change enters the tracker before its first byte is sent, and leaves it in take_reply. */
static int issue_and_record(struct nbd_command *command, const struct nbd_link *link)
{
    const struct store_io *io = command->io;
    uint64_t end_bytes = link->tracker->issued_bytes + REQUEST_HEADER_BYTES + (io->op == STORE_WRITE ? io->length : 0);
    command->change->end_bytes = end_bytes;
    if (store_op_changes(io->op))
        command->change->cookie = NBD_UNKNOWN_COOKIE;
    int64_t cookie = issue(command, link);
    if (cookie < 0) {
        int error = nbd_get_errno() ? -nbd_get_errno() : -EIO;
        if (!nbd_aio_is_dead(link->handle))
            command->change->cookie = 0;
        return error;
    }
    link->tracker->issued_bytes = end_bytes;
    if (command->change->cookie)
        command->change->cookie = (uint64_t)cookie;
    link->tracker->last_cookie = (uint64_t)cookie;
    return 0;
}

void nbd_command_send(struct nbd_command *command, const struct nbd_link *link)
{
    enum store_op op = command->io->op;
    const struct nbd_shape *shape = &link->shape;
    int error;
    if ((op == STORE_ZERO && !shape->can_zero) || (op == STORE_TRIM && !shape->can_trim) ||
        (op == STORE_EXTENT && !shape->can_extents))
        end(command, -EOPNOTSUPP);
    else if (op == STORE_FLUSH && (!shape->can_flush || shape->read_only))
        end(command, 0); /* its writes were sent with FUA, or it has no cache to speak of */
    else if ((error = issue_and_record(command, link)))
        end(command, error);
}

/* A server may refuse a zero or a trim that is longer than its largest write, although it carries no data. */
static bool is_refused_as_too_long(const struct nbd_command *command, const struct nbd_link *link)
{
    enum store_op op = command->io->op;
    return (op == STORE_ZERO || op == STORE_TRIM) && (command->error == -EOVERFLOW || command->error == -EINVAL) &&
           link->handle && command->part_bytes > link->shape.payload_bytes;
}

bool nbd_command_finish(struct nbd_command *command, struct nbd_link *link)
{
    if (is_refused_as_too_long(command, link)) {
        link->part_bytes = link->shape.payload_bytes;
        command->sent_bytes -= command->part_bytes;
        command->error = 0;
        return false;
    }
    if (command->slots && command->io->op == STORE_READ && !command->error)
        slots_copy(command->io, buffer_of(command));
    command->send_queue->busy_slots &= ~command->slots;
    command->slots = 0;
    return command->error || command->sent_bytes == command->io->length;
}
