#include "export/direct/direct.h"

#include "base/base.h"
#include "export/direct/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each may fill its mailbox, which is memory beside the budget. */
enum { MAX_CONNECTIONS = 256 };

struct direct_server {
    struct direct_offer offer;
    struct loop *const *loops;
    unsigned loop_count;
    int listening_fd; /* -1 once it no longer listens */
    struct acceptor acceptor;
    direct_seat seats[MAX_CONNECTIONS]; /* seat i is served by loop i % loop_count */

    struct loop_task dismissal;       /* visits each loop in turn after a withdrawal */
    atomic_uint dismissed_loop_count; /* how many it has visited */
};

static void admit(struct acceptor *acceptor, int fd)
{
    struct direct_server *server = CONTAINER_OF(acceptor, struct direct_server, acceptor);
    unsigned seat = 0;
    while (seat < MAX_CONNECTIONS && atomic_load(&server->seats[seat]))
        seat++;
    struct direct_greeting refusal = {.magic = DIRECT_MAGIC, .protocol = DIRECT_PROTOCOL, .error = -EUSERS};
    if (seat < MAX_CONNECTIONS)
        refusal.error =
            direct_connection_open(&server->offer, fd, server->loops[seat % server->loop_count], &server->seats[seat]);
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
    for (unsigned seat = index; seat < MAX_CONNECTIONS; seat += loop_count) {
        struct direct_connection *connection = atomic_load(&server->seats[seat]);
        if (connection)
            direct_connection_dismiss(connection);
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

/* A new description, through which the arena can be neither written nor punched. Without /proc there is none. */
static int reopen_read_only(int fd)
{
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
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
    made->offer = (struct direct_offer){.disk = config->disk, .arena_fd = reopen_read_only(config->arena_fd)};
    made->offer.greeting = (struct direct_greeting){
        .magic = DIRECT_MAGIC,
        .protocol = DIRECT_PROTOCOL,
        .size_bytes = disk_size(config->disk),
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
    for (unsigned seat = 0; seat < MAX_CONNECTIONS; seat++)
        count += atomic_load(&server->seats[seat]) != NULL;
    return count;
}

void direct_server_destroy(struct direct_server *server)
{
    stop_listening(server);
    if (server->dismissed_loop_count < server->loop_count)
        loop_cancel(server->loops[server->dismissed_loop_count], &server->dismissal);
    for (unsigned seat = 0; seat < MAX_CONNECTIONS; seat++) {
        struct direct_connection *connection = atomic_load(&server->seats[seat]);
        if (connection)
            direct_connection_destroy(connection);
    }
    if (server->offer.arena_fd >= 0)
        close(server->offer.arena_fd);
    free(server);
}
