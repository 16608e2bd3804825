/*
 * Plays its input to the real NBD server, over a socket pair, against a real memory disk.
 *
 * The first byte says how the client behaves, and the rest is what it sends.
 */
#include "export/nbd/nbd.h"
#include "base/base.h"
#include "world.h"

#include <sys/socket.h>
#include <unistd.h>

enum {
    DRIBBLES = 1,    /* sends a few bytes at a time */
    READS_LATE = 2,  /* only once it has sent everything, so replies back up */
    VANISHES = 4,    /* closes without waiting for replies */
    HELD_WRITES = 8, /* the disk parks writes until all is sent */
    READ_ONLY = 16,
    CUT_SHORT = 32, /* the server is destroyed wherever it has got to */
};

static struct nbd_server *serve(struct world *world, int *client_fd)
{
    struct nbd_server *server;
    struct failure failure;
    const struct nbd_server_config config = {.loops = &world->loop, .loop_count = 1};
    require(nbd_server_create(&config, &server, &failure) == 0, failure.text);
    const struct nbd_export_config offered = {.name = "disk", .disk = world->disk, .is_default = true};
    struct nbd_export *export;
    require(nbd_export_add(server, &offered, &export, &failure) == 0, failure.text);

    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "no socket pair");
    *client_fd = ends[0];
    nbd_server_adopt(server, ends[1]);
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){32 << 10}, sizeof(int)); /* so that sends fall short */
    return server;
}

static void drain(int client_fd)
{
    uint8_t replies[64 << 10];
    while (recv(client_fd, replies, sizeof replies, 0) > 0)
        continue;
}

static void play(struct world *world, int client_fd, unsigned manner, const uint8_t *bytes, size_t length)
{
    while (length) {
        ssize_t sent = send(client_fd, bytes, manner & DRIBBLES ? MIN(length, 13) : length, MSG_NOSIGNAL);
        if (sent < 0)
            return;
        bytes += sent;
        length -= (size_t)sent;
        world_turn(world);
        if (!(manner & READS_LATE))
            drain(client_fd);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    if (length == 0)
        return 0;
    unsigned manner = bytes[0];
    struct world world;
    world_open(&world, manner & READ_ONLY);
    int client_fd;
    struct nbd_server *server = serve(&world, &client_fd);
    disk_hold_writes(world.disk, manner & HELD_WRITES);
    world_turn(&world);
    play(&world, client_fd, manner, bytes + 1, length - 1);

    if (!(manner & CUT_SHORT)) {
        shutdown(client_fd, manner & VANISHES ? SHUT_RDWR : SHUT_WR);
        world_turn(&world);
        disk_hold_writes(world.disk, false);
        /* A server that is stuck shows as libFuzzer's timeout. */
        while (nbd_server_connection_count(server)) {
            drain(client_fd);
            world_turn(&world);
        }
    }
    nbd_server_destroy(server);
    world_close(&world);
    close(client_fd);
    return 0;
}
