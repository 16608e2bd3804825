/* A client's life: it joins a loop, takes turns whenever its socket or the disk is ready, and is hung up on. */
#include "export/nbd/connection.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

static void hang_up(struct nbd_connection *connection)
{
    struct nbd_thread *thread = connection->thread;
    loop_set_timer(thread->loop, &connection->handshake.deadline, NEVER_NS);
    loop_remove(thread->loop, &connection->watch);
    atomic_fetch_sub(&thread->connection_count, 1);
    nbd_transport_close(&connection->transport);
    nbd_input_discard(connection);
    nbd_output_discard(connection);
    if (connection->export)
        atomic_fetch_add(&connection->export->abandoned_count, 1);
    connection->phase = NBD_PHASE_CLOSED;
}

void nbd_connection_destroy(struct nbd_connection *connection)
{
    if (connection->phase != NBD_PHASE_CLOSED)
        hang_up(connection);
    nbd_commands_destroy(connection);
    if (connection->export) {
        atomic_fetch_sub(&connection->export->abandoned_count, 1);
        atomic_fetch_sub(&connection->export->connection_count, 1); /* from here on the export may be freed */
    }
    pthread_mutex_lock(&connection->thread->lock);
    LIST_REMOVE(connection, link);
    pthread_mutex_unlock(&connection->thread->lock);
    free(connection);
}

static void destroy_when_unused(struct nbd_connection *connection)
{
    nbd_commands_abandon(connection);
    if (connection->command_count == 0 && !connection->turn_posted)
        nbd_connection_destroy(connection);
}

static enum nbd_step step(struct nbd_connection *connection)
{
    if (connection->export)
        return nbd_commands_step(connection);
    if (connection->phase == NBD_PHASE_LEAVING || !nbd_output_is_open(connection))
        return NBD_STEP_WAITS;
    return nbd_handshake_step(connection);
}

/* Receives at most once, so that one busy client cannot keep the loop. Returns whether it wants more input. */
static bool work(struct nbd_connection *connection, bool readable)
{
    while (!connection->broken) {
        enum nbd_step result = step(connection);
        if (result == NBD_STEP_WAITS)
            return false;
        if (result == NBD_STEP_NEEDS_INPUT) {
            if (!readable)
                return true;
            readable = false;
            nbd_input_receive(connection);
        }
    }
    return false;
}

static void watch_for(struct nbd_connection *connection, uint32_t events)
{
    if (events != connection->watched_events && loop_change(connection->thread->loop, &connection->watch, events) < 0)
        connection->broken = true;
    connection->watched_events = events;
}

static void take_turn(struct nbd_connection *connection, uint32_t events)
{
    nbd_output_begin_turn(connection);
    bool wants_input = work(connection, (events & EPOLLIN) || nbd_transport_has_hidden_input(&connection->transport));
    nbd_output_flush(connection);
    nbd_input_end_turn(connection);

    bool backlogged = nbd_output_is_backlogged(connection);
    watch_for(connection, backlogged ? EPOLLOUT : wants_input ? EPOLLIN : connection->transport.handshake_events);

    /* epoll reports a hang-up even if it is not watched for. Act on it here, unless a read is going to find it. */
    bool gone = (events & (EPOLLHUP | EPOLLERR)) && connection->watched_events != EPOLLIN;
    bool finished = connection->phase == NBD_PHASE_LEAVING && connection->command_count == 0 && !backlogged;
    bool has_more =
        nbd_output_turn_is_over(connection) || (wants_input && nbd_transport_has_hidden_input(&connection->transport));
    if (connection->broken || gone || finished) {
        hang_up(connection);
        destroy_when_unused(connection);
    } else if (!backlogged && has_more) {
        nbd_connection_schedule(connection);
    } else if (!backlogged && wants_input) {
        loop_expect_event(connection->thread->loop);
    }
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    take_turn(CONTAINER_OF(watch, struct nbd_connection, watch), events);
}

static void handshake_expired(struct loop_timer *timer)
{
    struct nbd_connection *connection = CONTAINER_OF(timer, struct nbd_connection, handshake.deadline);
    hang_up(connection);
    destroy_when_unused(connection);
}

static void join_loop(struct nbd_connection *connection)
{
    struct loop *loop = connection->thread->loop;
    connection->watched_events = EPOLLIN;
    connection->broken = loop_add(loop, &connection->watch, EPOLLIN) < 0;
    loop_set_timer(loop, &connection->handshake.deadline, clock_now_ns() + NBD_HANDSHAKE_SECONDS * SECOND_NS);
}

static void run_turn(struct loop_task *task)
{
    struct nbd_connection *connection = CONTAINER_OF(task, struct nbd_connection, turn);
    connection->turn_posted = false;
    if (connection->phase == NBD_PHASE_NEW)
        join_loop(connection);
    if (connection->phase == NBD_PHASE_CLOSED)
        destroy_when_unused(connection);
    else
        take_turn(connection, 0);
}

void nbd_connection_open(struct nbd_thread *thread, int fd, bool large_buffer)
{
    struct nbd_connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        close(fd);
        return;
    }
    connection->thread = thread;
    nbd_transport_open(&connection->transport, fd, large_buffer);
    connection->watch = (struct loop_watch){.ready = socket_ready, .fd = fd};
    connection->turn.run = run_turn;
    connection->handshake.deadline.expired = handshake_expired;
    TAILQ_INIT(&connection->parked);
    TAILQ_INIT(&connection->ready);

    atomic_fetch_add(&thread->connection_count, 1);
    pthread_mutex_lock(&thread->lock);
    LIST_INSERT_HEAD(&thread->connections, connection, link);
    pthread_mutex_unlock(&thread->lock);
    nbd_connection_schedule(connection);
}
