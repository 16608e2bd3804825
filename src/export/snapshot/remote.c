/* The source of a snapshot as a store: it sends reads and extent queries over the link, a few at a time. */
#include "export/snapshot/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/*
 * How often the snapshot's ring is looked at. The source's writers wait if it fills in between, so after any work the
 * period is short for a while.
 */
#define BUSY_SPILL_PERIOD_NS (500 * MICROSECOND_NS)
#define IDLE_SPILL_PERIOD_NS (25 * MILLISECOND_NS)

struct remote {
    struct store store;
    struct remote_config config;
    struct loop_watch watch;
    atomic_bool has_ended; /* the source has closed the link */

    struct store_io_queue waiting;
    struct loop_task send_task;
    uint64_t last_serial; /* it starts from the clock, so that no answer to an earlier opener is taken for one */
    struct sent {
        struct store_io *io; /* NULL while the entry is free */
        uint64_t serial;
    } sent[LINK_WINDOW];

    struct loop_timer spill_timer;
    uint64_t spill_period_ns;

    struct {
        struct packet packet;
        char data[LINK_DATA_BYTES];
    } answer;
};

static void complete(struct store_io *io, int error)
{
    io->error = error;
    io->done(io);
}

static int send_request(struct remote *remote, struct sent *sent, struct store_io *io)
{
    if (remote->has_ended)
        return STORE_SOURCE_ENDED;
    const struct packet packet = {
        .magic = LINK_MAGIC,
        .type = io->op == STORE_READ ? PACKET_READ : PACKET_EXTENT,
        .serial = ++remote->last_serial,
        .offset = io->offset,
        .length = io->length,
    };
    if (send(remote->watch.fd, &packet, sizeof packet, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        return -errno;
    *sent = (struct sent){io, packet.serial};
    return 0;
}

static void send_waiting(struct loop_task *task)
{
    struct remote *remote = CONTAINER_OF(task, struct remote, send_task);
    for (struct sent *sent = remote->sent; sent < remote->sent + LINK_WINDOW; sent++) {
        for (struct store_io *io; !sent->io && (io = TAILQ_FIRST(&remote->waiting));) {
            TAILQ_REMOVE(&remote->waiting, io, link);
            int error = io->op == STORE_FLUSH ? 0 : send_request(remote, sent, io);
            if (!sent->io)
                complete(io, error);
        }
    }
}

static void remote_submit(struct store *store, struct store_io *io)
{
    struct remote *remote = CONTAINER_OF(store, struct remote, store);
    TAILQ_INSERT_TAIL(&remote->waiting, io, link);
    loop_post(remote->config.loop, &remote->send_task);
}

/* An answer that still comes to one of these has an old serial, and is dropped. */
static void take_back_requests(struct remote *remote)
{
    for (struct sent *sent = remote->sent; sent < remote->sent + LINK_WINDOW; sent++) {
        if (sent->io)
            TAILQ_INSERT_HEAD(&remote->waiting, sent->io, link);
        sent->io = NULL;
    }
}

static int unpack(struct remote *remote, struct store_io *io, size_t data_bytes)
{
    const struct packet *packet = &remote->answer.packet;
    if (packet->error)
        return packet->error < 0 ? packet->error : -EPROTO;
    if (io->op == STORE_EXTENT) {
        io->extent = (struct extent){packet->length, (unsigned)packet->extent_flags};
        return packet->length > 0 && packet->length <= io->length ? 0 : -EPROTO;
    }
    if (data_bytes != io->length)
        return -EPROTO;
    slots_copy(io, remote->answer.data);
    return 0;
}

static void take_answer(struct remote *remote, size_t data_bytes)
{
    for (struct sent *sent = remote->sent; sent < remote->sent + LINK_WINDOW; sent++) {
        struct store_io *io = sent->io;
        if (io && sent->serial == remote->answer.packet.serial) {
            sent->io = NULL;
            complete(io, unpack(remote, io, data_bytes));
        }
    }
}

static void packet_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct remote *remote = CONTAINER_OF(watch, struct remote, watch);
    ssize_t got = recv(watch->fd, &remote->answer, sizeof remote->answer, MSG_DONTWAIT);
    if (got < 0 && errno != ECONNRESET)
        return;
    if (got < (ssize_t)sizeof(struct packet) || remote->answer.packet.magic != LINK_MAGIC) {
        loop_remove(remote->config.loop, watch);
        remote->has_ended = true;
    }
    if (remote->has_ended || remote->answer.packet.type == PACKET_RESUME)
        take_back_requests(remote);
    else
        take_answer(remote, (size_t)got - sizeof(struct packet));
    send_waiting(&remote->send_task);
}

static void spill(struct loop_timer *timer)
{
    struct remote *remote = CONTAINER_OF(timer, struct remote, spill_timer);
    uint64_t last_ns = remote->spill_period_ns;
    bool has_moved = snapshot_spill(remote->config.snapshot, remote->config.spill_fd);
    remote->spill_period_ns = has_moved ? 0 : clamp(last_ns + last_ns / 8, BUSY_SPILL_PERIOD_NS, IDLE_SPILL_PERIOD_NS);
    loop_set_timer(remote->config.loop, timer, clock_now_ns() + remote->spill_period_ns);
}

static int remote_permanent_error(const struct store *store)
{
    return CONTAINER_OF(store, const struct remote, store)->has_ended ? STORE_SOURCE_ENDED : 0;
}

static void remote_close(struct store *store)
{
    struct remote *remote = CONTAINER_OF(store, struct remote, store);
    if (!remote->has_ended)
        loop_remove(remote->config.loop, &remote->watch);
    loop_cancel(remote->config.loop, &remote->send_task);
    loop_set_timer(remote->config.loop, &remote->spill_timer, NEVER_NS);
    free(remote);
}

int remote_open(const struct remote_config *config, struct store **store)
{
    static const struct store_ops ops = {
        .kind = "link", .submit = remote_submit, .close = remote_close, .permanent_error = remote_permanent_error};
    struct remote *remote = calloc(1, sizeof *remote);
    if (!remote)
        return -ENOMEM;
    remote->store = (struct store){
        .ops = &ops,
        .name = config->name,
        .method = "shared memory",
        .size_bytes = snapshot_shape(config->snapshot)->size_bytes,
        .block_bytes = SECTOR_BYTES,
        .max_io_bytes = LINK_DATA_BYTES,
    };
    remote->config = *config;
    remote->watch = (struct loop_watch){.ready = packet_arrived, .fd = config->socket_fd};
    TAILQ_INIT(&remote->waiting);
    remote->send_task.run = send_waiting;
    remote->last_serial = clock_now_ns();
    remote->spill_timer.expired = spill;
    int error = loop_add(config->loop, &remote->watch, EPOLLIN);
    if (error) {
        free(remote);
        return error;
    }
    if (config->spill_fd >= 0)
        loop_set_timer(config->loop, &remote->spill_timer, clock_now_ns());
    *store = &remote->store;
    return 0;
}
