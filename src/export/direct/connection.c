#include "export/direct/connection.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* A page must be seen in two folds to count as used again; shorter periods cost wake-ups. */
#define FOLD_PERIOD_NS (20 * MILLISECOND_NS)
#define IDLE_FOLD_PERIOD_NS (250 * MILLISECOND_NS)
#define SWEEP_PERIOD_NS SECOND_NS
/* However many bits a client sets, taking them gets no more than one part in this many of a thread. */
enum { REST_PER_FOLDING = 200 };

struct direct_connection {
    struct disk *disk;
    struct loop *loop;
    direct_seat *seat;
    struct direct_mailbox *mailbox;

    struct loop_watch watch;
    bool is_listening; /* false while a request is parked */
    struct loop_task start, resume;

    struct direct_request message;
    size_t received_bytes;
    struct disk_request request;
    struct iovec data;

    bool reads_arena;
    struct loop_timer fold_timer;
    uint64_t sweep_ns;
};

static void stop_listening(struct direct_connection *connection)
{
    if (connection->is_listening)
        loop_remove(connection->loop, &connection->watch);
    connection->is_listening = false;
}

void direct_connection_destroy(struct direct_connection *connection)
{
    stop_listening(connection);
    loop_cancel(connection->loop, &connection->start);
    loop_cancel(connection->loop, &connection->resume);
    loop_set_timer(connection->loop, &connection->fold_timer, NEVER_NS);
    munmap(connection->mailbox, sizeof *connection->mailbox);
    atomic_store(connection->seat, NULL);
    close(connection->watch.fd);
    free(connection);
}

void direct_connection_dismiss(struct direct_connection *connection)
{
    (void)shutdown(connection->watch.fd, SHUT_RD);
}

static void hang_up(struct direct_connection *connection)
{
    if (connection->reads_arena) {
        disk_fold_references(connection->disk, &connection->mailbox->references);
        disk_sweep_holes(connection->disk);
    }
    direct_connection_destroy(connection);
}

static void fold(struct loop_timer *timer)
{
    struct direct_connection *connection = CONTAINER_OF(timer, struct direct_connection, fold_timer);
    struct reference_map *map = &connection->mailbox->references;
    bool is_active = atomic_load_explicit(&map->has_bits, memory_order_relaxed);
    uint64_t start_ns = clock_now_ns();
    disk_fold_references(connection->disk, map);
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= connection->sweep_ns) {
        disk_sweep_holes(connection->disk);
        connection->sweep_ns = now_ns + SWEEP_PERIOD_NS;
    }
    uint64_t rest_ns = clamp((now_ns - start_ns) * REST_PER_FOLDING, FOLD_PERIOD_NS, IDLE_FOLD_PERIOD_NS);
    loop_set_timer(connection->loop, timer, now_ns + (is_active ? rest_ns : IDLE_FOLD_PERIOD_NS));
}

static void listen_again(struct direct_connection *connection)
{
    if (connection->is_listening)
        return;
    connection->is_listening = loop_add(connection->loop, &connection->watch, EPOLLIN) == 0;
    if (!connection->is_listening)
        hang_up(connection);
}

/* A client that awaits each reply always has room for the next, so one that has none is dropped. */
static void answer(struct direct_connection *connection, int error)
{
    const struct direct_reply reply = {error};
    if (send(connection->watch.fd, &reply, sizeof reply, MSG_DONTWAIT | MSG_NOSIGNAL) != sizeof reply) {
        hang_up(connection);
        return;
    }
    loop_expect_event(connection->loop);
    listen_again(connection);
}

static void request_ended(struct disk_request *request)
{
    struct direct_connection *connection = CONTAINER_OF(request, struct direct_connection, request);
    loop_post(connection->loop, &connection->resume);
}

static void resume(struct loop_task *task)
{
    struct direct_connection *connection = CONTAINER_OF(task, struct direct_connection, resume);
    answer(connection, connection->request.error);
}

static void submit(struct direct_connection *connection)
{
    connection->request = (struct disk_request){
        .op = direct_disk_op((enum direct_op)connection->message.op),
        .offset = connection->message.offset,
        .length = connection->message.length,
        .segments = &connection->data,
        .done = request_ended,
    };
    if (disk_submit(connection->disk, &connection->request))
        answer(connection, connection->request.error);
    else
        stop_listening(connection);
}

static void serve(struct direct_connection *connection)
{
    switch (connection->message.op) {
    case DIRECT_READ:
    case DIRECT_WRITE:
        if (connection->message.length > DIRECT_DATA_BYTES)
            answer(connection, -EINVAL);
        else
            submit(connection);
        return;
    case DIRECT_ZERO:
    case DIRECT_TRIM:
    case DIRECT_FLUSH:
    case DIRECT_SYNC:
        submit(connection);
        return;
    case DIRECT_STATS:
        connection->mailbox->stats = direct_stats_of(connection->disk);
        answer(connection, disk_is_retired(connection->disk) ? -ESHUTDOWN : 0);
        return;
    case DIRECT_WATCH:
        connection->reads_arena = true;
        loop_set_timer(connection->loop, &connection->fold_timer, clock_now_ns() + FOLD_PERIOD_NS);
        answer(connection, 0);
        return;
    default:
        answer(connection, -EOPNOTSUPP);
    }
}

static void message_arrived(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct direct_connection *connection = CONTAINER_OF(watch, struct direct_connection, watch);
    ssize_t got = recv(watch->fd, (char *)&connection->message + connection->received_bytes,
                       sizeof connection->message - connection->received_bytes, MSG_DONTWAIT);
    if (got <= 0) {
        if (got == 0 || errno != EAGAIN)
            hang_up(connection);
        return;
    }
    connection->received_bytes = (connection->received_bytes + (size_t)got) % sizeof connection->message;
    if (connection->received_bytes == 0)
        serve(connection);
}

static void start(struct loop_task *task)
{
    listen_again(CONTAINER_OF(task, struct direct_connection, start));
}

/* The seals keep the client from cutting the file short under the server's mapping. */
static int greet(const struct direct_offer *offer, int socket_fd, struct direct_mailbox **mailbox)
{
    int fd = memfd_create("weir-mailbox", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return -errno;
    void *memory = MAP_FAILED;
    if (!ftruncate(fd, sizeof **mailbox) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        memory = mmap(NULL, sizeof **mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    const int fds[DIRECT_FDS] = {[DIRECT_MAILBOX_FD] = fd, [DIRECT_ARENA_FD] = offer->arena_fd};
    unsigned fd_count = DIRECT_FDS - (offer->arena_fd < 0);
    ssize_t sent = memory == MAP_FAILED
                       ? -errno
                       : passing_send(socket_fd, &offer->greeting, sizeof offer->greeting, MSG_DONTWAIT, fds, fd_count);
    int error = (int)MIN(sent, 0);
    close(fd);
    if (error && memory != MAP_FAILED)
        munmap(memory, sizeof **mailbox);
    *mailbox = memory;
    return error;
}

int direct_connection_open(const struct direct_offer *offer, int socket_fd, struct loop *loop, direct_seat *seat)
{
    struct direct_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return -ENOMEM;
    *connection = (struct direct_connection){
        .disk = offer->disk,
        .loop = loop,
        .seat = seat,
        .watch = {.ready = message_arrived, .fd = socket_fd},
        .start.run = start,
        .resume.run = resume,
        .fold_timer.expired = fold,
    };
    int error = greet(offer, socket_fd, &connection->mailbox);
    if (error) {
        free(connection);
        return error;
    }
    connection->data = (struct iovec){connection->mailbox->data, DIRECT_DATA_BYTES};
    atomic_store(seat, connection);
    loop_post(loop, &connection->start);
    return 0;
}
