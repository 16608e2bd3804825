#include "store/nbd/dialer.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

static bool can_stand_in(const struct nbd_shape *found, const struct nbd_shape *claimed)
{
    return found->size_bytes >= claimed->size_bytes && found->block_bytes <= claimed->block_bytes &&
           found->max_io_bytes >= claimed->max_io_bytes;
}

static int attempt(struct nbd_dialer *dialer)
{
    const struct nbd_remote *remote = dialer->source->state;
    struct failure unheard;
    int error = nbd_fence_await(&remote->fence, dialer->cancel_fd);
    if (!error)
        error = nbd_link_dial(&dialer->link, dialer->source, dialer->cancel_fd, &unheard);
    if (error)
        return error;
    error = can_stand_in(&dialer->link.shape, &remote->shape) ? nbd_fence_keep(&remote->fence, dialer->link.handle)
                                                              : -EMEDIUMTYPE;
    if (error)
        nbd_link_close(&dialer->link);
    return error;
}

static void *run_attempt(void *argument)
{
    struct nbd_dialer *dialer = argument;
    pthread_setname_np(pthread_self(), "weir-dial");
    dialer->error = attempt(dialer);
    loop_post(dialer->loop, &dialer->ended);
    return NULL;
}

int nbd_dialer_start(struct nbd_dialer *dialer)
{
    dialer->link.handle = NULL;
    dialer->cancel_fd = eventfd(0, EFD_CLOEXEC);
    if (dialer->cancel_fd < 0)
        return -errno;
    int error = -pthread_create(&dialer->thread, NULL, run_attempt, dialer);
    dialer->running = !error;
    if (error)
        close(dialer->cancel_fd);
    return error;
}

int nbd_dialer_finish(struct nbd_dialer *dialer, struct nbd_link *link)
{
    pthread_join(dialer->thread, NULL);
    close(dialer->cancel_fd);
    dialer->running = false;
    *link = dialer->link;
    return dialer->error;
}

void nbd_dialer_cancel(struct nbd_dialer *dialer)
{
    if (!dialer->running)
        return;
    (void)eventfd_write(dialer->cancel_fd, 1);
    struct nbd_link link;
    (void)nbd_dialer_finish(dialer, &link);
    nbd_link_close(&link);
    loop_cancel(dialer->loop, &dialer->ended);
}
