/*
 * What the files of the NBD server share. Each file calls only those below it:
 *
 *   server.c       exports, listening sockets, and which thread gets a client
 *   connection.c   a client's life, as a series of turns
 *   handshake.c    the options that come before the requests
 *   command.c      a request, from its arrival to its answer
 *   request.c      the wire form of requests and replies
 *   io.c           the socket, and the buffers for input and output
 *   tls.c          credentials, and the socket's bytes after STARTTLS
 *
 * All of a connection's state belongs to one I/O thread. It works in *turns*. In each it borrows the thread's receive
 * buffer and batch of replies, gets as far as it can without waiting, sends the batch, and keeps a copy of whatever is
 * left over. So an idle connection holds no buffer, and a slow one pins no frame.
 */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"
#include "export/nbd/nbd.h"
#include "export/nbd/wire.h"

#include <pthread.h>
#include <sys/uio.h>

/*
 * What clients may cost. docs/reference/nbd.md and docs/reference/memory.md repeat these figures.
 *
 * A connection keeps memory for three things: input that it cannot act on yet, parts of requests that are with the
 * disk, and output that the socket would not take. All of it counts against its export's allowance. Once that is
 * spent, the export's connections turn *lean*: they go on in small steps, which each may always take. So memory is
 * bounded, and yet no connection ever waits for another.
 */
enum {
    NBD_MAX_CONNECTIONS = 512,
    NBD_HANDSHAKE_SECONDS = 10,
    NBD_MAX_OPTION_BYTES = 12 << 10, /* the longest name and the longest query, with room to spare */
    NBD_MAX_PAYLOAD_BYTES = 32 << 20,
    NBD_MAX_COMMANDS = 256, /* unanswered, on one connection */
    NBD_MAX_EXTENTS = 512,  /* in one reply */

    /* Clients that left with requests parked. An export with this many takes no new clients until its store answers. */
    NBD_MAX_ABANDONED = 128,

    NBD_PAGE_BYTES = 4096, /* parts end at multiples of this, so that none makes the disk read before it writes */

    /*
     * A *step* is the most bytes in one receive, part or send. Longer steps would save system calls, but their data
     * would not stay in the CPU's cache.
     */
    NBD_STEP_BYTES = 256 << 10,
    NBD_LEAN_STEP_BYTES = 16 << 10,

    NBD_PARKED_BYTES = 4 << 20,     /* one connection's parts: 2 GB/s from a store that takes 2 ms */
    NBD_ALLOWANCE_BYTES = 16 << 20, /* unless the export sets its own */
    NBD_TURN_BYTES = 1 << 20,       /* sent to one client before the loop's others get a turn */
};

/* A request as it came over the wire. */
struct nbd_request {
    uint64_t cookie, offset;
    uint32_t length;
    uint16_t type, flags;
};

/* What the handshake settled. */
struct nbd_terms {
    uint64_t size_bytes;
    bool read_only;
    bool structured; /* the client takes structured replies */
    bool allocation; /* the base:allocation context is selected */
};

enum {
    NBD_ALLOCATION_CONTEXT_ID = 1,
    NBD_MAX_DATA_HEADER_BYTES = NBD_CHUNK_BYTES + 8,
};

/* A client's byte stream. Only io.c and tls.c read or write its socket, and they never block. */
struct nbd_transport {
    int fd;
    bool secure;                        /* the TLS handshake has succeeded */
    bool ending;                        /* TLS has nothing more to give */
    uint32_t handshake_events;          /* what an unfinished TLS handshake waits for, as epoll's events */
    struct gnutls_session_int *session; /* NULL before STARTTLS */
};

/* Bytes that were received and not yet acted on. */
struct nbd_input {
    uint8_t *bytes; /* in the stash if there is one, and otherwise in the buffer that this turn received into */
    size_t length;
    uint8_t *stash; /* what an earlier turn left over */
    size_t charged_bytes;
};

enum {
    NBD_BATCH_SEGMENTS = 512,
    NBD_BATCH_TEXT_BYTES = 16 << 10,
    NBD_BATCH_BUFFERS = 64,
};

/* Replies that will go out in one system call. It belongs to a thread, and is empty between turns. */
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

/* What the socket would not take. The connection makes no more replies until this backlog has been sent. */
struct nbd_output {
    uint8_t *backlog;
    size_t backlog_bytes, backlog_sent_bytes, charged_bytes;
    size_t turn_bytes; /* sent in this turn */
};

struct nbd_command;
TAILQ_HEAD(nbd_commands, nbd_command);

/* A disk that clients can ask for, and what its clients cost. */
struct nbd_export {
    struct nbd_server *server;
    TAILQ_ENTRY(nbd_export) link;
    uint64_t id; /* from 1; unlike the export's address, it is never reused */
    const char *name;
    struct disk *disk;
    bool is_default;
    size_t allowance_bytes;
    uint32_t least_block_bytes;
    atomic_bool is_withdrawn;     /* set under the server's lock */
    atomic_uint connection_count; /* those that point here, closed ones included; raised under the server's lock */
    atomic_uint abandoned_count;  /* those of them that are closed, and wait for the disk */
    atomic_size_t held_bytes;     /* counted against the allowance */
};

struct nbd_server {
    struct nbd_thread *threads;
    unsigned thread_count;
    SLIST_HEAD(, nbd_listener) listeners;

    pthread_mutex_t lock; /* guards the exports; a handshake holds it while it answers one option */
    TAILQ_HEAD(, nbd_export) exports;
    uint64_t last_export_id;
};

/* What the connections on one loop share. */
struct nbd_thread {
    struct nbd_server *server;
    struct loop *loop;
    atomic_uint connection_count;
    struct loop_task dismissal; /* ends the connections to withdrawn exports */
    struct nbd_tls *tls;        /* NULL, or required of every client */

    pthread_mutex_t lock; /* guards the list, which the accepting thread adds to */
    LIST_HEAD(, nbd_connection) connections;

    uint8_t *receive_buffer; /* NBD_STEP_BYTES, or NULL after a parked write took it */
    struct nbd_batch batch;
};

enum nbd_phase {
    NBD_PHASE_NEW,
    NBD_PHASE_CLIENT_FLAGS,
    NBD_PHASE_OPTIONS,
    NBD_PHASE_TLS, /* the TLS handshake, after which more options follow */
    NBD_PHASE_REQUESTS,
    NBD_PHASE_LEAVING, /* reads no more, and closes once all is answered */
    NBD_PHASE_CLOSED,  /* waits for the disk to give its parts back */
};

enum nbd_step {
    NBD_STEP_MADE,
    NBD_STEP_NEEDS_INPUT,
    NBD_STEP_WAITS, /* for the disk, for the socket to take more, or for the next turn */
};

struct nbd_connection {
    struct nbd_thread *thread;
    LIST_ENTRY(nbd_connection) link;
    enum nbd_phase phase;
    bool broken; /* closes at the end of this turn */

    struct nbd_transport transport;
    struct loop_watch watch;
    uint32_t watched_events;
    struct loop_task turn;
    bool turn_posted;
    struct nbd_input input;
    struct nbd_output output;

    struct {
        struct loop_timer deadline;
        bool no_zeroes;
        uint32_t skip_bytes;        /* of a refused option */
        uint64_t context_export_id; /* the export for which base:allocation was selected, or 0 */
    } handshake;
    struct nbd_export *export; /* NULL during the handshake */
    struct nbd_terms terms;

    struct nbd_command *current; /* the one being handed to the disk; later requests wait in the input */
    struct nbd_commands parked;  /* wholly handed over, and not finished */
    struct nbd_commands ready;   /* finished, and not answered */
    struct nbd_command *sender;  /* the one in the middle of a reply that nothing may interrupt */
    unsigned command_count;
    unsigned reads_expected; /* how many requests at the start of the input need no disk_expect_reads any more */
    unsigned parked_writes;  /* how many parts of writes the disk has */
    size_t part_bytes;       /* the memory of all its parts */
};

/* Asks for a turn soon. */
static inline void nbd_connection_schedule(struct nbd_connection *connection)
{
    if (connection->turn_posted)
        return;
    connection->turn_posted = true;
    loop_post(connection->thread->loop, &connection->turn);
}

static inline bool nbd_connection_is_lean(const struct nbd_connection *connection)
{
    return !connection->export || atomic_load_explicit(&connection->export->held_bytes, memory_order_relaxed) >=
                                      connection->export->allowance_bytes;
}

static inline size_t nbd_connection_step_bytes(const struct nbd_connection *connection)
{
    return nbd_connection_is_lean(connection) ? NBD_LEAN_STEP_BYTES : NBD_STEP_BYTES;
}

/*
 * Sets *charged_bytes, which is what one buffer counts against the export's allowance, to `bytes`. A connection in its
 * handshake has no export, so it is always lean and is not charged.
 */
static inline void nbd_connection_charge(struct nbd_connection *connection, size_t *charged_bytes, size_t bytes)
{
    if (!connection->export || bytes == *charged_bytes)
        return;
    atomic_fetch_add_explicit(&connection->export->held_bytes, bytes - *charged_bytes, memory_order_relaxed);
    *charged_bytes = bytes;
}

/* ---- connection.c ---- */

/*
 * From any thread. Takes over a non-blocking socket, and closes it if there is no memory. `large_buffer` lets the
 * kernel hold more unread replies for it.
 */
void nbd_connection_open(struct nbd_thread *thread, int fd, bool large_buffer);

/* Frees it whatever its state. Other files may call it only once no loop or disk will run again. */
void nbd_connection_destroy(struct nbd_connection *connection);

/* ---- handshake.c ---- */

/* Takes one step. The handshake has succeeded once the connection has an export. */
enum nbd_step nbd_handshake_step(struct nbd_connection *connection);

/* ---- command.c ---- */

/* Takes one step after the handshake: answers a request, hands one to the disk, or reads the next. */
enum nbd_step nbd_commands_step(struct nbd_connection *connection);

/* For a closed connection. The first frees every command that the disk has no part of, and the second frees all. */
void nbd_commands_abandon(struct nbd_connection *connection);
void nbd_commands_destroy(struct nbd_connection *connection);

/* ---- request.c ---- */

/* Reads NBD_REQUEST_BYTES. Returns false if they are no request, after which the stream makes no sense. */
bool nbd_request_decode(const uint8_t *bytes, struct nbd_request *request);

/* Returns 0, or the negative errno to answer with. */
int nbd_request_validate(const struct nbd_request *request, const struct nbd_terms *terms);

/* A whole reply that carries no data, or the end of a structured read that failed. `error` is 0 or a negative errno. */
void nbd_reply_status(struct nbd_connection *connection, const struct nbd_request *request, int error);

void nbd_reply_extents(struct nbd_connection *connection, const struct nbd_request *request,
                       const struct extent *extents, uint32_t count);

/* What goes before a read's data. Each returns the address after what it wrote. */
uint8_t *nbd_reply_put_simple(uint8_t *at, const struct nbd_request *request, int error);
uint8_t *nbd_reply_put_data_chunk(uint8_t *at, const struct nbd_request *request, uint32_t start, uint32_t length);

/* ---- io.c ---- */

void nbd_transport_open(struct nbd_transport *transport, int fd, bool large_buffer);
void nbd_transport_close(struct nbd_transport *transport);

/*
 * Appends what the socket has, to input that is shorter than a lean step. At the end of the stream the connection
 * starts leaving; on an error it breaks.
 */
void nbd_input_receive(struct nbd_connection *connection);

/* Moves what is left out of the thread's buffer. */
void nbd_input_end_turn(struct nbd_connection *connection);
void nbd_input_discard(struct nbd_connection *connection);

static inline void nbd_input_consume(struct nbd_input *input, size_t length)
{
    input->bytes += length;
    input->length -= length;
}

void nbd_batch_init(struct nbd_batch *batch);

/* Sends what it can of the backlog. */
void nbd_output_begin_turn(struct nbd_connection *connection);

/* Sends the batch, and moves what the socket does not take to the backlog. */
void nbd_output_flush(struct nbd_connection *connection);
void nbd_output_discard(struct nbd_connection *connection);

bool nbd_output_is_backlogged(const struct nbd_connection *connection);
bool nbd_output_turn_is_over(const struct nbd_connection *connection);

/* Whether to make another reply now. If not, a later turn is certain. */
bool nbd_output_is_open(const struct nbd_connection *connection);

/* Returns room for up to NBD_BATCH_TEXT_BYTES, which must be filled before the next call of any nbd_output function. */
uint8_t *nbd_output_text(struct nbd_connection *connection, size_t length);

/* Makes room for a header and up to a step of data, and returns whether the output is still open. */
bool nbd_output_make_room(struct nbd_connection *connection, size_t data_bytes);

/* After nbd_output_make_room: adds a header and the range, from pinned frames, or nothing if not all is cached. */
bool nbd_output_cached(struct nbd_connection *connection, struct iovec header, uint64_t offset, size_t length);

/* After nbd_output_make_room: adds a header and data from malloc, which it takes over. */
void nbd_output_buffer(struct nbd_connection *connection, struct iovec header, void *buffer, size_t length);

/* ---- tls.c ---- */

/* Starts or goes on with a TLS handshake. Returns 0, -EAGAIN, or the negative errno of a failure. */
int nbd_transport_secure(struct nbd_transport *transport, struct nbd_tls *tls);

/* Whether a receive would get further although the socket is not readable. */
bool nbd_transport_has_hidden_input(const struct nbd_transport *transport);

/*
 * These two return a count of bytes or a negative errno, -EAGAIN included. Receiving 0 means the end of the stream.
 * Whatever a send leaves unsent must be what the next send starts with.
 */
ssize_t nbd_transport_tls_receive(struct nbd_transport *transport, void *buffer, size_t length);
ssize_t nbd_transport_tls_send(struct nbd_transport *transport, const struct iovec *segments, size_t count);
void nbd_transport_tls_close(struct nbd_transport *transport);
