/*
 * The opener's side of an RBD store: passes operations to the client, through a session and the slots.
 *
 * Operations wait for the greeting, and then for slots. Reads have slots of their own, so a flood of writes does not
 * hold them back. librados rides out a cluster's absence by itself, so a session ends only when the client dies.
 */
#include "store/rbd/rbd.h"

#include "base/base.h"
#include "store/rbd/wire.h"
#include "store/store.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { QUEUE_READS, QUEUE_OTHERS, QUEUE_COUNT };

struct send_queue {
    struct store_io_queue waiting;
    uint64_t taken; /* a bit for each slot */
};

struct sent {
    struct store_io *io;
    uint64_t slots;
};

struct rbd_store {
    struct store store;
    struct loop *loop;
    struct rbd_remote *remote;
    int control_fd;
    struct loop_watch session;
    struct loop_task advance;
    bool greeted;
    uint64_t growth_deadline_ns; /* while it waits for the client to see a larger image */
    struct flush_errors flush_errors;

    struct send_queue queues[QUEUE_COUNT];
    struct sent sent[RBD_SLOT_COUNT]; /* by first slot */
    struct store_io_queue ended;
};

static void end(struct rbd_store *rbd, struct store_io *io, int error)
{
    io->error = error;
    TAILQ_INSERT_TAIL(&rbd->ended, io, link);
    loop_post(rbd->loop, &rbd->advance);
}

static void fail_waiting(struct rbd_store *rbd, int error)
{
    for (struct send_queue *queue = rbd->queues; queue < rbd->queues + QUEUE_COUNT; queue++)
        for (struct store_io *io; (io = TAILQ_FIRST(&queue->waiting));) {
            TAILQ_REMOVE(&queue->waiting, io, link);
            end(rbd, io, error);
        }
}

static void hang_up(struct rbd_store *rbd)
{
    if (rbd->session.fd < 0)
        return;
    loop_remove(rbd->loop, &rbd->session);
    close(rbd->session.fd);
    rbd->session.fd = -1;
    rbd->greeted = false;
}

static int begin_session(struct rbd_store *rbd)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    int error = passing_send(rbd->control_fd, "", 1, MSG_DONTWAIT, &ends[1], 1) < 0 ? -ENOTCONN : 0;
    close(ends[1]);
    rbd->session.fd = ends[0];
    if (!error)
        error = loop_add(rbd->loop, &rbd->session, EPOLLIN);
    if (error) {
        close(ends[0]);
        rbd->session.fd = -1;
    }
    return error;
}

static int permanent_error_of(const struct store *store)
{
    return CONTAINER_OF(store, const struct rbd_store, store)->remote->permanent_error;
}

/* An image's own settings can turn librbd's cache on, so a dead client may have lost writes that it had answered. */
static void lose_session(struct rbd_store *rbd)
{
    int error = rbd->remote->permanent_error ? rbd->remote->permanent_error : -ENOTCONN;
    hang_up(rbd);
    flush_errors_note_disconnection(&rbd->flush_errors, error);
    for (size_t slot = 0; slot < RBD_SLOT_COUNT; slot++)
        if (rbd->sent[slot].io)
            end(rbd, rbd->sent[slot].io, error);
    memset(rbd->sent, 0, sizeof rbd->sent);
    for (size_t i = 0; i < QUEUE_COUNT; i++)
        rbd->queues[i].taken = 0;
    fail_waiting(rbd, error);
}

/* An operation without data takes a slot too, because the slot's number names it in the reply. */
static uint64_t slot_count_of(const struct store_io *io)
{
    return io->op == STORE_READ || io->op == STORE_WRITE ? MAX(divide_up(io->length, RBD_SLOT_BYTES), 1) : 1;
}

/* Returns false if the operation must wait: the next reply, or the session's end, brings another try. */
static bool send_first(struct rbd_store *rbd, struct send_queue *queue)
{
    struct store_io *io = TAILQ_FIRST(&queue->waiting);
    uint64_t slots = slots_find(queue->taken, slot_count_of(io));
    if (!slots)
        return false;
    uint32_t slot = (uint32_t)(queue - rbd->queues) * RBD_QUEUE_SLOTS + slots_first(slots);
    if (io->op == STORE_WRITE)
        slots_copy(io, rbd_slot_data(rbd->remote, slot));
    struct rbd_request request = {io->offset, io->length, slot, (uint16_t)io->op, io->keep_allocated};
    if (send(rbd->session.fd, &request, sizeof request, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
        if (errno != EAGAIN)
            lose_session(rbd);
        return false;
    }
    TAILQ_REMOVE(&queue->waiting, io, link);
    queue->taken |= slots;
    rbd->sent[slot] = (struct sent){io, slots};
    return true;
}

static void take_reply(struct rbd_store *rbd, const struct rbd_reply *reply)
{
    struct sent sent = rbd->sent[reply->slot];
    rbd->sent[reply->slot].io = NULL;
    if (sent.io->op == STORE_READ && !reply->error)
        slots_copy(sent.io, rbd_slot_data(rbd->remote, reply->slot));
    rbd->queues[reply->slot / RBD_QUEUE_SLOTS].taken &= ~sent.slots;
    end(rbd, sent.io, reply->error);
}

static void session_ready(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct rbd_store *rbd = CONTAINER_OF(watch, struct rbd_store, session);
    struct rbd_reply reply;
    ssize_t length;
    while ((length = recv(watch->fd, &reply, sizeof reply, MSG_DONTWAIT)) == sizeof reply) {
        if (rbd->greeted)
            take_reply(rbd, &reply);
        rbd->greeted = true;
    }
    if (length >= 0 || errno != EAGAIN)
        lose_session(rbd);
    loop_post(rbd->loop, &rbd->advance);
}

/* Completes the operations that have ended. Any that end during this call wait for the next turn of the loop. */
static void complete_ended(struct rbd_store *rbd)
{
    struct store_io_queue batch = TAILQ_HEAD_INITIALIZER(batch);
    TAILQ_CONCAT(&batch, &rbd->ended, link);
    for (struct store_io *io; (io = TAILQ_FIRST(&batch));) {
        TAILQ_REMOVE(&batch, io, link);
        flush_errors_complete(&rbd->flush_errors, io, io->error);
    }
}

static void advance(struct loop_task *task)
{
    struct rbd_store *rbd = CONTAINER_OF(task, struct rbd_store, advance);
    complete_ended(rbd);
    int error = rbd->remote->permanent_error;
    if (!error && rbd->session.fd < 0)
        error = begin_session(rbd);
    if (error)
        fail_waiting(rbd, error);
    for (struct send_queue *queue = rbd->queues; queue < rbd->queues + QUEUE_COUNT; queue++)
        while (rbd->greeted && !TAILQ_EMPTY(&queue->waiting) && send_first(rbd, queue))
            continue;
}

static void submit(struct store *store, struct store_io *io)
{
    struct rbd_store *rbd = CONTAINER_OF(store, struct rbd_store, store);
    flush_errors_note_submission(&rbd->flush_errors, io);
    if (io->op == STORE_EXTENT) {
        end(rbd, io, -EOPNOTSUPP); /* librbd has only a call that blocks */
    } else if (io->owed_error) {
        end(rbd, io, 0);
    } else {
        TAILQ_INSERT_TAIL(&rbd->queues[io->op == STORE_READ ? QUEUE_READS : QUEUE_OTHERS].waiting, io, link);
        loop_post(rbd->loop, &rbd->advance);
    }
}

static void close_store(struct store *store)
{
    struct rbd_store *rbd = CONTAINER_OF(store, struct rbd_store, store);
    hang_up(rbd);
    loop_cancel(rbd->loop, &rbd->advance);
    free(rbd);
}

/* The image may have been resized a moment ago, so the client is given the time to look at it twice more. */
static int grow(struct store *store, uint64_t size_bytes)
{
    struct rbd_store *rbd = CONTAINER_OF(store, struct rbd_store, store);
    if (!rbd->growth_deadline_ns)
        rbd->growth_deadline_ns = clock_now_ns() + 3 * MILLISECOND_NS * RBD_CHECK_MS;
    int result = rbd->remote->permanent_error;
    if (!result && rbd->remote->seen_bytes < size_bytes)
        result = clock_now_ns() < rbd->growth_deadline_ns ? -EAGAIN : STORE_TOO_SMALL;
    if (result != -EAGAIN)
        rbd->growth_deadline_ns = 0;
    if (result == 0)
        store->size_bytes = rbd->remote->grown_bytes = size_bytes;
    return result;
}

static const struct store_ops rbd_ops = {
    .kind = "rbd", .submit = submit, .close = close_store, .grow = grow, .permanent_error = permanent_error_of};

int rbd_store_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    struct rbd_store *rbd = malloc(sizeof *rbd);
    if (!rbd)
        return fail_out_of_memory(failure);
    *rbd = (struct rbd_store){
        .store = {.ops = &rbd_ops,
                  .name = source->options.text,
                  .method = "rbd",
                  .size_bytes = source->size_bytes,
                  .block_bytes = 512,
                  .max_io_bytes = MIB,
                  .zeroes_cheaply = true},
        .loop = loop,
        .remote = ((const struct rbd_claim *)source->state)->remote,
        .control_fd = source->fd,
        .session = {.ready = session_ready, .fd = -1},
        .advance.run = advance,
    };
    for (size_t i = 0; i < QUEUE_COUNT; i++)
        TAILQ_INIT(&rbd->queues[i].waiting);
    TAILQ_INIT(&rbd->ended);
    *store = &rbd->store;
    return 0;
}
