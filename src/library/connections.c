/* Opens a client's connections, lends them to calls, and sends a request again if its worker has died. */
#include "library/connections.h"

#include "base/base.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* A request that has outlived this many workers is taken to be what kills them. */
enum { MAX_ATTEMPTS = 16 };

/* After a connection could not be opened, calls share the others for this long before one tries again. */
#define LIMITED_NS (500 * MILLISECOND_NS)

static void disconnect(struct connection *connection)
{
    if (!connection->mailbox)
        return;
    munmap(connection->mailbox, sizeof *connection->mailbox);
    close(connection->fd);
    connection->mailbox = NULL;
}

static int receive_greeting(int socket_fd, struct direct_greeting *greeting, struct passed_fds *fds)
{
    ssize_t got = passing_receive(socket_fd, greeting, sizeof *greeting, 0, fds);
    if (got <= 0)
        return got ? (int)got : -ECONNRESET;
    if (got != sizeof *greeting || greeting->magic != DIRECT_MAGIC || greeting->protocol != DIRECT_PROTOCOL)
        return -EPROTO;
    if (greeting->error < 0)
        return greeting->error;
    if (fds->some_lost)
        return -EMFILE;
    return fds->count > DIRECT_MAILBOX_FD ? 0 : -EPROTO;
}

/* Waits for a worker, if the keeper is between two. -ECONNRESET means that a worker died meanwhile. */
static int open_connection(const char *path, struct connection *connection, struct direct_greeting *greeting,
                           int *arena_fd)
{
    int fd;
    while ((fd = listener_connect_unix(path, 0)) == -EINTR)
        continue;
    if (fd < 0)
        return fd == -ECONNREFUSED ? -ENOENT : fd;

    struct passed_fds fds = {0};
    int error = receive_greeting(fd, greeting, &fds);
    if (!error) {
        void *mailbox =
            mmap(NULL, sizeof *connection->mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, fds.all[DIRECT_MAILBOX_FD], 0);
        error = mailbox == MAP_FAILED ? -errno : 0;
        connection->mailbox = error ? NULL : mailbox;
        connection->fd = fd;
    }
    if (!error && arena_fd)
        *arena_fd = passing_take(&fds, fds.count > DIRECT_LIMITED_ARENA_FD ? DIRECT_LIMITED_ARENA_FD : DIRECT_ARENA_FD);
    passing_close(&fds);
    if (error)
        close(fd);
    return error;
}

/* The path is made absolute, since the program may change its directory before it next connects. */
static int find_socket(const char *disk_name, struct run_path *path)
{
    struct run_folder folder;
    struct failure ignored;
    if (!disk_name_is_valid(disk_name))
        return -EINVAL;
    int error = run_folder_find(&folder, false, &ignored);
    if (error)
        return error;
    return realpath(run_folder_path(&folder, disk_name, DIRECT_SUFFIX).text, path->text) ? 0 : -errno;
}

int connections_open(struct connections *connections, const char *disk_name, int *arena_fd)
{
    pthread_mutex_init(&connections->lock, NULL);
    pthread_cond_init(&connections->turn, NULL);
    connections->limit = CONNECTIONS_MAX;
    *arena_fd = -1;
    int error = find_socket(disk_name, &connections->path);
    if (error)
        return error;
    error = -ECONNRESET;
    for (int attempts = 0; error == -ECONNRESET && attempts < MAX_ATTEMPTS; attempts++)
        error = open_connection(connections->path.text, &connections->all[0], &connections->greeting, arena_fd);
    return error;
}

void connections_close(struct connections *connections)
{
    for (unsigned at = 0; at < CONNECTIONS_MAX; at++)
        disconnect(&connections->all[at]);
    pthread_cond_destroy(&connections->turn);
    pthread_mutex_destroy(&connections->lock);
}

static int reconnect(struct connections *connections, struct connection *connection)
{
    struct direct_greeting greeting = {0};
    int error = open_connection(connections->path.text, connection, &greeting, NULL);
    if (error == -ENOENT || (!error && greeting.identity != connections->greeting.identity)) {
        disconnect(connection);
        atomic_store(&connections->has_stopped, true);
        return -ESHUTDOWN;
    }
    return error;
}

static struct connection *find_idle(struct connections *connections)
{
    for (unsigned at = 0; at < connections->limit; at++)
        if (!connections->all[at].is_busy)
            return &connections->all[at];
    return NULL;
}

static void await_turn(struct connections *connections)
{
    uint64_t until_ns = connections->limited_until_ns;
    const struct timespec until = clock_timespec_of(until_ns);
    if (connections->limit == CONNECTIONS_MAX) {
        pthread_cond_wait(&connections->turn, &connections->lock);
    } else if (clock_now_ns() < until_ns) {
        pthread_cond_clockwait(&connections->turn, &connections->lock, CLOCK_MONOTONIC, &until);
    } else {
        connections->limit = CONNECTIONS_MAX;
        pthread_cond_broadcast(&connections->turn);
    }
}

static struct connection *take(struct connections *connections)
{
    pthread_mutex_lock(&connections->lock);
    struct connection *connection;
    while (!(connection = find_idle(connections)))
        await_turn(connections);
    connection->is_busy = true;
    pthread_mutex_unlock(&connections->lock);
    return connection;
}

/*
 * Ends a call's use of the connection. If it could not be opened, it and all later ones are given up for a while, and
 * this returns true: the call should wait for an earlier connection. The first connection is never given up.
 */
static bool give_back(struct connections *connections, struct connection *connection, bool is_unobtainable)
{
    unsigned index = (unsigned)(connection - connections->all);
    bool is_given_up = is_unobtainable && index > 0;
    pthread_mutex_lock(&connections->lock);
    connection->is_busy = false;
    if (is_given_up) {
        connections->limit = MIN(connections->limit, index);
        connections->limited_until_ns = clock_now_ns() + LIMITED_NS;
    }
    pthread_cond_signal(&connections->turn);
    pthread_mutex_unlock(&connections->lock);
    return is_given_up;
}

/* Returns false if the connection was lost. Messages are so small that the kernel never splits one. */
static bool exchange(struct connection *connection, const struct connection_call *call, int *error)
{
    size_t length = (size_t)call->request.length;
    if (call->from)
        memcpy(connection->mailbox->data, call->from, length);
    struct direct_reply reply;
    if (TEMP_FAILURE_RETRY(send(connection->fd, &call->request, sizeof call->request, MSG_NOSIGNAL)) < 0 ||
        TEMP_FAILURE_RETRY(recv(connection->fd, &reply, sizeof reply, 0)) != sizeof reply) {
        disconnect(connection);
        return false;
    }
    *error = (int)reply.error;
    if (!*error && call->to)
        memcpy(call->to, connection->mailbox->data, length);
    /* With an old size of 0, mremap maps the same pages again. Other threads see the old or the new, never a gap. */
    if (!*error && call->references &&
        mremap(connection->mailbox, 0, DIRECT_REFERENCES_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, call->references) ==
            MAP_FAILED)
        *error = -errno;
    return true;
}

static int call_through(struct connections *connections, struct connection *connection,
                        const struct connection_call *call)
{
    for (int attempts = 0; attempts < MAX_ATTEMPTS; attempts++) {
        if (atomic_load(&connections->has_stopped))
            return -ESHUTDOWN;
        int error = connection->mailbox ? 0 : reconnect(connections, connection);
        if (connection->mailbox ? exchange(connection, call, &error) : error != -ECONNRESET)
            return error;
    }
    return -EIO;
}

int connections_call(struct connections *connections, const struct connection_call *call)
{
    for (;;) {
        struct connection *connection = take(connections);
        int error = call_through(connections, connection, call);
        bool is_unobtainable = !connection->mailbox && (error == -EUSERS || error == -EMFILE || error == -ENOMEM);
        if (!give_back(connections, connection, is_unobtainable))
            return error;
    }
}
