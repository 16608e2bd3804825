/* Writes sealed records and the header to the fast store, moves the tail, and gives up a fast store that fails. */
#include "store/write_log/state.h"

#include <stdlib.h>

/* A fast store is never given up sooner than this for its silence, however short --store-timeout is. */
#define LEAST_TIMEOUT_NS SECOND_NS
/* The pause between tries to clear the marks, or to empty a log that has been given up. */
#define RETRY_NS SECOND_NS

/* Without a flush that waits, the log is still flushed when this share of the buffer has been written. */
enum { FLUSHES_PER_BUFFER = 8 };

int writer_open(struct write_log *log)
{
    struct writer *writer = &log->writer;
    /* Rule 7: what the last worker did not see flushed is written again, as the same bytes in the same place. */
    writer->sent = writer->written = writer->record_end = log->buffer.state->flushed;
    writer->header_block = aligned_alloc(LOG_BLOCK_BYTES, LOG_BLOCK_BYTES);
    return writer->header_block ? 0 : -ENOMEM;
}

void writer_close(struct write_log *log)
{
    if (log->writer.store)
        store_close(log->writer.store);
    free(log->writer.header_block);
}

void writer_fail(struct write_log *log, int error)
{
    struct buffer_state *state = log->buffer.state;
    log->writer.errors++;
    if (state->log_error)
        return;
    state->log_error = error;
    buffer_seal(&log->buffer);
    log->host->log_failed(log->host, error);
    log_wake(log);
}

/* ---- Records ---- */

static void send_blocks(struct write_log *log, struct log_write *write, struct iovec blocks, uint64_t offset,
                        void (*done)(struct store_io *io), uint64_t now_ns)
{
    write->log = log;
    write->segment = blocks;
    const struct store_io io = {.op = STORE_WRITE,
                                .offset = offset,
                                .length = blocks.iov_len,
                                .segments = &write->segment,
                                .segment_count = 1,
                                .done = done};
    own_io_send(&write->own, log->writer.store, io, now_ns);
}

static struct write_log *end_write(struct store_io *io)
{
    struct log_write *write = CONTAINER_OF(io, struct log_write, own.io);
    write->own.is_busy = false;
    if (io->error)
        writer_fail(write->log, io->error);
    else
        write->log->writer.written_bytes += io->length;
    log_wake(write->log);
    return write->log;
}

/* Writes complete in any order, and a flush may count only on those that have no gap before them. */
static void records_written(struct store_io *io)
{
    struct writer *writer = &end_write(io)->writer;
    for (; writer->write_count && !writer->writes[writer->first_write].own.is_busy; writer->write_count--) {
        writer->written = MAX(writer->written, writer->writes[writer->first_write].record_end);
        writer->first_write = (writer->first_write + 1) % WRITER_WRITES;
    }
}

/* A record goes in one write, unless it is too long or lies across the end of either ring. */
static void send_records(struct write_log *log, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    const struct buffer *buffer = &log->buffer;
    const struct log_header *header = &buffer->state->header;
    while (writer->sent < buffer->state->sealed && writer->write_count < WRITER_WRITES) {
        uint64_t position = writer->sent;
        if (position == writer->record_end)
            writer->record_end = buffer_record_end(buffer, position);
        uint64_t blocks = MIN(writer->record_end - position, writer->store->max_io_bytes / LOG_BLOCK_BYTES);
        blocks = MIN(blocks, buffer->capacity_blocks - position % buffer->capacity_blocks);
        blocks = MIN(blocks, header->ring_blocks - position % header->ring_blocks);
        writer->sent += blocks;

        struct log_write *write = &writer->writes[(writer->first_write + writer->write_count++) % WRITER_WRITES];
        write->record_end = writer->sent == writer->record_end ? writer->record_end : 0;
        send_blocks(log, write, (struct iovec){buffer_block(buffer, position), blocks * LOG_BLOCK_BYTES},
                    log_offset_of(header, position), records_written, now_ns);
    }
}

/* ---- The header ---- */

static void header_written(struct store_io *io)
{
    end_write(io)->writer.header_step = io->error ? HEADER_IDLE : HEADER_WRITTEN;
}

static void send_header_copy(struct write_log *log, unsigned copy, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    writer->header_step = HEADER_WRITING;
    writer->header_copy = copy;
    send_blocks(log, &writer->header_write, (struct iovec){writer->header_block, LOG_BLOCK_BYTES},
                copy * LOG_BLOCK_BYTES, header_written, now_ns);
}

static void begin_header(struct write_log *log, uint64_t tail, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    struct buffer_state *state = log->buffer.state;
    struct log_header header = state->header;
    header.tail = writer->header_tail = tail;
    writer->header_witnesses = header.known_witnesses;
    state->guarded_witnesses |= header.known_witnesses;
    log_encode_header(writer->header_block, &header);
    send_header_copy(log, 0, now_ns);
}

/* Rule 2: the tail has moved only once a replay would start there, whichever copy it reads. */
static void header_flushed(struct write_log *log)
{
    struct writer *writer = &log->writer;
    struct buffer_state *state = log->buffer.state;
    if (writer->header_copy + 1 < LOG_HEADER_COPIES) {
        send_header_copy(log, writer->header_copy + 1, log_now_ns(log));
        return;
    }
    writer->header_step = HEADER_IDLE;
    writer->is_emptied = state->log_error && writer->header_tail == state->sealed;
    if (state->log_error)
        return;
    state->guarded_witnesses = writer->header_witnesses;
    buffer_retire(&log->buffer, writer->header_tail);
}

/* ---- Flushes ---- */

static void log_flushed(struct store_io *io)
{
    struct write_log *log = CONTAINER_OF(io, struct write_log, writer.flush.io);
    struct writer *writer = &log->writer;
    writer->flush.is_busy = false;
    if (io->error) {
        writer_fail(log, io->error);
        if (writer->header_step != HEADER_WRITING)
            writer->header_step = HEADER_IDLE;
    }
    if (!log->buffer.state->log_error)
        log->buffer.state->flushed = writer->flush_position;
    if (writer->header_step == HEADER_FLUSHING)
        header_flushed(log);
    log_wake(log);
}

static bool are_records_worth_a_flush(const struct write_log *log, const struct log_demand *demand)
{
    const struct writer *writer = &log->writer;
    uint64_t unflushed_blocks = writer->written - log->buffer.state->flushed;
    if (log->buffer.state->log_error || unflushed_blocks == 0)
        return false;
    return writer->written >= demand->first_flush || writer->write_count == 0 ||
           unflushed_blocks >= log->buffer.capacity_blocks / FLUSHES_PER_BUFFER;
}

/* One flush is in flight at a time, and serves every member's caller and the header. */
static void send_flush(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    if (writer->flush.is_busy || (writer->header_step != HEADER_WRITTEN && !are_records_worth_a_flush(log, demand)))
        return;
    if (writer->header_step == HEADER_WRITTEN)
        writer->header_step = HEADER_FLUSHING;
    writer->flush_position = writer->written;
    own_io_send(&writer->flush, writer->store, (struct store_io){.op = STORE_FLUSH, .done = log_flushed}, now_ns);
}

/* ---- A fast store that hangs or has failed ---- */

static uint64_t oldest_sent_ns(const struct writer *writer)
{
    uint64_t oldest_ns = own_io_earlier_ns(&writer->flush, own_io_earlier_ns(&writer->header_write.own, NEVER_NS));
    for (unsigned at = 0; at < writer->write_count; at++)
        oldest_ns = own_io_earlier_ns(&writer->writes[(writer->first_write + at) % WRITER_WRITES].own, oldest_ns);
    return oldest_ns;
}

/* The log is given up half way to the timeout, so that the flushes which wait for it can still succeed. */
static uint64_t watch(struct write_log *log, uint64_t since_ns, uint64_t now_ns)
{
    if (since_ns == NEVER_NS)
        return NEVER_NS;
    uint64_t overdue_ns = since_ns + MAX(log->tuning.store_timeout_ns / 2, LEAST_TIMEOUT_NS);
    if (now_ns >= overdue_ns)
        writer_fail(log, -ETIMEDOUT);
    return overdue_ns;
}

static bool is_usable(struct writer *writer)
{
    writer->is_fenced = writer->is_fenced || (writer->store && store_fence(writer->store));
    return writer->is_fenced;
}

/*
 * Rule 6: the members get all that the log has flushed, then their marks are cleared, and then they get the rest. Until
 * the marks are gone the fast store may come back at the next boot, and its replay must explain all that it finds.
 */
static uint64_t abandon(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct buffer_state *state = log->buffer.state;
    struct writer *writer = &log->writer;
    if (state->stored < state->flushed)
        return NEVER_NS;
    if (!writer->has_cleared_marks) {
        if (now_ns < writer->retry_ns)
            return writer->retry_ns;
        log->wait_error = log->host->clear_marks(log->host);
        writer->has_cleared_marks = !log->wait_error;
        if (log->wait_error)
            writer->retry_ns = now_ns + store_retry_period_ns(log->tuning.store_timeout_ns);
        return now_ns;
    }
    if (state->stored < state->sealed || demand->tail_limit < state->sealed)
        return NEVER_NS;
    buffer_retire(&log->buffer, state->sealed);
    state->are_marks_cleared = true;
    return now_ns;
}

/*
 * If the fast store works again, it is told that it holds nothing, so that the next start does not refuse it as stale.
 */
static uint64_t empty_abandoned_log(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    if (writer->is_emptied || !writer->store)
        return NEVER_NS;
    send_flush(log, demand, now_ns);
    if (writer->header_step != HEADER_IDLE)
        return NEVER_NS;
    if (now_ns < writer->retry_ns)
        return writer->retry_ns;
    writer->retry_ns = now_ns + RETRY_NS;
    if (is_usable(writer))
        begin_header(log, log->buffer.state->sealed, now_ns);
    return writer->retry_ns;
}

uint64_t writer_run(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct writer *writer = &log->writer;
    const struct buffer_state *state = log->buffer.state;
    if (state->log_error)
        return state->are_marks_cleared ? empty_abandoned_log(log, demand, now_ns) : abandon(log, demand, now_ns);
    if (!is_usable(writer)) {
        writer->fence_began_ns = writer->fence_began_ns ? writer->fence_began_ns : now_ns;
        return MIN(watch(log, writer->fence_began_ns, now_ns), now_ns + STORE_FENCE_PERIOD_NS);
    }

    send_records(log, now_ns);
    uint64_t tail = MIN(state->stored, demand->tail_limit);
    bool has_forgotten_witness = state->guarded_witnesses & ~state->header.known_witnesses;
    if (writer->header_step == HEADER_IDLE && (tail > state->tail || has_forgotten_witness))
        begin_header(log, tail, now_ns);
    send_flush(log, demand, now_ns);
    return watch(log, oldest_sent_ns(writer), now_ns);
}
