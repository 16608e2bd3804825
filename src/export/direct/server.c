/*
 * The server of one disk's libweir clients. Each connection has a socket, a mailbox and at most one request, so what it
 * can cost the server is fixed.
 */
#include "export/direct/direct.h"

#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

struct direct_connection;

/* Holds a connection from its accept to its end. Only the accepting thread fills one. */
typedef _Atomic(struct direct_connection *) direct_slot;

/* What every new client is given. */
struct direct_offer {
    struct disk *disk;
    struct direct_greeting greeting; /* without the size, which may grow */
    int arena_fd;                    /* read-only; negative if there is none to give */
};

/* ---- One connection ---- */

/*
 * A client that reads the arena sets a bit in its mailbox for each frame that it uses, and a *fold* passes those bits
 * on to the cache. A page must be seen in two folds to count as used again. Shorter periods would cost more wake-ups.
 */
#define FOLD_PERIOD_NS (20 * MILLISECOND_NS)
#define IDLE_FOLD_PERIOD_NS (250 * MILLISECOND_NS)
#define SWEEP_PERIOD_NS SECOND_NS
/* The pause after a fold is this many times as long as the fold took, so no client can keep a thread busy with bits. */
enum { REST_PER_FOLDING = 200 };

struct direct_connection {
    struct disk *disk;
    struct loop *loop;
    direct_slot *slot;
    struct direct_mailbox *mailbox;

    struct loop_watch watch;
    bool is_reading; /* false while a request is parked */
    struct loop_task start, resume;

    struct direct_request message;
    size_t received_bytes;
    struct disk_request request;
    struct iovec data;

    bool reads_arena;
    struct loop_timer fold_timer;
    uint64_t sweep_ns;
};

static void stop_reading(struct direct_connection *connection)
{
    if (connection->is_reading)
        loop_remove(connection->loop, &connection->watch);
    connection->is_reading = false;
}

/* On its loop's thread while it has no request parked, or once every thread has stopped. */
static void destroy_connection(struct direct_connection *connection)
{
    stop_reading(connection);
    loop_cancel(connection->loop, &connection->start);
    loop_cancel(connection->loop, &connection->resume);
    loop_set_timer(connection->loop, &connection->fold_timer, NEVER_NS);
    munmap(connection->mailbox, sizeof *connection->mailbox);
    atomic_store(connection->slot, NULL);
    close(connection->watch.fd);
    free(connection);
}

/* The connection then reads what the client has already sent, answers it, and finds the end of the stream. */
static void dismiss(struct direct_connection *connection)
{
    (void)shutdown(connection->watch.fd, SHUT_RD);
}

static void hang_up(struct direct_connection *connection)
{
    if (connection->reads_arena) {
        disk_fold_references(connection->disk, &connection->mailbox->references);
        disk_sweep_holes(connection->disk);
    }
    destroy_connection(connection);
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

static void read_again(struct direct_connection *connection)
{
    if (connection->is_reading)
        return;
    connection->is_reading = loop_add(connection->loop, &connection->watch, EPOLLIN) == 0;
    if (!connection->is_reading)
        hang_up(connection);
}

/* A client that awaits each reply always has room in its socket for the next. One that has no room is dropped. */
static void answer(struct direct_connection *connection, int error)
{
    /* A snapshot's errors borrow numbers that would mean something else to a client. */
    const struct direct_reply reply = {snapshot_error_is_final(error) ? -EIO : error};
    if (send(connection->watch.fd, &reply, sizeof reply, MSG_DONTWAIT | MSG_NOSIGNAL) != sizeof reply) {
        hang_up(connection);
        return;
    }
    loop_expect_event(connection->loop);
    read_again(connection);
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
        stop_reading(connection);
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
    read_again(CONTAINER_OF(task, struct direct_connection, start));
}

static bool has_address_limit(pid_t client)
{
    struct rlimit limit;
    return client && prlimit(client, RLIMIT_AS, NULL, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static int greet(const struct direct_offer *offer, int socket_fd, struct direct_mailbox **mailbox)
{
    int fd = memfd_make_sealed("weir-mailbox", sizeof **mailbox, NULL, 0);
    if (fd < 0)
        return fd;
    int fds[DIRECT_FDS] = {[DIRECT_MAILBOX_FD] = fd};
    unsigned fd_count = 1;
    if (offer->arena_fd >= 0) {
        if (has_address_limit(socket_peer_pid(socket_fd)))
            fds[fd_count++] = fd;
        fds[fd_count++] = offer->arena_fd;
    }
    struct direct_greeting greeting = offer->greeting;
    greeting.size_bytes = disk_size(offer->disk);
    void *memory = mmap(NULL, sizeof **mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    ssize_t sent = memory == MAP_FAILED
                       ? -errno
                       : passing_send(socket_fd, &greeting, sizeof greeting, MSG_DONTWAIT, fds, fd_count);
    int error = (int)MIN(sent, 0);
    close(fd);
    if (error && memory != MAP_FAILED)
        munmap(memory, sizeof **mailbox);
    *mailbox = memory;
    return error;
}

/* Greets the client, and serves it on the loop's thread. After a failure the socket is still the caller's. */
static int open_connection(const struct direct_offer *offer, int socket_fd, struct loop *loop, direct_slot *slot)
{
    struct direct_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return -ENOMEM;
    *connection = (struct direct_connection){
        .disk = offer->disk,
        .loop = loop,
        .slot = slot,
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
    atomic_store(slot, connection);
    loop_post(loop, &connection->start);
    return 0;
}

/* ---- The server ---- */

/* Each connection may fill its mailbox, and that memory is not counted in the budget. */
enum { MAX_CONNECTIONS = 256 };

struct direct_server {
    struct direct_offer offer;
    struct loop *const *loops;
    unsigned loop_count;
    int listening_fd; /* -1 once it no longer listens */
    struct acceptor acceptor;
    direct_slot slots[MAX_CONNECTIONS]; /* slot i is served by loop i % loop_count */

    struct loop_task dismissal;       /* visits each loop in turn after a withdrawal */
    atomic_uint dismissed_loop_count; /* how many it has visited */
};

static void admit(struct acceptor *acceptor, int fd)
{
    struct direct_server *server = CONTAINER_OF(acceptor, struct direct_server, acceptor);
    unsigned slot = 0;
    while (slot < MAX_CONNECTIONS && atomic_load(&server->slots[slot]))
        slot++;
    struct direct_greeting refusal = {.magic = DIRECT_MAGIC, .protocol = DIRECT_PROTOCOL, .error = -EUSERS};
    if (slot < MAX_CONNECTIONS)
        refusal.error =
            open_connection(&server->offer, fd, server->loops[slot % server->loop_count], &server->slots[slot]);
    if (!refusal.error)
        return;
    (void)send(fd, &refusal, sizeof refusal, MSG_NOSIGNAL);
    close(fd);
}

static void stop_listening(struct direct_server *server)
{
    acceptor_close(&server->acceptor);
    if (server->listening_fd >= 0)
        close(server->listening_fd);
    server->listening_fd = -1;
}

/* The first loop is the one that accepts, so no connection appears on a loop after its visit. */
static void dismiss_clients(struct loop_task *task)
{
    struct direct_server *server = CONTAINER_OF(task, struct direct_server, dismissal);
    unsigned index = server->dismissed_loop_count, loop_count = server->loop_count;
    if (index == 0)
        stop_listening(server);
    for (unsigned slot = index; slot < MAX_CONNECTIONS; slot += loop_count) {
        struct direct_connection *connection = atomic_load(&server->slots[slot]);
        if (connection)
            dismiss(connection);
    }
    server->dismissed_loop_count = index + 1; /* after the last loop's, the server may be freed at once */
    if (index + 1 < loop_count)
        loop_post(server->loops[index + 1], task);
}

void direct_server_withdraw(struct direct_server *server)
{
    ASSERT(server->dismissed_loop_count == 0);
    loop_post(server->loops[0], &server->dismissal);
}

bool direct_server_is_idle(const struct direct_server *server)
{
    return server->dismissed_loop_count == server->loop_count && direct_server_connection_count(server) == 0;
}

int direct_server_create(const struct direct_server_config *config, struct direct_server **server,
                         struct failure *failure)
{
    struct stat arena;
    if (fstat(config->arena_fd, &arena) < 0)
        return fail(failure, errno, "cannot accept library clients: %s", strerror(errno));
    struct direct_server *made = calloc(1, sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    /* Clients get the arena read-only, so that they can neither write it nor punch holes in it. */
    made->offer =
        (struct direct_offer){.disk = config->disk, .arena_fd = descriptor_reopen(config->arena_fd, O_RDONLY)};
    made->offer.greeting = (struct direct_greeting){
        .magic = DIRECT_MAGIC,
        .protocol = DIRECT_PROTOCOL,
        .identity = arena.st_ino,
        .flags = (disk_is_read_only(config->disk) ? DIRECT_READ_ONLY : 0U) | (config->evicts ? DIRECT_EVICTS : 0U),
    };
    made->loops = config->loops;
    made->loop_count = config->loop_count;
    made->acceptor.admit = admit;
    made->dismissal.run = dismiss_clients;
    made->listening_fd = fcntl(config->listening_fd, F_DUPFD_CLOEXEC, 0);
    int error = made->listening_fd < 0 ? -errno : acceptor_open(&made->acceptor, made->loops[0], made->listening_fd);
    if (error) {
        direct_server_destroy(made);
        return fail(failure, -error, "cannot accept library clients: %s", strerror(-error));
    }
    *server = made;
    return 0;
}

unsigned direct_server_connection_count(const struct direct_server *server)
{
    unsigned count = 0;
    for (unsigned slot = 0; slot < MAX_CONNECTIONS; slot++)
        count += atomic_load(&server->slots[slot]) != NULL;
    return count;
}

void direct_server_destroy(struct direct_server *server)
{
    stop_listening(server);
    if (server->dismissed_loop_count < server->loop_count)
        loop_cancel(server->loops[server->dismissed_loop_count], &server->dismissal);
    for (unsigned slot = 0; slot < MAX_CONNECTIONS; slot++) {
        struct direct_connection *connection = atomic_load(&server->slots[slot]);
        if (connection)
            destroy_connection(connection);
    }
    if (server->offer.arena_fd >= 0)
        close(server->offer.arena_fd);
    free(server);
}
