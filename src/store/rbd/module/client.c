/* The module's entry: holds the image, and performs the requests of one session after another. */
#include "base/base.h"
#include "store/rbd/module/image.h"
#include "store/store.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct operation {
    struct client *client;
    uint32_t slot;
    _Atomic uint64_t read_bytes; /* what librbd's answer must reach */
};

struct client {
    struct image image;
    int control_fd;
    pthread_mutex_t mutex;
    pthread_cond_t idle;
    int session_fd;     /* changes only while nothing is in flight */
    unsigned in_flight; /* under the mutex */
    struct operation operations[RBD_SLOT_COUNT];
};

/* The session's buffer has room for a reply to every slot, so this does not hold up librbd's threads. */
static void answer(struct operation *operation, int error)
{
    struct client *client = operation->client;
    struct rbd_remote *remote = client->image.remote;
    /*
     * These errors mean that the client is blocklisted or has lost the lock. That is made permanent here, because a
     * blocklisting expires, and librbd would then carry on writing.
     */
    if (!remote->read_only && (error == -ESHUTDOWN || error == -EROFS))
        remote->permanent_error = STORE_LOCK_LOST;
    struct rbd_reply reply = {operation->slot, remote->permanent_error ? remote->permanent_error : error};
    pthread_mutex_lock(&client->mutex);
    (void)send(client->session_fd, &reply, sizeof reply, MSG_NOSIGNAL);
    if (--client->in_flight == 0)
        pthread_cond_signal(&client->idle);
    pthread_mutex_unlock(&client->mutex);
}

static void completed(rbd_completion_t completion, void *argument)
{
    struct operation *operation = argument;
    ssize_t result = rbd_aio_get_return_value(completion);
    rbd_aio_release(completion);
    if (result >= 0 && (uint64_t)result < operation->read_bytes)
        result = -EIO;
    answer(operation, (int)MIN(result, 0));
}

static int start(const struct image *image, const struct rbd_request *request, rbd_completion_t completion)
{
    char *data = rbd_slot_data(image->remote, request->slot);
    switch (request->op) {
    case STORE_READ:
        return rbd_aio_read(image->handle, request->offset, request->length, data, completion);
    case STORE_WRITE:
        return rbd_aio_write(image->handle, request->offset, request->length, data, completion);
    case STORE_ZERO: /* a discard would skip what does not fill its granule */
        return rbd_aio_write_zeroes(image->handle, request->offset, request->length, completion,
                                    request->keep_allocated ? RBD_WRITE_ZEROES_FLAG_THICK_PROVISION : 0, 0);
    case STORE_TRIM:
        return rbd_aio_discard(image->handle, request->offset, request->length, completion);
    case STORE_FLUSH:
        return rbd_aio_flush(image->handle, completion);
    default:
        return -EOPNOTSUPP;
    }
}

static void perform(struct client *client, const struct rbd_request *request)
{
    struct operation *operation = &client->operations[request->slot];
    operation->read_bytes = request->op == STORE_READ ? request->length : 0;
    pthread_mutex_lock(&client->mutex);
    client->in_flight++;
    pthread_mutex_unlock(&client->mutex);

    rbd_completion_t completion;
    int error = client->image.remote->permanent_error;
    if (!error)
        error = rbd_aio_create_completion(operation, completed, &completion);
    if (!error) {
        error = start(&client->image, request, completion);
        if (error)
            rbd_aio_release(completion);
    }
    if (error)
        answer(operation, error);
}

/* The fence between two openers. Requests that were not yet read are dropped. */
static void change_session(struct client *client, int next_fd)
{
    if (client->session_fd >= 0)
        (void)shutdown(client->session_fd, SHUT_RDWR);
    pthread_mutex_lock(&client->mutex);
    while (client->in_flight)
        pthread_cond_wait(&client->idle, &client->mutex);
    if (client->session_fd >= 0)
        close(client->session_fd);
    client->session_fd = next_fd;
    pthread_mutex_unlock(&client->mutex);
    if (next_fd >= 0)
        (void)send(next_fd, &(struct rbd_reply){0}, sizeof(struct rbd_reply), MSG_NOSIGNAL);
}

/* Returns false once the control socket is shut. */
static bool accept_session(struct client *client)
{
    struct passed_fds session = {0};
    bool is_open = passing_receive(client->control_fd, &(char){0}, 1, 0, &session) > 0;
    change_session(client, passing_take(&session, 0));
    return is_open;
}

static void serve(struct client *client)
{
    for (uint32_t slot = 0; slot < RBD_SLOT_COUNT; slot++)
        client->operations[slot] = (struct operation){.client = client, .slot = slot};
    for (;;) {
        struct pollfd watched[] = {{client->control_fd, POLLIN, 0}, {client->session_fd, POLLIN, 0}};
        struct rbd_request request;
        if (poll(watched, COUNT_OF(watched), -1) <= 0)
            continue;
        if (watched[0].revents) {
            if (!accept_session(client))
                return;
        } else if (recv(client->session_fd, &request, sizeof request, 0) == sizeof request) {
            perform(client, &request);
        } else {
            change_session(client, -1);
        }
    }
}

static uint64_t least_bytes_of(const struct rbd_remote *remote)
{
    uint64_t grown_bytes = remote->grown_bytes;
    return MAX(grown_bytes, remote->shape.size_bytes);
}

/*
 * A thread that watches for two things which librbd does not report: a lock that was broken without a blocklisting,
 * and an image that has shrunk, at whose new end librbd would cut a write short.
 */
static void *guard(void *argument)
{
    struct client *client = argument;
    struct rbd_remote *remote = client->image.remote;
    struct pollfd control = {.fd = client->control_fd, .events = POLLRDHUP};
    while (!remote->read_only && !remote->permanent_error && poll(&control, 1, RBD_CHECK_MS) <= 0) {
        /* This comes first, since the store may grow while the image is being measured. */
        uint64_t least_bytes = least_bytes_of(remote), size_bytes;
        if (lock_is_lost(&client->image)) {
            remote->permanent_error = STORE_LOCK_LOST;
        } else if (rbd_get_size(client->image.handle, &size_bytes) == 0) {
            remote->seen_bytes = size_bytes;
            if (size_bytes < least_bytes)
                remote->permanent_error = -EMEDIUMTYPE;
        }
    }
    return NULL;
}

static int claim(struct client *client)
{
    struct rbd_remote *remote = client->image.remote;
    struct rbd_report report = {0};
    report.error = image_open(&client->image, &remote->shape, &report.failure);
    if (!report.error) {
        report.error = lock_take(&client->image, &report.failure);
        if (report.error)
            image_close(&client->image);
    }
    remote->claimed = !report.error;
    (void)send(client->control_fd, &report, sizeof report, MSG_NOSIGNAL);
    return report.error;
}

/* Takes the place of a client that died. After any failure but a permanent error, the supervisor tries again. */
static int take_over(struct client *client)
{
    struct rbd_remote *remote = client->image.remote;
    struct rbd_shape shape;
    struct failure ignored;
    int error = image_open(&client->image, &shape, &ignored);
    if (error)
        return error;
    bool is_same = shape.size_bytes >= least_bytes_of(remote) && !strcmp(shape.identity, remote->shape.identity);
    error = is_same ? lock_inherit(&client->image) : -EMEDIUMTYPE;
    if (error == STORE_LOCK_LOST || error == -EMEDIUMTYPE)
        remote->permanent_error = error;
    if (error)
        image_close(&client->image);
    return error;
}

void RBD_MODULE_ENTRY(struct rbd_remote *remote, int control_fd)
{
    struct client client = {
        .image.remote = remote,
        .control_fd = control_fd,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .idle = PTHREAD_COND_INITIALIZER,
        .session_fd = -1,
    };
    pthread_t guard_thread;
    if ((remote->claimed ? take_over(&client) : claim(&client)) || pthread_create(&guard_thread, NULL, guard, &client))
        return;
    serve(&client);
    pthread_join(guard_thread, NULL);
    lock_release(&client.image);
    image_close(&client.image);
}
