/* The server's socket: it accepts one client at a time, passes its messages to the device, and disconnects it. */
#include "export/vhost/device.h"
#include "export/vhost/vhost.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* ---- Messages, on a non-blocking socket ---- */

_Static_assert((int)VHOST_TABLE_REGIONS == PASSING_MAX_FDS, "a table has a descriptor for each region, and no more");

/* Never reads into the next message, whose descriptors would be taken for this one's. */
static int receive_part(struct vhost_message *message, int socket_fd, void *to, size_t length)
{
    ssize_t count = passing_receive(socket_fd, to, length, 0, &message->fds);
    if (count <= 0)
        return count < 0 ? (int)count : -ECONNRESET;
    message->received_bytes += (size_t)count;
    return message->fds.some_lost ? -EPROTO : 0;
}

/*
 * Goes on with a message that began zeroed. Returns 0 once it is whole, -EAGAIN until then, -EPROTO if it is not
 * vhost-user, or the socket's error.
 */
static int receive_message(struct vhost_message *message, int socket_fd)
{
    struct vhost_header *header = &message->header;
    for (size_t at; (at = message->received_bytes) < sizeof *header;) {
        int error = receive_part(message, socket_fd, (char *)header + at, sizeof *header - at);
        if (error)
            return error;
    }
    if ((header->flags & VHOST_VERSION_MASK) != VHOST_VERSION || header->size > sizeof message->payload)
        return -EPROTO;
    for (size_t at; (at = message->received_bytes - sizeof *header) < header->size;) {
        int error = receive_part(message, socket_fd, (char *)&message->payload + at, header->size - at);
        if (error)
            return error;
    }
    return 0;
}

/* A client waits for each reply, so a full socket is an error like any other. */
static int send_message(const struct vhost_message *message, int socket_fd)
{
    char bytes[sizeof message->header + sizeof message->payload];
    memcpy(mempcpy(bytes, &message->header, sizeof message->header), &message->payload, message->header.size);
    size_t length = sizeof message->header + message->header.size;
    ssize_t count = passing_send(socket_fd, bytes, length, 0, message->fds.all, message->fds.count);
    if (count < 0)
        return (int)count;
    return (size_t)count == length ? 0 : -EAGAIN;
}

/* Closes its descriptors and zeroes it. */
static void clear_message(struct vhost_message *message)
{
    passing_close(&message->fds);
    memset(message, 0, sizeof *message);
}

/* ---- The server ---- */

#define COMPLAINT_INTERVAL_NS (10 * SECOND_NS)

enum { COMPLAINTS_PER_INTERVAL = 10 }; /* a guest can break its ring as often as it likes, but not fill the log */

enum phase {
    VACANT,
    RECEIVING, /* the only one in which the socket is watched */
    WAITING,   /* a message needs queues to drain */
    LEAVING,   /* the socket is closed, and requests in flight still use the memory */
};

struct vhost_server {
    struct vhost_device device;
    const char *name;
    void (*complain)(const char *name, const char *problem);
    uint64_t complaints_until_ns;
    unsigned complaint_count;

    struct loop *loop;
    int listening_fd; /* -1 unless it listens */
    struct acceptor acceptor;
    struct loop_watch socket;
    _Atomic enum phase phase;
    struct vhost_message message;
    atomic_bool is_idle;
    atomic_bool has_grown; /* and the client has yet to be told */
};

static void complain(struct vhost_server *server, const char *outcome, const char *cause)
{
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= server->complaints_until_ns) {
        server->complaints_until_ns = now_ns + COMPLAINT_INTERVAL_NS;
        server->complaint_count = 0;
    }
    if (server->complaint_count == COMPLAINTS_PER_INTERVAL)
        return;
    server->complaint_count++;
    struct failure line;
    fail(&line, EPROTO, "%s: %s", outcome, cause);
    server->complain(server->name, line.text);
}

static void close_socket(struct vhost_server *server)
{
    if (server->socket.fd < 0)
        return;
    loop_remove(server->loop, &server->socket);
    close(server->socket.fd);
    server->socket.fd = -1;
    clear_message(&server->message);
}

/* `cause` is NULL if the client left by itself. */
static void disconnect(struct vhost_server *server, const char *cause)
{
    if (cause)
        complain(server, "disconnected the vhost-user front end", cause);
    close_socket(server);
    server->phase = LEAVING;
    loop_post(server->loop, &server->device.shared.attention);
}

static void watch_socket(struct vhost_server *server)
{
    server->phase = RECEIVING;
    int error = loop_add(server->loop, &server->socket, EPOLLIN);
    if (error)
        disconnect(server, strerror(-error));
}

static void handle_message(struct vhost_server *server)
{
    struct failure failure;
    struct vhost_message reply = {0};
    int error = vhost_device_handle(&server->device, &server->message, &reply, &failure);
    if (error == -EINPROGRESS) {
        loop_remove(server->loop, &server->socket);
        server->phase = WAITING;
        return;
    }
    bool replied = !reply.header.request || send_message(&reply, server->socket.fd) == 0;
    clear_message(&reply);
    clear_message(&server->message);
    if (error || !replied)
        disconnect(server, error ? failure.text : NULL);
    else if (server->phase == WAITING)
        watch_socket(server);
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct vhost_server *server = CONTAINER_OF(watch, struct vhost_server, socket);
    int error = receive_message(&server->message, watch->fd);
    if (!error)
        handle_message(server);
    else if (error != -EAGAIN)
        disconnect(server, error == -EPROTO ? "it does not speak vhost-user, or sent too many descriptors" : NULL);
}

static void report_broken_queues(struct vhost_server *server)
{
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
        const char *problem = atomic_exchange(&server->device.queues[i].unreported, NULL);
        if (!problem)
            continue;
        char outcome[80];
        snprintf(outcome, sizeof outcome, "stopped vhost-user queue %u until the guest resets the device", i);
        complain(server, outcome, problem);
    }
}

static void stop_listening(struct vhost_server *server)
{
    acceptor_close(&server->acceptor);
    if (server->listening_fd >= 0)
        close(server->listening_fd);
    server->listening_fd = -1;
}

static void announce_size(struct vhost_server *server)
{
    if (atomic_exchange(&server->has_grown, false) && server->socket.fd >= 0 &&
        !vhost_device_announce_size(&server->device))
        complain(server, "the guest was not told of the disk's new size",
                 "its vhost-user front end takes no messages; tell the guest through its monitor, or restart it");
}

static void attend(struct loop_task *task)
{
    struct vhost_server *server = CONTAINER_OF(task, struct vhost_server, device.shared.attention);
    report_broken_queues(server);
    announce_size(server);
    if (server->socket.fd >= 0 && server->device.shared.memory.lost) {
        disconnect(server, "memory that it shared has vanished; its file was cut short, or is out of pages");
    } else if (server->socket.fd >= 0 && server->device.shared.withdrawn) {
        disconnect(server, NULL);
    } else if (server->phase == WAITING) {
        handle_message(server);
    } else if (server->phase == LEAVING && vhost_device_drain(&server->device)) {
        vhost_device_reset(&server->device);
        server->phase = VACANT;
    }
    if (server->device.shared.withdrawn) {
        stop_listening(server);
        server->is_idle = server->phase == VACANT;
    }
}

void vhost_server_adopt(struct vhost_server *server, int fd)
{
    ASSERT(server->phase == VACANT);
    server->socket.fd = fd;
    watch_socket(server);
}

/* A client that reconnects must not be refused because its own last connection is still ending, so it waits. */
static bool is_leaving(const struct acceptor *acceptor)
{
    const struct vhost_server *server = CONTAINER_OF(acceptor, const struct vhost_server, acceptor);
    if (server->device.shared.withdrawn)
        return false;
    struct pollfd hangup = {.fd = server->socket.fd, .events = POLLRDHUP};
    return server->phase == LEAVING || (server->phase != VACANT && poll(&hangup, 1, 0) > 0);
}

static void admit(struct acceptor *acceptor, int fd)
{
    struct vhost_server *server = CONTAINER_OF(acceptor, struct vhost_server, acceptor);
    if (server->device.shared.withdrawn) {
        close(fd);
    } else if (server->phase == VACANT) {
        vhost_server_adopt(server, fd);
    } else {
        complain(server, "refused a vhost-user front end", "another is using the disk; stop that guest first");
        close(fd);
    }
}

int vhost_server_listen(struct vhost_server *server, int listening_fd, struct failure *failure)
{
    ASSERT(server->listening_fd < 0);
    server->listening_fd = fcntl(listening_fd, F_DUPFD_CLOEXEC, 0);
    int error =
        server->listening_fd < 0 ? -errno : acceptor_open(&server->acceptor, server->loop, server->listening_fd);
    return error ? fail(failure, -error, "cannot accept vhost-user front ends: %s", strerror(-error)) : 0;
}

int vhost_server_create(const struct vhost_server_config *config, struct vhost_server **server, struct failure *failure)
{
    struct vhost_server *made = calloc(1, sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    made->name = config->name;
    made->complain = config->complain;
    made->loop = config->loops[0];
    made->listening_fd = made->device.backend_fd = -1;
    made->acceptor = (struct acceptor){.admit = admit, .must_wait = is_leaving};
    made->socket = (struct loop_watch){.ready = socket_ready, .fd = -1};

    struct vhost_shared *shared = &made->device.shared;
    vhost_block_init(&shared->block, config->disk, config->name, config->sector_bytes);
    shared->control_loop = made->loop;
    shared->attention.run = attend;
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
        vhost_queue_init(&made->device.queues[i], shared, config->loops[i % config->loop_count]);
    *server = made;
    return 0;
}

void vhost_server_announce_size(struct vhost_server *server)
{
    server->has_grown = true;
    loop_post(server->loop, &server->device.shared.attention);
}

void vhost_server_withdraw(struct vhost_server *server)
{
    server->device.shared.withdrawn = true;
    loop_post(server->loop, &server->device.shared.attention);
}

bool vhost_server_is_idle(const struct vhost_server *server)
{
    return server->is_idle;
}

bool vhost_server_is_connected(const struct vhost_server *server)
{
    return server->phase != VACANT;
}

bool vhost_server_is_write_through(const struct vhost_server *server)
{
    return vhost_server_is_connected(server) && server->device.shared.block.write_through;
}

bool vhost_server_absorb_fault(struct vhost_server *server, const void *address)
{
    struct vhost_memory *memory = &server->device.shared.memory;
    for (unsigned slot = 0; slot < VHOST_MAX_REGIONS; slot++)
        if (vhost_mapping_absorb_fault(&memory->regions[slot].mapping, address, &memory->lost))
            return true;
    return vhost_mapping_absorb_fault(&server->device.inflight.mapping, address, &memory->lost);
}

void vhost_server_destroy(struct vhost_server *server)
{
    if (!server)
        return;
    stop_listening(server);
    loop_cancel(server->loop, &server->device.shared.attention);
    close_socket(server);
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
        vhost_queue_abandon(&server->device.queues[i]);
    vhost_device_reset(&server->device);
    free(server);
}
