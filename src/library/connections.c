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

static void disconnect(struct channel *channel)
{
    if (!channel->mailbox)
        return;
    munmap(channel->mailbox, sizeof *channel->mailbox);
    close(channel->fd);
    channel->mailbox = NULL;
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

/* Waits for a worker, if the keeper is between two. -ECONNRESET means that one died meanwhile. */
static int connect_channel(const char *path, struct channel *channel, struct direct_greeting *greeting, int *arena_fd)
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
            mmap(NULL, sizeof *channel->mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, fds.all[DIRECT_MAILBOX_FD], 0);
        error = mailbox == MAP_FAILED ? -errno : 0;
        channel->mailbox = error ? NULL : mailbox;
        channel->fd = fd;
    }
    if (!error && arena_fd)
        *arena_fd = passing_take(&fds, DIRECT_ARENA_FD);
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

int channels_open(struct channels *channels, const char *disk_name, int *arena_fd)
{
    pthread_mutex_init(&channels->lock, NULL);
    pthread_cond_init(&channels->turn, NULL);
    channels->limit = CHANNELS_MAX;
    *arena_fd = -1;
    int error = find_socket(disk_name, &channels->path);
    if (error)
        return error;
    error = -ECONNRESET;
    for (int attempts = 0; error == -ECONNRESET && attempts < MAX_ATTEMPTS; attempts++)
        error = connect_channel(channels->path.text, &channels->all[0], &channels->greeting, arena_fd);
    return error;
}

void channels_close(struct channels *channels)
{
    for (unsigned at = 0; at < CHANNELS_MAX; at++)
        disconnect(&channels->all[at]);
    pthread_cond_destroy(&channels->turn);
    pthread_mutex_destroy(&channels->lock);
}

static int reconnect(struct channels *channels, struct channel *channel)
{
    struct direct_greeting greeting = {0};
    int error = connect_channel(channels->path.text, channel, &greeting, NULL);
    if (error == -ENOENT || (!error && greeting.identity != channels->greeting.identity)) {
        disconnect(channel);
        atomic_store(&channels->has_stopped, true);
        return -ESHUTDOWN;
    }
    return error;
}

static struct channel *find_idle(struct channels *channels)
{
    for (unsigned at = 0; at < channels->limit; at++)
        if (!channels->all[at].is_busy)
            return &channels->all[at];
    return NULL;
}

static void await_turn(struct channels *channels)
{
    uint64_t until_ns = channels->limited_until_ns;
    const struct timespec until = clock_timespec_of(until_ns);
    if (channels->limit == CHANNELS_MAX) {
        pthread_cond_wait(&channels->turn, &channels->lock);
    } else if (clock_now_ns() < until_ns) {
        pthread_cond_clockwait(&channels->turn, &channels->lock, CLOCK_MONOTONIC, &until);
    } else {
        channels->limit = CHANNELS_MAX;
        pthread_cond_broadcast(&channels->turn);
    }
}

static struct channel *take(struct channels *channels)
{
    pthread_mutex_lock(&channels->lock);
    struct channel *channel;
    while (!(channel = find_idle(channels)))
        await_turn(channels);
    channel->is_busy = true;
    pthread_mutex_unlock(&channels->lock);
    return channel;
}

/* One that could not be opened is given up, with those after it, as long as an earlier one is there to wait for. */
static bool give_back(struct channels *channels, struct channel *channel, bool is_unobtainable)
{
    unsigned index = (unsigned)(channel - channels->all);
    bool is_given_up = is_unobtainable && index > 0;
    pthread_mutex_lock(&channels->lock);
    channel->is_busy = false;
    if (is_given_up) {
        channels->limit = MIN(channels->limit, index);
        channels->limited_until_ns = clock_now_ns() + LIMITED_NS;
    }
    pthread_cond_signal(&channels->turn);
    pthread_mutex_unlock(&channels->lock);
    return is_given_up;
}

/* Returns false if the connection was lost. Messages are so small that the kernel never splits one. */
static bool exchange(struct channel *channel, const struct channel_call *call, int *error)
{
    size_t length = (size_t)call->request.length;
    if (call->from)
        memcpy(channel->mailbox->data, call->from, length);
    struct direct_reply reply;
    if (TEMP_FAILURE_RETRY(send(channel->fd, &call->request, sizeof call->request, MSG_NOSIGNAL)) < 0 ||
        TEMP_FAILURE_RETRY(recv(channel->fd, &reply, sizeof reply, 0)) != sizeof reply) {
        disconnect(channel);
        return false;
    }
    *error = (int)reply.error;
    if (!*error && call->to)
        memcpy(call->to, channel->mailbox->data, length);
    /* An old size of 0 maps the same pages a second time. Other threads see either map, and never a gap. */
    if (!*error && call->references &&
        mremap(channel->mailbox, 0, DIRECT_REFERENCES_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, call->references) ==
            MAP_FAILED)
        *error = -errno;
    return true;
}

static int call_through(struct channels *channels, struct channel *channel, const struct channel_call *call)
{
    for (int attempts = 0; attempts < MAX_ATTEMPTS; attempts++) {
        if (atomic_load(&channels->has_stopped))
            return -ESHUTDOWN;
        int error = channel->mailbox ? 0 : reconnect(channels, channel);
        if (channel->mailbox ? exchange(channel, call, &error) : error != -ECONNRESET)
            return error;
    }
    return -EIO;
}

int channels_call(struct channels *channels, const struct channel_call *call)
{
    for (;;) {
        struct channel *channel = take(channels);
        int error = call_through(channels, channel, call);
        bool is_unobtainable = !channel->mailbox && (error == -EUSERS || error == -EMFILE || error == -ENOMEM);
        if (!give_back(channels, channel, is_unobtainable))
            return error;
    }
}
