/*
 * A request from its arrival to its answer. Together with the state that this takes, it is called a *command*.
 *
 *   current --> parked --> ready --> answered
 *       |___________________^
 *
 * The current command goes to the disk in *parts* of at most a step, so a client cannot make the server allocate a
 * buffer of the length that it names. A part *parks* if the disk cannot finish it at once.
 */
#include "export/nbd/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct nbd_part {
    struct disk_request request;
    struct iovec segment;
    struct nbd_command *command;
    TAILQ_ENTRY(nbd_part) link;
    struct loop_task returned; /* carries it from the disk thread back to the thread */
    bool ended;
    void *buffer; /* from malloc, or NULL */
    size_t buffer_bytes, charged_bytes;
};

struct nbd_command {
    struct nbd_request request;
    struct nbd_connection *connection;
    TAILQ_ENTRY(nbd_command) link;
    TAILQ_HEAD(, nbd_part) parts; /* by offset: those with the disk, and those that hold some of the answer */
    unsigned parked_parts;
    uint32_t issued_bytes, sent_bytes;
    bool owes_flush; /* a write with FUA: one flush follows all its parts */
    int error;       /* the first that any part had */
};

static void command_unparked(struct nbd_command *command);

/* ---- Parts ---- */

/* Whether the connection may take memory for another part. */
static bool part_is_allowed(const struct nbd_connection *connection)
{
    return connection->part_bytes < (nbd_connection_is_lean(connection) ? NBD_LEAN_STEP_BYTES : NBD_PARKED_BYTES);
}

/* The length of the command's next part, if at most `most` bytes are available. It may be 0. */
static uint32_t part_length(const struct nbd_command *command, size_t most)
{
    most = MIN(most, nbd_connection_step_bytes(command->connection));
    uint32_t rest = command->request.length - command->issued_bytes;
    if (rest <= most)
        return rest;
    uint64_t overhang = (command->request.offset + command->issued_bytes + most) % NBD_PAGE_BYTES;
    return (uint32_t)(most - MIN(most, overhang));
}

static void charge_part(struct nbd_part *part, size_t bytes)
{
    struct nbd_connection *connection = part->command->connection;
    connection->part_bytes += bytes - part->charged_bytes;
    nbd_connection_charge(connection, &part->charged_bytes, bytes);
}

static void charge_in_full(struct nbd_part *part)
{
    charge_part(part, sizeof *part + sizeof *part->command + part->buffer_bytes);
}

/* Gives a parked part the buffer that its bytes are in. */
static void part_adopt_buffer(struct nbd_part *part, void *buffer, size_t buffer_bytes)
{
    part->buffer = buffer;
    part->buffer_bytes = buffer_bytes;
    charge_in_full(part);
}

static void part_destroy(struct nbd_part *part)
{
    charge_part(part, 0);
    TAILQ_REMOVE(&part->command->parts, part, link);
    free(part->buffer);
    free(part);
}

static void end_part(struct nbd_part *part)
{
    part->ended = true;
    if (!part->command->error)
        part->command->error = part->request.error;
    if (part->request.op == DISK_READ || part->request.op == DISK_EXTENTS)
        charge_in_full(part);
    else
        part_destroy(part);
}

static void part_returned(struct loop_task *task)
{
    struct nbd_part *part = CONTAINER_OF(task, struct nbd_part, returned);
    struct nbd_command *command = part->command;
    command->connection->parked_writes -= part->request.op == DISK_WRITE;
    ASSERT(command->parked_parts > 0);
    end_part(part);
    if (--command->parked_parts == 0)
        command_unparked(command);
    nbd_connection_schedule(command->connection);
}

/* This callback runs on the disk thread, so it may read only fields that never change. */
static void disk_done(struct disk_request *request)
{
    struct nbd_part *part = CONTAINER_OF(request, struct nbd_part, request);
    loop_post(part->command->connection->thread->loop, &part->returned);
}

/* Appends a part with a buffer, unless buffer_bytes is 0. Without memory, fails the command and returns NULL. */
static struct nbd_part *part_create(struct nbd_command *command, enum disk_op op, size_t buffer_bytes)
{
    struct nbd_part *part = malloc(sizeof *part);
    void *buffer = buffer_bytes ? malloc(buffer_bytes) : NULL;
    if (!part || (buffer_bytes && !buffer)) {
        free(part);
        free(buffer);
        command->error = -ENOMEM;
        return NULL;
    }
    *part = (struct nbd_part){
        .request = {.op = op,
                    .offset = command->request.offset + command->issued_bytes,
                    .segments = &part->segment,
                    .done = disk_done},
        .segment = {buffer, buffer_bytes},
        .command = command,
        .returned.run = part_returned,
        .buffer = buffer,
        .buffer_bytes = buffer_bytes,
    };
    TAILQ_INSERT_TAIL(&command->parts, part, link);
    return part;
}

/* Returns true if the part parked. Otherwise it has ended, and is freed unless it holds some of the answer. */
static bool part_submit(struct nbd_part *part)
{
    struct nbd_connection *connection = part->command->connection;
    bool writes = part->request.op == DISK_WRITE;
    if (disk_submit(connection->export->disk, &part->request)) {
        end_part(part);
        return false;
    }
    part->command->parked_parts++;
    connection->parked_writes += writes;
    charge_in_full(part);
    return true;
}

/*
 * ---- Reads ----
 *
 * Cached data goes out from pinned frames; the rest is read into parts, several at a time, and sent in order.
 *
 * A structured reply is a chunk for each part, and other replies may come between them. A simple reply, or one with
 * DF, is *unbroken*: once begun it holds up all others, and it cannot report an error. So it begins as late as memory
 * allows.
 */

static bool is_unbroken(const struct nbd_command *command)
{
    return !command->connection->terms.structured || (command->request.flags & NBD_CMD_FLAG_DF);
}

/* Builds, in `room`, the header that goes before the next `length` bytes. It may be empty. */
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

static bool send_first_part(struct nbd_command *command)
{
    struct nbd_part *part = TAILQ_FIRST(&command->parts);
    if (!part || !part->ended || !nbd_output_make_room(command->connection, part->buffer_bytes))
        return false;
    uint8_t room[NBD_MAX_DATA_HEADER_BYTES];
    uint32_t length = (uint32_t)part->buffer_bytes;
    nbd_output_buffer(command->connection, make_header(command, length, room), part->buffer, length);
    part->buffer = NULL;
    part_destroy(part);
    ASSERT(TAILQ_FIRST(&command->parts) != part); /* the static analyser cannot tell this by itself */
    note_sent(command, length);
    return true;
}

/* Sends a finished read's parts, and returns whether that was all of them. */
static bool read_answer(struct nbd_command *command)
{
    while (command->sent_bytes < command->request.length)
        if (!send_first_part(command))
            return false;
    return true;
}

static void read_part(struct nbd_command *command, uint32_t length)
{
    struct nbd_part *part = part_create(command, DISK_READ, length);
    if (!part)
        return;
    part->request.length = length;
    command->issued_bytes += length;
    part_submit(part);
}

/* Sends or requests the next part of a read. Returns false if it has to wait. */
static bool advance_read(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    bool begun = connection->sender == command;
    uint32_t length = part_length(command, NBD_STEP_BYTES);
    bool allowed = part_is_allowed(connection);
    if (TAILQ_EMPTY(&command->parts)) {
        if (!nbd_output_make_room(connection, length))
            return false;
        if (send_cached(command, length))
            return true;
        /* A reply that has begun may exceed the limit: all the memory may be in replies that wait for it to end. */
        allowed |= begun;
    } else if ((begun || !is_unbroken(command) || !allowed) && send_first_part(command)) {
        return true;
    }
    if (!allowed || length == 0 || !nbd_output_is_open(connection))
        return false;
    read_part(command, length);
    return true;
}

/* Returns NBD_STEP_MADE once the command need no longer be the current one. */
static enum nbd_step issue_read(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    while (!command->error && (command->issued_bytes < command->request.length || connection->sender == command))
        if (!advance_read(command))
            return NBD_STEP_WAITS;
    /* The read failed after its header had promised the data. The protocol's only way to say so is to hang up. */
    if (connection->sender == command)
        connection->broken = true;
    return NBD_STEP_MADE;
}

/* ---- Writes, whose payload goes to the disk as it arrives ---- */

/*
 * A part is written straight from the receive buffer, and takes the whole buffer with it if it parks. That costs too
 * much memory to repeat. So while one part is parked, and the next is likely to park too, each gets a copy of just its
 * own bytes.
 */
static void write_part(struct nbd_command *command, uint32_t length)
{
    struct nbd_connection *connection = command->connection;
    bool in_place = !connection->input.stash && !connection->parked_writes && !nbd_connection_is_lean(connection);
    struct nbd_part *part = part_create(command, DISK_WRITE, in_place ? 0 : length);
    if (!part)
        return;
    part->request.length = length;
    if (in_place)
        part->segment = (struct iovec){connection->input.bytes, length};
    else
        memcpy(part->buffer, connection->input.bytes, length);

    if (part_submit(part) && in_place) {
        /* The rest of the input stays readable there: no part comes back during a turn. */
        part_adopt_buffer(part, connection->thread->receive_buffer, NBD_STEP_BYTES);
        connection->thread->receive_buffer = NULL;
    }
}

/* Returns NBD_STEP_MADE once the whole payload has been taken from the input. */
static enum nbd_step issue_write(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    while (command->issued_bytes < command->request.length) {
        uint32_t length = part_length(command, connection->input.length);
        if (length == 0 && connection->phase == NBD_PHASE_LEAVING) {
            command->error = -EINVAL; /* the rest will never come */
            break;
        }
        if (length == 0)
            return NBD_STEP_NEEDS_INPUT;
        /* A write that has failed is still read to its end, where the next request starts. */
        if (!command->error) {
            if (!part_is_allowed(connection))
                return NBD_STEP_WAITS;
            write_part(command, length);
        }
        nbd_input_consume(&connection->input, length);
        command->issued_bytes += length;
    }
    return NBD_STEP_MADE;
}

/* ---- Commands ---- */

static void destroy_command(struct nbd_command *command)
{
    for (struct nbd_part *part = TAILQ_FIRST(&command->parts), *next; part; part = next) {
        next = TAILQ_NEXT(part, link);
        part_destroy(part);
    }
    command->connection->command_count--;
    free(command);
}

static void destroy_all(struct nbd_commands *commands)
{
    for (struct nbd_command *command = TAILQ_FIRST(commands), *next; command; command = next) {
        next = TAILQ_NEXT(command, link);
        destroy_command(command);
    }
    TAILQ_INIT(commands);
}

/* Puts a command that is wholly issued on the parked or the ready list. A write with FUA first gets its flush. */
static void enqueue(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    if (command->owes_flush && !command->parked_parts && !command->error && connection->phase != NBD_PHASE_CLOSED) {
        command->owes_flush = false;
        struct nbd_part *flush = part_create(command, DISK_FLUSH, 0);
        if (flush)
            part_submit(flush);
    }
    struct nbd_commands *list = command->parked_parts ? &connection->parked : &connection->ready;
    TAILQ_INSERT_TAIL(list, command, link);
}

/* The disk has given back the command's last parked part. */
static void command_unparked(struct nbd_command *command)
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
        destroy_command(command);
    else
        enqueue(command);
}

void nbd_commands_abandon(struct nbd_connection *connection)
{
    ASSERT(connection->phase == NBD_PHASE_CLOSED);
    if (connection->current)
        retire_current(connection);
    destroy_all(&connection->ready);
}

void nbd_commands_destroy(struct nbd_connection *connection)
{
    nbd_commands_abandon(connection);
    destroy_all(&connection->parked);
    ASSERT(connection->command_count == 0 && connection->part_bytes == 0);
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
    if (!part_is_allowed(command->connection))
        return NBD_STEP_WAITS;

    const struct nbd_request *request = &command->request;
    enum disk_op op = op_without_payload(request->type);
    uint32_t extent_room = 0;
    if (op == DISK_EXTENTS)
        extent_room = request->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : NBD_MAX_EXTENTS;
    struct nbd_part *part = part_create(command, op, extent_room * sizeof(struct extent));
    if (!part)
        return NBD_STEP_MADE;
    part->request.length = request->length;
    part->request.extents = part->buffer;
    part->request.extent_room = extent_room;
    if ((request->flags & NBD_CMD_FLAG_FUA) && (op == DISK_ZERO || op == DISK_TRIM))
        part->request.flags |= DISK_FUA;
    if (request->flags & NBD_CMD_FLAG_NO_HOLE)
        part->request.flags |= DISK_NO_HOLE;
    if (request->flags & NBD_CMD_FLAG_FAST_ZERO)
        part->request.flags |= DISK_FAST;
    part_submit(part);
    return NBD_STEP_MADE;
}

static enum nbd_step issue_current(struct nbd_connection *connection)
{
    struct nbd_command *command = connection->current;
    enum nbd_step step;
    if (command->request.type == NBD_CMD_READ)
        step = issue_read(command);
    else if (command->request.type == NBD_CMD_WRITE)
        step = issue_write(command);
    else
        step = issue_whole(command);
    if (step == NBD_STEP_MADE)
        retire_current(connection);
    return step;
}

/* If the input starts with several reads, tells the disk of them all, so that it can prefetch what it will look up. */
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
    TAILQ_INIT(&command->parts);
    connection->command_count++;
    connection->current = command;
    return issue_current(connection);
}

static enum nbd_step answer(struct nbd_command *command)
{
    struct nbd_connection *connection = command->connection;
    if (!command->error && command->request.type == NBD_CMD_READ) {
        if (!read_answer(command))
            return NBD_STEP_WAITS;
    } else if (!command->error && command->request.type == NBD_CMD_BLOCK_STATUS) {
        const struct disk_request *result = &TAILQ_FIRST(&command->parts)->request;
        nbd_reply_extents(connection, &command->request, result->extents, result->extent_count);
    } else {
        nbd_reply_status(connection, &command->request, command->error);
    }
    TAILQ_REMOVE(&connection->ready, command, link);
    destroy_command(command);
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
