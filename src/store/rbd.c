/*
 * The opener's side of an RBD store: passes operations to the client, through a session and the slots.
 *
 * Operations wait for the greeting, and then for slots. Reads have slots of their own, so a flood of writes does not
 * hold them back. librados rides out a cluster's absence by itself, so a session ends only when the client dies.
 */
#include "store/rbd.h"

#include "store/rbd_wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LANE_READS, LANE_OTHERS, LANE_COUNT };

struct lane {
    struct store_io_queue waiting;
    uint64_t taken; /* a bit for each slot */
};

struct rbd_store {
    struct store store;
    struct loop *loop;
    struct rbd_remote *remote;
    int door_fd;
    struct loop_watch session;
    struct loop_task advance;
    bool greeted;
    int owed_error; /* for the next flush that is submitted */
    bool *closed;   /* while completions run: where to tell them that one closed the store */

    struct lane lanes[LANE_COUNT];
    struct store_io *sent[RBD_SLOT_COUNT]; /* by first slot */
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
    for (struct lane *lane = rbd->lanes; lane < rbd->lanes + LANE_COUNT; lane++)
        for (struct store_io *io; (io = TAILQ_FIRST(&lane->waiting));) {
            TAILQ_REMOVE(&lane->waiting, io, link);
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

static int pass_through_door(int door_fd, int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {
        .msg_iov = &(struct iovec){&(char){0}, 1},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    return sendmsg(door_fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -ENOTCONN : 0;
}

static int begin_session(struct rbd_store *rbd)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    int error = pass_through_door(rbd->door_fd, ends[1]);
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

static int ruin_of(const struct store *store)
{
    return CONTAINER_OF(store, const struct rbd_store, store)->remote->ruin;
}

/* An image's own settings can turn librbd's cache on, so a dead client may have lost writes that it had answered. */
static void lose_session(struct rbd_store *rbd)
{
    int error = rbd->remote->ruin ? rbd->remote->ruin : -ENOTCONN;
    hang_up(rbd);
    rbd->owed_error = error;
    for (size_t slot = 0; slot < RBD_SLOT_COUNT; slot++)
        if (rbd->sent[slot])
            end(rbd, rbd->sent[slot], error);
    memset(rbd->sent, 0, sizeof rbd->sent);
    for (size_t i = 0; i < LANE_COUNT; i++)
        rbd->lanes[i].taken = 0;
    fail_waiting(rbd, error);
}

/* The slots that an operation takes if it starts in a lane's first. */
static uint64_t slot_bits_of(const struct store_io *io)
{
    bool has_data = io->op == STORE_READ || io->op == STORE_WRITE;
    return (UINT64_C(1) << (has_data ? MAX(divide_up(io->length, RBD_SLOT_BYTES), 1) : 1)) - 1;
}

static void copy_data(const struct rbd_store *rbd, const struct store_io *io, uint32_t slot)
{
    char *at = rbd->remote->slots + slot * RBD_SLOT_BYTES;
    for (const struct iovec *segment = io->segments; segment < io->segments + io->segment_count; segment++) {
        if (io->op == STORE_READ)
            memcpy(segment->iov_base, at, segment->iov_len);
        else
            memcpy(at, segment->iov_base, segment->iov_len);
        at += segment->iov_len;
    }
}

/* Returns false if the operation must wait: the next reply, or the session's end, brings another try. */
static bool send_first(struct rbd_store *rbd, struct lane *lane)
{
    struct store_io *io = TAILQ_FIRST(&lane->waiting);
    uint64_t bits = slot_bits_of(io);
    uint32_t slot = (uint32_t)(lane - rbd->lanes) * RBD_LANE_SLOTS;
    for (; lane->taken & bits; bits <<= 1, slot++)
        if (bits >> (RBD_LANE_SLOTS - 1))
            return false;
    if (io->op == STORE_WRITE)
        copy_data(rbd, io, slot);
    struct rbd_request request = {io->offset, io->length, slot, (uint16_t)io->op, io->keep_allocated};
    if (send(rbd->session.fd, &request, sizeof request, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
        if (errno != EAGAIN)
            lose_session(rbd);
        return false;
    }
    TAILQ_REMOVE(&lane->waiting, io, link);
    lane->taken |= bits;
    rbd->sent[slot] = io;
    return true;
}

static void take_reply(struct rbd_store *rbd, const struct rbd_reply *reply)
{
    struct store_io *io = rbd->sent[reply->slot];
    rbd->sent[reply->slot] = NULL;
    if (io->op == STORE_READ && !reply->error)
        copy_data(rbd, io, reply->slot);
    rbd->lanes[reply->slot / RBD_LANE_SLOTS].taken &= ~(slot_bits_of(io) << reply->slot % RBD_LANE_SLOTS);
    end(rbd, io, reply->error);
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

/* Returns false if a completion closed the store. What ends meanwhile waits for the next turn. */
static bool complete_ended(struct rbd_store *rbd)
{
    struct store_io_queue batch = TAILQ_HEAD_INITIALIZER(batch);
    TAILQ_CONCAT(&batch, &rbd->ended, link);
    bool closed = false;
    rbd->closed = &closed;
    for (struct store_io *io; (io = TAILQ_FIRST(&batch));) {
        TAILQ_REMOVE(&batch, io, link);
        io->done(io);
        if (closed)
            return false;
    }
    rbd->closed = NULL;
    return true;
}

static void advance(struct loop_task *task)
{
    struct rbd_store *rbd = CONTAINER_OF(task, struct rbd_store, advance);
    if (!complete_ended(rbd))
        return;
    int error = rbd->remote->ruin;
    if (!error && rbd->session.fd < 0)
        error = begin_session(rbd);
    if (error)
        fail_waiting(rbd, error);
    for (struct lane *lane = rbd->lanes; lane < rbd->lanes + LANE_COUNT; lane++)
        while (rbd->greeted && !TAILQ_EMPTY(&lane->waiting) && send_first(rbd, lane))
            continue;
}

static void submit(struct store *store, struct store_io *io)
{
    struct rbd_store *rbd = CONTAINER_OF(store, struct rbd_store, store);
    if (io->op == STORE_EXTENT) {
        end(rbd, io, -EOPNOTSUPP); /* librbd has only a call that blocks */
    } else if (io->op == STORE_FLUSH && rbd->owed_error) {
        end(rbd, io, rbd->owed_error);
        rbd->owed_error = 0;
    } else {
        TAILQ_INSERT_TAIL(&rbd->lanes[io->op == STORE_READ ? LANE_READS : LANE_OTHERS].waiting, io, link);
        loop_post(rbd->loop, &rbd->advance);
    }
}

static void close_store(struct store *store)
{
    struct rbd_store *rbd = CONTAINER_OF(store, struct rbd_store, store);
    if (rbd->closed)
        *rbd->closed = true;
    hang_up(rbd);
    loop_cancel(rbd->loop, &rbd->advance);
    free(rbd);
}

static const struct store_ops rbd_ops = {.submit = submit, .close = close_store, .ruin = ruin_of};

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
        .remote = source->state,
        .door_fd = source->fd,
        .session = {.ready = session_ready, .fd = -1},
        .advance.run = advance,
    };
    for (size_t i = 0; i < LANE_COUNT; i++)
        TAILQ_INIT(&rbd->lanes[i].waiting);
    TAILQ_INIT(&rbd->ended);
    *store = &rbd->store;
    return 0;
}
