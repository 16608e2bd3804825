#include "export/direct/server.h"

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
    struct acceptor acceptor;
    direct_seat seats[MAX_CONNECTIONS];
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
    int error = acceptor_open(&made->acceptor, made->loops[0], config->listening_fd);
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
    acceptor_close(&server->acceptor);
    for (unsigned seat = 0; seat < MAX_CONNECTIONS; seat++) {
        struct direct_connection *connection = atomic_load(&server->seats[seat]);
        if (connection)
            direct_connection_destroy(connection);
    }
    if (server->offer.arena_fd >= 0)
        close(server->offer.arena_fd);
    free(server);
}
