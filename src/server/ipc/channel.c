/* The channel between a keeper and its worker: a socket pair for messages, and one mapping that they share. */
#include "server/ipc/ipc.h"

#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct shared_memory {
    struct shared_state state;
    pthread_mutex_t liveness_lock; /* robust; the worker's first thread holds it for as long as it lives */
};

struct channel {
    struct shared_memory *shared;
    int fd; /* this process's end, or -1 */
    bool is_worker;
};

int channel_create(struct channel **result, struct failure *failure)
{
    *result = NULL;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return fail_out_of_memory(failure);
    channel->fd = -1;
    channel->shared = shared_memory_create(sizeof *channel->shared);
    if (!channel->shared) {
        free(channel);
        return fail_out_of_memory(failure);
    }
    *result = channel;
    return 0;
}

void channel_destroy(struct channel *channel)
{
    if (!channel)
        return;
    channel_disconnect(channel);
    shared_memory_free(channel->shared);
    free(channel);
}

void channel_hand_over(struct handover *handover, struct channel **result)
{
    struct channel *channel = *result = handover_object(handover, *result, sizeof *channel);
    if (!channel)
        return;
    channel->shared = handover_shared(handover, "shared state", channel->shared, sizeof *channel->shared);
    handover_fd(handover, "channel", &channel->fd);
}

struct shared_state *channel_shared_state(const struct channel *channel)
{
    return &channel->shared->state;
}

static void init_liveness_lock(pthread_mutex_t *lock)
{
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(lock, &kind);
    pthread_mutexattr_destroy(&kind);
}

pid_t channel_fork(struct channel *channel)
{
    ASSERT(!channel->is_worker && !channel_is_connected(channel));
    channel->shared->state.end = END_UNPLANNED;
    init_liveness_lock(&channel->shared->liveness_lock);

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    pid_t pid = fork();
    if (pid < 0)
        pid = -errno;
    channel->is_worker = pid == 0;
    channel->fd = ends[channel->is_worker];
    close(ends[!channel->is_worker]);
    if (pid < 0)
        channel_disconnect(channel);
    if (channel->is_worker)
        pthread_mutex_lock(&channel->shared->liveness_lock);
    return pid;
}

void channel_disconnect(struct channel *channel)
{
    if (channel->fd >= 0)
        close(channel->fd);
    channel->fd = -1;
}

bool channel_is_connected(const struct channel *channel)
{
    return channel->fd >= 0;
}

int channel_fd(const struct channel *channel)
{
    return channel->fd;
}

/* One packet is the start of a struct message, up to the end of the payload that its type has. */
static size_t packet_bytes(enum message_type type)
{
    const size_t header_bytes = offsetof(struct message, outcome);
    switch (type) {
    case MESSAGE_START_FAILED:
    case MESSAGE_DETACHED:
    case MESSAGE_CHANGED:
        return header_bytes + sizeof(struct outcome);
    case MESSAGE_KEEP_DESCRIPTOR:
    case MESSAGE_DROP_DESCRIPTOR:
        return header_bytes + sizeof(struct descriptor_label);
    case MESSAGE_READY:
    case MESSAGE_DETACH:
    case MESSAGE_DISK_CLOSED:
    case MESSAGE_STOP:
    case MESSAGE_RESTART:
    case MESSAGE_DISK_OPENED:
    case MESSAGE_SET:
    case MESSAGE_RELOAD:
    case MESSAGE_UPGRADE:
    case MESSAGE_GROW:
    case MESSAGE_TRY_RELOAD:
        break;
    }
    return header_bytes;
}

void channel_send(const struct channel *channel, const struct message *message)
{
    if (channel_is_connected(channel))
        (void)passing_send(channel->fd, message, packet_bytes(message->type), channel->is_worker ? 0 : MSG_DONTWAIT,
                           message->fds.all, message->fds.count);
}

int channel_receive(const struct channel *channel, struct message *message)
{
    while (channel_is_connected(channel)) {
        *message = (struct message){0};
        ssize_t got = passing_receive(channel->fd, message, offsetof(struct message, fds), MSG_DONTWAIT, &message->fds);
        if (got == (ssize_t)packet_bytes(message->type))
            return 0;
        passing_close(&message->fds);
        if (got == -EAGAIN)
            return -EAGAIN;
        /*
         * If the other process ended with messages unread, the kernel reports ECONNRESET once, ahead of the messages
         * that the process had sent. Those still count.
         */
        if (got <= 0 && got != -ECONNRESET)
            break;
    }
    return -EPIPE;
}

bool channel_worker_has_died(const struct channel *channel)
{
    ASSERT(!channel->is_worker);
    pthread_mutex_t *lock = &channel->shared->liveness_lock;
    int code = pthread_mutex_trylock(lock);
    if (code == 0 || code == EOWNERDEAD)
        pthread_mutex_unlock(lock);
    return code == EOWNERDEAD;
}
