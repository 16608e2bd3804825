/* A connection's I/O: its socket, the input that it has received, and the replies that are on their way out. */
#include "export/nbd/connection.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* ---- The socket ---- */

enum {
    /*
     * A Unix socket's buffer does not grow by itself, and replies that do not fit in it cost a copy. The kernel doubles
     * this figure.
     */
    LARGE_SEND_BUFFER_BYTES = 1 << 20,

    /* With these, the connection of a peer that lost power ends after two minutes. */
    KEEPALIVE_IDLE_SECONDS = 60,
    KEEPALIVE_INTERVAL_SECONDS = 10,
    KEEPALIVE_PROBES = 6,
};

/* A socket works without any of these options, so a refusal is no reason to turn the client away. */
static void tune(int fd, int level, int option, int value)
{
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

void nbd_transport_open(struct nbd_transport *transport, int fd, bool large_buffer)
{
    transport->fd = fd;
    int domain = AF_UNIX;
    (void)getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    if (domain != AF_UNIX) {
        tune(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        tune(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        tune(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
        tune(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
        tune(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    } else if (large_buffer) {
        tune(fd, SOL_SOCKET, SO_SNDBUF, LARGE_SEND_BUFFER_BYTES);
    }
}

void nbd_transport_close(struct nbd_transport *transport)
{
    if (transport->session)
        nbd_transport_tls_close(transport);
    close(transport->fd);
    *transport = (struct nbd_transport){.fd = -1};
}

/* This and transport_send keep the contract of their TLS counterparts. */
static ssize_t transport_receive(struct nbd_transport *transport, void *buffer, size_t length)
{
    if (transport->session)
        return nbd_transport_tls_receive(transport, buffer, length);
    ssize_t received = recv(transport->fd, buffer, length, 0);
    return received < 0 ? -errno : received;
}

static ssize_t transport_send(struct nbd_transport *transport, struct iovec *segments, size_t count)
{
    if (transport->session)
        return nbd_transport_tls_send(transport, segments, count);
    struct msghdr message = {.msg_iov = segments, .msg_iovlen = count};
    ssize_t sent = sendmsg(transport->fd, &message, MSG_NOSIGNAL);
    return sent < 0 ? -errno : sent;
}

/* ---- Input ---- */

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
    ASSERT_SLOW(input->length < NBD_LEAN_STEP_BYTES);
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
    ssize_t received = transport_receive(&connection->transport, input->bytes + input->length, room);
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

/* ---- Output ---- */

void nbd_batch_init(struct nbd_batch *batch)
{
    batch->pins = (struct disk_pins){.segments = batch->segments, .frames = batch->frames, .room = NBD_BATCH_SEGMENTS};
}

bool nbd_output_is_backlogged(const struct nbd_connection *connection)
{
    return connection->output.backlog;
}

bool nbd_output_turn_is_over(const struct nbd_connection *connection)
{
    return connection->output.turn_bytes >= NBD_TURN_BYTES;
}

bool nbd_output_is_open(const struct nbd_connection *connection)
{
    return !connection->broken && !nbd_output_is_backlogged(connection) && !nbd_output_turn_is_over(connection);
}

void nbd_output_discard(struct nbd_connection *connection)
{
    struct nbd_output *output = &connection->output;
    free(output->backlog);
    output->backlog = NULL;
    output->backlog_bytes = output->backlog_sent_bytes = 0;
    nbd_connection_charge(connection, &output->charged_bytes, 0);
}

static size_t send_some(struct nbd_connection *connection, struct iovec *segments, size_t count)
{
    ssize_t sent = transport_send(&connection->transport, segments, count);
    if (sent < 0) {
        connection->broken |= sent != -EAGAIN;
        return 0;
    }
    connection->output.turn_bytes += (size_t)sent;
    return (size_t)sent;
}

void nbd_output_begin_turn(struct nbd_connection *connection)
{
    struct nbd_output *output = &connection->output;
    output->turn_bytes = 0;
    if (!output->backlog)
        return;
    struct iovec rest = {output->backlog + output->backlog_sent_bytes,
                         output->backlog_bytes - output->backlog_sent_bytes};
    output->backlog_sent_bytes += send_some(connection, &rest, 1);
    if (output->backlog_sent_bytes == output->backlog_bytes)
        nbd_output_discard(connection);
}

static void keep_unsent(struct nbd_connection *connection, const struct nbd_batch *batch, size_t sent_bytes)
{
    struct nbd_output *output = &connection->output;
    size_t unsent_bytes = batch->text_bytes + batch->data_bytes - sent_bytes;
    if (unsent_bytes == 0 || connection->broken)
        return;
    uint8_t *backlog = realloc(output->backlog, output->backlog_bytes + unsent_bytes);
    if (!backlog) {
        connection->broken = true;
        return;
    }
    uint8_t *end = backlog + output->backlog_bytes;
    for (uint32_t i = 0; i < batch->pins.segment_count; i++) {
        const struct iovec *segment = &batch->segments[i];
        size_t skip = MIN(sent_bytes, segment->iov_len);
        end = mempcpy(end, (const uint8_t *)segment->iov_base + skip, segment->iov_len - skip);
        sent_bytes -= skip;
    }
    output->backlog = backlog;
    output->backlog_bytes += unsent_bytes;
    nbd_connection_charge(connection, &output->charged_bytes, output->backlog_bytes);
}

void nbd_output_flush(struct nbd_connection *connection)
{
    struct nbd_batch *batch = &connection->thread->batch;
    if (batch->pins.segment_count) {
        bool may_send = !connection->broken && !nbd_output_is_backlogged(connection);
        keep_unsent(connection, batch,
                    may_send ? send_some(connection, batch->segments, batch->pins.segment_count) : 0);
    }
    if (batch->pins.frame_count)
        disk_unpin(connection->export->disk, &batch->pins);
    while (batch->buffer_count)
        free(batch->buffers[--batch->buffer_count]);
    batch->pins.segment_count = 0;
    batch->text_bytes = batch->data_bytes = 0;
}

static uint8_t *append_text(struct nbd_batch *batch, size_t length)
{
    uint8_t *text = batch->text + batch->text_bytes;
    uint32_t count = batch->pins.segment_count;
    if (count && (uint8_t *)batch->segments[count - 1].iov_base + batch->segments[count - 1].iov_len == text)
        batch->segments[count - 1].iov_len += length;
    else
        batch->segments[batch->pins.segment_count++] = (struct iovec){text, length};
    batch->text_bytes += length;
    return text;
}

static bool fits(const struct nbd_batch *batch, size_t text_bytes, size_t segments)
{
    return batch->text_bytes + text_bytes <= NBD_BATCH_TEXT_BYTES &&
           MAX(batch->pins.segment_count, batch->pins.frame_count) + segments <= NBD_BATCH_SEGMENTS;
}

uint8_t *nbd_output_text(struct nbd_connection *connection, size_t length)
{
    ASSERT_SLOW(length <= NBD_BATCH_TEXT_BYTES);
    struct nbd_batch *batch = &connection->thread->batch;
    if (!fits(batch, length, 1))
        nbd_output_flush(connection);
    return append_text(batch, length);
}

bool nbd_output_make_room(struct nbd_connection *connection, size_t data_bytes)
{
    const struct nbd_batch *batch = &connection->thread->batch;
    size_t segments = 1 + data_bytes / NBD_PAGE_BYTES + 2; /* a header, whole pages, and a fragment at each end */
    if (!fits(batch, NBD_MAX_DATA_HEADER_BYTES, segments) || batch->buffer_count == NBD_BATCH_BUFFERS ||
        batch->data_bytes + data_bytes > nbd_connection_step_bytes(connection))
        nbd_output_flush(connection);
    return nbd_output_is_open(connection);
}

/* The header gets a segment of its own, even if it is empty, so that it can be taken back. */
static void append_header(struct nbd_batch *batch, struct iovec header)
{
    void *text = memcpy(batch->text + batch->text_bytes, header.iov_base, header.iov_len);
    batch->segments[batch->pins.segment_count++] = (struct iovec){text, header.iov_len};
    batch->text_bytes += header.iov_len;
}

/*
 * The kernel copies one segment after another. Without this it would stall at the start of each, for the page-table
 * walk and the first cache lines.
 */
static void prefetch_start(const struct iovec *segment)
{
    enum { LINE_BYTES = 64, PREFETCH_BYTES = 256 };
    for (size_t at = 0; at < MIN(segment->iov_len, PREFETCH_BYTES); at += LINE_BYTES)
        __builtin_prefetch((const char *)segment->iov_base + at);
}

bool nbd_output_cached(struct nbd_connection *connection, struct iovec header, uint64_t offset, size_t length)
{
    struct nbd_batch *batch = &connection->thread->batch;
    uint32_t segment_count = batch->pins.segment_count;
    append_header(batch, header);
    if (disk_pin(connection->export->disk, offset, length, &batch->pins) < length) {
        /* Frames that it did pin are released with the rest of the batch. */
        batch->pins.segment_count = segment_count;
        batch->text_bytes -= header.iov_len;
        return false;
    }
    prefetch_start(&batch->segments[segment_count + 1]);
    batch->data_bytes += length;
    return true;
}

void nbd_output_buffer(struct nbd_connection *connection, struct iovec header, void *buffer, size_t length)
{
    struct nbd_batch *batch = &connection->thread->batch;
    append_header(batch, header);
    batch->segments[batch->pins.segment_count++] = (struct iovec){buffer, length};
    batch->buffers[batch->buffer_count++] = buffer;
    batch->data_bytes += length;
}
