/*
 * Plays its input to the real vhost-user server, over a socket pair.
 *
 * The input is a series of steps: a byte that says what to do, a byte of length, and that many bytes to send or write.
 */
#include "base/base.h"
#include "export/vhost/vhost.h"
#include "world.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    FD_COUNT_MASK = 15, /* how many descriptors go with the bytes */
    SENDS_EVENTFD = 16, /* rather than the guest's memory */
    WRITES = 32,        /* the bytes go to the start of the guest's memory instead, and a kick follows */
    HOLDS_WRITES = 64,  /* until the next step */
    CUT_SHORT = 128,    /* in the last step: the server is destroyed wherever it has got to */
};

enum { GUEST_BYTES = 64 << 10, TURNS = 3 };

struct front_end {
    int socket_fd, memory_fd, event_fd;
};

static void send_with_descriptors(int socket_fd, const uint8_t *bytes, size_t length, int fd, unsigned count)
{
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(FD_COUNT_MASK * sizeof fd)] = {0};
    *(struct cmsghdr *)room =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    for (unsigned i = 0; i < count; i++)
        memcpy(room + CMSG_LEN(i * sizeof fd), &fd, sizeof fd);
    struct msghdr message = {
        .msg_iov = &(struct iovec){(void *)bytes, length},
        .msg_iovlen = 1,
        .msg_control = room,
        .msg_controllen = count ? CMSG_SPACE(count * sizeof fd) : 0,
    };
    sendmsg(socket_fd, &message, MSG_NOSIGNAL);
}

static void step(struct world *world, const struct front_end *front, unsigned what, const uint8_t *bytes, size_t length)
{
    disk_hold_writes(world->disk, what & HOLDS_WRITES);
    if (what & WRITES) {
        require(pwrite(front->memory_fd, bytes, length, 0) == (ssize_t)length, "cannot write the guest's memory");
        eventfd_write(front->event_fd, 1);
    } else {
        int fd = what & SENDS_EVENTFD ? front->event_fd : front->memory_fd;
        send_with_descriptors(front->socket_fd, bytes, length, fd, what & FD_COUNT_MASK);
    }
    for (int i = 0; i < TURNS; i++)
        world_turn(world);
    char replies[4096];
    while (recv(front->socket_fd, replies, sizeof replies, 0) > 0)
        continue;
}

static void check_complaint(const char *name, const char *problem)
{
    require(*name && *problem && !strchr(problem, '\n'), "a complaint is not one line");
}

/* A descriptor that leaks changes the numbers that later ones get. */
static int highest_of_next_descriptors(void)
{
    int fds[32];
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        fds[i] = eventfd(0, 0);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
    return fds[COUNT_OF(fds) - 1];
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    int next_descriptor = highest_of_next_descriptors();
    struct world world;
    world_open(&world, false);
    struct vhost_server *server;
    struct failure failure;
    struct vhost_server_config config = {"disk", world.disk, &world.loop, 1, check_complaint, 512};
    require(vhost_server_create(&config, &server, &failure) == 0, failure.text);
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "no socket pair");
    struct front_end front = {ends[0], memfd_create("guest", 0), eventfd(0, EFD_NONBLOCK)};
    require(ftruncate(front.memory_fd, GUEST_BYTES) == 0, "no guest memory");
    vhost_server_adopt(server, ends[1]);

    unsigned what = 0;
    for (size_t at = 0; at + 2 <= length && vhost_server_is_connected(server); at += 2 + bytes[at + 1]) {
        what = bytes[at];
        step(&world, &front, what, bytes + at + 2, MIN(bytes[at + 1], length - at - 2));
    }
    close(front.socket_fd);
    disk_hold_writes(world.disk, false);
    /* A server that is stuck shows as libFuzzer's timeout. */
    while (!(what & CUT_SHORT) && vhost_server_is_connected(server))
        world_turn(&world);

    vhost_server_destroy(server);
    world_close(&world);
    close(front.memory_fd);
    close(front.event_fd);
    require(highest_of_next_descriptors() == next_descriptor, "a descriptor has leaked");
    return 0;
}
