/*
 * Replies on their way out. They gather in the thread's batch, which goes in one system call. What the socket does not
 * take is copied to the connection's backlog, and the connection makes no more replies until that is gone.
 */
#pragma once

#include "core/disk/disk.h"

struct nbd_connection;

enum {
    NBD_BATCH_SEGMENTS = 512,
    NBD_BATCH_TEXT_BYTES = 16 << 10,
    NBD_BATCH_BUFFERS = 64,
};

/* Empty between turns. */
struct nbd_batch {
    struct disk_pins pins;
    struct iovec segments[NBD_BATCH_SEGMENTS];
    uint32_t frames[NBD_BATCH_SEGMENTS];
    size_t data_bytes;

    uint8_t text[NBD_BATCH_TEXT_BYTES]; /* everything but disk data */
    size_t text_bytes;

    void *buffers[NBD_BATCH_BUFFERS]; /* to free once sent */
    unsigned buffer_count;
};

struct nbd_output {
    uint8_t *backlog;
    size_t backlog_bytes, backlog_sent_bytes, charged_bytes;
    size_t turn_bytes;
};

void nbd_batch_init(struct nbd_batch *batch);

/* Sends what it can of the backlog. */
void nbd_output_begin_turn(struct nbd_connection *connection);
void nbd_output_flush(struct nbd_connection *connection);
void nbd_output_discard(struct nbd_connection *connection);

bool nbd_output_is_backlogged(const struct nbd_connection *connection);
bool nbd_output_turn_is_over(const struct nbd_connection *connection);

/* Whether to make another reply now. If not, a later turn is certain. */
bool nbd_output_is_open(const struct nbd_connection *connection);

/* Room for up to NBD_BATCH_TEXT_BYTES, to be filled before the next call here. */
uint8_t *nbd_output_text(struct nbd_connection *connection, size_t length);

/* Makes room for a header and up to a step of data, and returns whether the output is still open. */
bool nbd_output_make_room(struct nbd_connection *connection, size_t data_bytes);

/* After nbd_output_make_room: adds a header and the range, from pinned frames, or nothing if not all is cached. */
bool nbd_output_cached(struct nbd_connection *connection, struct iovec header, uint64_t offset, size_t length);

/* After nbd_output_make_room: adds a header and data from malloc, which it takes over. */
void nbd_output_buffer(struct nbd_connection *connection, struct iovec header, void *buffer, size_t length);
