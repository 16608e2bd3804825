/*
 * Plays its input to the real NBD server, over a socket pair, against a real memory disk.
 *
 * The first byte says how the client behaves, and the rest is what it sends.
 */
#include "base/loop.h"
#include "base/macros.h"
#include "cache/budget.h"
#include "disk/disk.h"
#include "export/nbd/server.h"

#include <err.h>
#include <stdlib.h>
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

enum { DISK_BYTES = (1 << 20) + 777, MEMORY_BYTES = 256 << 10 };

struct world {
    struct disk_host host;
    struct budget *budget;
    int arena_fd, client_fd;
    struct disk *disk;
    struct loop *loop;
    struct nbd_server *server;
};

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    warnx("%s", what);
    abort();
}

static uint64_t now_ns(struct disk_host *host)
{
    (void)host;
    return SECOND_NS;
}

/* Every turn polls the disk anyway. */
static void wake(struct disk_host *host)
{
    (void)host;
}

static void turn(struct world *world)
{
    disk_poll(world->disk);
    loop_stop(world->loop);
    loop_run(world->loop);
    require(disk_pinned_frames(world->disk) == 0, "a frame is pinned between turns");
}

static void world_open(struct world *world, bool read_only)
{
    struct failure failure = {"out of resources"};
    *world = (struct world){.host = {.now_ns = now_ns, .wake = wake}, .budget = budget_create(MEMORY_BYTES, 1)};
    world->arena_fd = disk_create_arena("fuzz", DISK_BYTES, MEMORY_BYTES, &failure);
    require(world->budget && world->arena_fd >= 0 && loop_create(&world->loop) == 0, failure.text);
    struct disk_config disk = {
        .host = &world->host, .budget = world->budget, .arena_fd = world->arena_fd, .read_only = read_only};
    require(disk_open(&disk, &world->disk, &failure) == 0, failure.text);
    struct nbd_server_config server = {.exports = &(struct nbd_export){"disk", world->disk},
                                       .export_count = 1,
                                       .loops = &world->loop,
                                       .loop_count = 1};
    require(nbd_server_create(&server, &world->server, &failure) == 0, failure.text);

    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "no socket pair");
    world->client_fd = ends[0];
    nbd_server_adopt(world->server, ends[1]);
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){32 << 10}, sizeof(int)); /* so that sends fall short */
}

static void world_close(struct world *world)
{
    nbd_server_destroy(world->server);
    disk_close(world->disk);
    loop_destroy(world->loop);
    budget_destroy(world->budget);
    close(world->arena_fd);
    close(world->client_fd);
}

static void drain(const struct world *world)
{
    uint8_t replies[64 << 10];
    while (recv(world->client_fd, replies, sizeof replies, 0) > 0)
        continue;
}

static void play(struct world *world, unsigned manner, const uint8_t *bytes, size_t length)
{
    while (length) {
        ssize_t sent = send(world->client_fd, bytes, manner & DRIBBLES ? MIN(length, 13) : length, MSG_NOSIGNAL);
        if (sent < 0)
            return;
        bytes += sent;
        length -= (size_t)sent;
        turn(world);
        if (!(manner & READS_LATE))
            drain(world);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    if (length == 0)
        return 0;
    unsigned manner = bytes[0];
    struct world world;
    world_open(&world, manner & READ_ONLY);
    disk_hold_writes(world.disk, manner & HELD_WRITES);
    turn(&world);
    play(&world, manner, bytes + 1, length - 1);

    if (!(manner & CUT_SHORT)) {
        shutdown(world.client_fd, manner & VANISHES ? SHUT_RDWR : SHUT_WR);
        turn(&world);
        disk_hold_writes(world.disk, false);
        /* A server that is stuck shows as libFuzzer's timeout. */
        while (nbd_server_connection_count(world.server)) {
            drain(&world);
            turn(&world);
        }
    }
    const char *broken_rule = disk_check(world.disk);
    require(!broken_rule, broken_rule);
    world_close(&world);
    return 0;
}
