/*
 * The NBD store, which queues operations as commands and keeps one connection alive for them.
 *
 *   opening ---> connected <---> away         operations:  wait while opening,
 *      |                          ^                        are sent while connected,
 *      +--------------------------+                        fail with the cause while away
 */
#include "base/base.h"
#include "store/file/file.h"
#include "store/nbd/command.h"
#include "store/nbd/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define FIRST_PAUSE_NS (10 * MILLISECOND_NS)
#define LONGEST_PAUSE_NS (500 * MILLISECOND_NS)
#define PEER_CHECK_NS (5 * SECOND_NS)
#define QUEUE_BYTES (NBD_SLOT_COUNT * NBD_SLOT_BYTES)

enum { QUEUE_READS, QUEUE_OTHERS, QUEUE_COUNT };

/*
 * A server states its size only in the handshake, so the store must connect anew to grow. It first holds new commands
 * back, lets the others end, and flushes. The change of connection then loses nothing, and fails no flush.
 */
enum growth { GROWTH_NONE, GROWTH_QUIETING, GROWTH_FLUSHING, GROWTH_REDIALED };

struct nbd_store {
    struct store store;
    struct loop *loop;
    struct nbd_link link;
    struct nbd_tracker *tracker;
    struct loop_watch socket; /* a copy of libnbd's descriptor, which it closes without notice */
    uint32_t events;
    struct loop_timer peer_check, pause;
    struct loop_task advance;
    struct nbd_dialer dialer;
    uint64_t pause_ns;
    int away_error;
    struct flush_errors flush_errors;
    int named_fd; /* an image's file that must keep a name, or -1 */

    enum growth growth;
    struct nbd_command own_flush; /* no caller knows of it, so it stays out of flush_errors */
    struct store_io own_io;
    struct nbd_change own_change;

    struct send_queue send_queues[QUEUE_COUNT];
    struct nbd_commands spare, sent, ended;
    struct nbd_command commands[STORE_MAX_IN_FLIGHT];
};

static void fail_all(struct nbd_store *nbd, struct nbd_commands *queue)
{
    for (struct nbd_command *command; (command = TAILQ_FIRST(queue));) {
        command->error = nbd->away_error;
        nbd_command_move(command, &nbd->ended);
    }
}

static void hang_up(struct nbd_store *nbd)
{
    nbd_link_close(&nbd->link);
    loop_set_timer(nbd->loop, &nbd->peer_check, NEVER_NS);
    if (nbd->socket.fd < 0)
        return;
    loop_remove(nbd->loop, &nbd->socket);
    /*
     * The fence has a copy of the socket, so closing ours would tell the server nothing. A half-close does tell it, but
     * might lose the replies that the fence needs, so it is done only if every change is answered.
     */
    if (!nbd_tracker_has_unanswered(nbd->tracker))
        (void)shutdown(nbd->socket.fd, SHUT_WR);
    close(nbd->socket.fd);
    nbd->socket.fd = -1;
}

static void go_away(struct nbd_store *nbd, int error)
{
    hang_up(nbd);
    nbd->away_error = error;
    if (nbd->growth == GROWTH_QUIETING)
        nbd->growth = GROWTH_REDIALED;
    fail_all(nbd, &nbd->sent);
    nbd->pause_ns = backoff_next_ns(nbd->pause_ns, FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    loop_set_timer(nbd->loop, &nbd->pause, clock_now_ns() + nbd->pause_ns);
    loop_post(nbd->loop, &nbd->advance);
}

static void lose_connection(struct nbd_store *nbd, int error)
{
    flush_errors_note_disconnection(&nbd->flush_errors, error);
    go_away(nbd, error);
}

static void dial(struct loop_timer *timer)
{
    struct nbd_store *nbd = CONTAINER_OF(timer, struct nbd_store, pause);
    int error = nbd_dialer_start(&nbd->dialer);
    if (error)
        go_away(nbd, error);
}

static void dial_ended(struct loop_task *task)
{
    struct nbd_store *nbd = CONTAINER_OF(task, struct nbd_store, dialer.ended);
    int error = nbd_dialer_finish(&nbd->dialer, &nbd->link);
    if (!error) {
        nbd->events = EPOLLIN;
        nbd->socket.fd = fcntl(nbd_aio_get_fd(nbd->link.handle), F_DUPFD_CLOEXEC, 0);
        error = nbd->socket.fd < 0 ? -errno : loop_add(nbd->loop, &nbd->socket, nbd->events);
    }
    if (error) {
        go_away(nbd, error);
        return;
    }
    nbd->away_error = 0;
    loop_set_timer(nbd->loop, &nbd->peer_check, clock_now_ns() + PEER_CHECK_NS);
    loop_post(nbd->loop, &nbd->advance);
}

static void check_peer(struct loop_timer *timer)
{
    struct nbd_store *nbd = CONTAINER_OF(timer, struct nbd_store, peer_check);
    /* The back-off ends only once a connection has lasted, so that a server which keeps hanging up is not hammered. */
    nbd->pause_ns = 0;
    if (nbd_fence_cut_if_dead(nbd->socket.fd))
        lose_connection(nbd, -EHOSTUNREACH);
    else
        loop_set_timer(nbd->loop, timer, clock_now_ns() + PEER_CHECK_NS);
}

/* Call this after every call that lets libnbd use the socket. */
static void follow_link(struct nbd_store *nbd)
{
    struct nbd_handle *handle = nbd->link.handle;
    nbd_tracker_follow(nbd->tracker, handle);
    if (nbd_aio_is_dead(handle) || nbd_aio_is_closed(handle)) {
        lose_connection(nbd, -ENOTCONN);
        return;
    }
    unsigned direction = nbd_aio_get_direction(handle);
    uint32_t events = (direction & LIBNBD_AIO_DIRECTION_READ ? (uint32_t)EPOLLIN : 0) |
                      (direction & LIBNBD_AIO_DIRECTION_WRITE ? (uint32_t)EPOLLOUT : 0);
    int error = events == nbd->events ? 0 : loop_change(nbd->loop, &nbd->socket, events);
    nbd->events = events;
    if (error)
        lose_connection(nbd, error);
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    struct nbd_store *nbd = CONTAINER_OF(watch, struct nbd_store, socket);
    if (nbd->events & EPOLLIN && events & (EPOLLIN | EPOLLHUP | EPOLLERR)) {
        nbd_tracker_preview(nbd->tracker, nbd->socket.fd);
        (void)nbd_aio_notify_read(nbd->link.handle);
    } else {
        (void)nbd_aio_notify_write(nbd->link.handle);
    }
    follow_link(nbd);
    loop_post(nbd->loop, &nbd->advance);
}

static void send_waiting(struct nbd_store *nbd, struct send_queue *send_queue)
{
    struct nbd_command *command;
    /* Send only while libnbd has nothing left to send, so that the tracker knows which changes have gone out whole. */
    while (nbd->link.handle && nbd_aio_is_ready(nbd->link.handle) && (command = TAILQ_FIRST(&send_queue->waiting)) &&
           nbd_command_reserve(command)) {
        nbd_command_move(command, &nbd->sent);
        nbd_command_send(command, &nbd->link);
        follow_link(nbd);
    }
    if (nbd->away_error)
        fail_all(nbd, &send_queue->waiting);
}

static int permanent_error(const struct store *store)
{
    const struct nbd_store *nbd = CONTAINER_OF(store, struct nbd_store, store);
    return nbd->named_fd >= 0 && file_is_deleted(nbd->named_fd) ? STORE_DELETED : 0;
}

static bool is_quieting(const struct nbd_store *nbd)
{
    return nbd->growth == GROWTH_QUIETING || nbd->growth == GROWTH_FLUSHING;
}

static void send_own_flush(struct nbd_store *nbd)
{
    nbd->growth = GROWTH_FLUSHING;
    nbd->own_io = (struct store_io){.op = STORE_FLUSH};
    nbd->own_flush = (struct nbd_command){.io = &nbd->own_io, .ended = &nbd->ended, .change = &nbd->own_change};
    nbd_command_move(&nbd->own_flush, &nbd->sent);
    nbd_command_send(&nbd->own_flush, &nbd->link);
    follow_link(nbd);
}

static void end_own_flush(struct nbd_store *nbd)
{
    TAILQ_REMOVE(&nbd->ended, &nbd->own_flush, link);
    nbd->growth = GROWTH_REDIALED;
    /* A connection that has been lost meanwhile is already being replaced. */
    if (!nbd->link.handle)
        return;
    if (nbd->own_flush.error) {
        lose_connection(nbd, nbd->own_flush.error);
        return;
    }
    hang_up(nbd);
    dial(&nbd->pause);
}

/* Completes the commands that have ended. Any that end during this call wait for the next turn of the loop. */
static void complete_ended(struct nbd_store *nbd)
{
    const struct nbd_command *last = TAILQ_LAST(&nbd->ended, nbd_commands);
    for (struct nbd_command *command = NULL; command != last;) {
        command = TAILQ_FIRST(&nbd->ended);
        if (command == &nbd->own_flush) {
            end_own_flush(nbd);
            continue;
        }
        /* A server that is shutting down waits for its clients to leave. */
        if (command->error == -ESHUTDOWN && nbd->link.handle)
            lose_connection(nbd, -ENOTCONN);
        bool finished = nbd_command_finish(command, &nbd->link);
        nbd_command_move(command, finished ? &nbd->spare : &command->send_queue->waiting);
        if (command->io->op == STORE_FLUSH && !command->error)
            command->error = permanent_error(&nbd->store);
        if (finished)
            flush_errors_complete(&nbd->flush_errors, command->io, command->error);
    }
}

static void advance(struct loop_task *task)
{
    struct nbd_store *nbd = CONTAINER_OF(task, struct nbd_store, advance);
    complete_ended(nbd);
    for (size_t i = 0; i < QUEUE_COUNT && !is_quieting(nbd); i++)
        send_waiting(nbd, &nbd->send_queues[i]);
    if (nbd->growth == GROWTH_QUIETING && TAILQ_EMPTY(&nbd->sent) && TAILQ_EMPTY(&nbd->ended))
        send_own_flush(nbd);
    if (!TAILQ_EMPTY(&nbd->ended))
        loop_post(nbd->loop, &nbd->advance);
}

static void submit(struct store *store, struct store_io *io)
{
    struct nbd_store *nbd = CONTAINER_OF(store, struct nbd_store, store);
    struct nbd_command *command = TAILQ_FIRST(&nbd->spare);
    ASSERT(command && "more than STORE_MAX_IN_FLIGHT operations");
    TAILQ_REMOVE(&nbd->spare, command, link);
    *command = (struct nbd_command){
        .io = io,
        .send_queue = &nbd->send_queues[io->op == STORE_READ ? QUEUE_READS : QUEUE_OTHERS],
        .ended = &nbd->ended,
        .change = &nbd->tracker->changes[command - nbd->commands],
    };
    flush_errors_note_submission(&nbd->flush_errors, io);
    nbd_command_move(command, io->owed_error ? &nbd->ended : &command->send_queue->waiting);
    loop_post(nbd->loop, &nbd->advance);
}

static int grow(struct store *store, uint64_t size_bytes)
{
    struct nbd_store *nbd = CONTAINER_OF(store, struct nbd_store, store);
    if (is_quieting(nbd) || (!nbd->link.handle && !nbd->away_error))
        return -EAGAIN;
    bool fits = nbd->link.handle && nbd->link.shape.size_bytes >= size_bytes;
    if (nbd->link.handle && !fits && nbd->growth == GROWTH_NONE) {
        nbd->growth = GROWTH_QUIETING;
        loop_post(nbd->loop, &nbd->advance);
        return -EAGAIN;
    }
    nbd->growth = GROWTH_NONE;
    if (!nbd->link.handle)
        return nbd->away_error == -EAGAIN ? -EIO : nbd->away_error;
    if (!fits)
        return STORE_TOO_SMALL;
    store->size_bytes = nbd->dialer.least_bytes = size_bytes;
    return 0;
}

static void close_store(struct store *store)
{
    struct nbd_store *nbd = CONTAINER_OF(store, struct nbd_store, store);
    nbd_dialer_cancel(&nbd->dialer);
    hang_up(nbd);
    loop_set_timer(nbd->loop, &nbd->pause, NEVER_NS);
    loop_cancel(nbd->loop, &nbd->advance);
    munmap(nbd->send_queues[0].slots, QUEUE_COUNT * QUEUE_BYTES);
    free(nbd);
}

static const struct store_ops nbd_ops = {
    .kind = "nbd", .submit = submit, .close = close_store, .grow = grow, .permanent_error = permanent_error};

static void init_queues(struct nbd_store *nbd, char *slots)
{
    for (size_t i = 0; i < QUEUE_COUNT; i++) {
        nbd->send_queues[i].slots = slots + i * QUEUE_BYTES;
        TAILQ_INIT(&nbd->send_queues[i].waiting);
    }
    TAILQ_INIT(&nbd->spare);
    TAILQ_INIT(&nbd->sent);
    TAILQ_INIT(&nbd->ended);
    for (size_t i = 0; i < COUNT_OF(nbd->commands); i++)
        nbd_command_move(&nbd->commands[i], &nbd->spare);
}

int nbd_store_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    struct nbd_store *nbd = calloc(1, sizeof *nbd);
    if (!nbd)
        return fail_out_of_memory(failure);
    char *slots = mmap(NULL, QUEUE_COUNT * QUEUE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED) {
        free(nbd);
        return fail_out_of_memory(failure);
    }
    init_queues(nbd, slots);

    const struct nbd_remote *remote = source->state;
    const struct nbd_shape *shape = &remote->shape;
    /* Not zeroes_cheaply: a server cannot promise that, and a trim sent as a zero might write the whole disk. */
    nbd->store = (struct store){
        .ops = &nbd_ops,
        .name = source->options.text,
        .method = remote->uri ? "nbd" : "qemu-nbd",
        .size_bytes = source->size_bytes,
        .block_bytes = shape->block_bytes,
        .max_io_bytes = shape->max_io_bytes,
    };
    nbd->loop = loop;
    nbd->named_fd = remote->needs_name ? source->fd : -1;
    nbd->tracker = remote->fence.tracker;
    nbd->socket = (struct loop_watch){.ready = socket_ready, .fd = -1};
    nbd->peer_check.expired = check_peer;
    nbd->pause.expired = dial;
    nbd->advance.run = advance;
    nbd->dialer =
        (struct nbd_dialer){.source = source, .loop = loop, .least_bytes = source->size_bytes, .ended.run = dial_ended};
    dial(&nbd->pause);
    *store = &nbd->store;
    return 0;
}
