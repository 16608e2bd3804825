/*
 * One client. All of its state belongs to its thread's thread.
 *
 * A connection works in *turns*. In each it borrows the thread's receive buffer and batch, gets as far as it can
 * without waiting, sends the batch, and keeps a copy of whatever is left over. So an idle one holds no buffer, and a
 * slow one pins no frame.
 */
#pragma once

#include "base/base.h"
#include "export/nbd/bounds.h"
#include "export/nbd/input.h"
#include "export/nbd/output.h"
#include "export/nbd/request.h"
#include "export/nbd/transport.h"

#include <pthread.h>

struct nbd_command;
TAILQ_HEAD(nbd_commands, nbd_command);

/* A disk that clients can ask for, and what its clients cost. */
struct nbd_export {
    struct nbd_server *server;
    TAILQ_ENTRY(nbd_export) link;
    uint64_t id; /* from 1, and never reused, as its address may be */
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
    NBD_PHASE_TLS, /* its handshake; more options follow */
    NBD_PHASE_REQUESTS,
    NBD_PHASE_LEAVING, /* reads no more, and closes once all is answered */
    NBD_PHASE_CLOSED,  /* waits for the disk to give its pieces back */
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
    unsigned reads_expected; /* at the start of the input, which the disk has been told of */
    unsigned parked_writes;  /* pieces */
    size_t piece_bytes;
};

/* From any thread. Takes over a non-blocking socket, and closes it if there is no memory. */
void nbd_connection_open(struct nbd_thread *thread, int fd, bool deep);

/* Asks for a turn soon. */
void nbd_connection_schedule(struct nbd_connection *connection);

/* Frees it whatever its state. Only once no loop or disk will run again. */
void nbd_connection_destroy(struct nbd_connection *connection);

static inline bool nbd_connection_is_lean(const struct nbd_connection *connection)
{
    return !connection->export || atomic_load_explicit(&connection->export->held_bytes, memory_order_relaxed) >=
                                      connection->export->allowance_bytes;
}

static inline size_t nbd_connection_step_bytes(const struct nbd_connection *connection)
{
    return nbd_connection_is_lean(connection) ? NBD_LEAN_STEP_BYTES : NBD_STEP_BYTES;
}

/* Makes *charged_bytes, one holder's share of the export's allowance, equal `bytes`. A handshake is lean, and free. */
static inline void nbd_connection_charge(struct nbd_connection *connection, size_t *charged_bytes, size_t bytes)
{
    if (!connection->export || bytes == *charged_bytes)
        return;
    atomic_fetch_add_explicit(&connection->export->held_bytes, bytes - *charged_bytes, memory_order_relaxed);
    *charged_bytes = bytes;
}
