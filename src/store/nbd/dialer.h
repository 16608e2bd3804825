/* Makes one attempt to connect, on a thread, since resolving a name and the fence block. Private to the NBD store. */
#pragma once

#include "store/nbd/remote.h"

#include <pthread.h>

struct nbd_dialer {
    /* The caller sets these and zeroes the rest. */
    const struct source *source;
    struct loop *loop;
    struct loop_task ended; /* posted when it is time for nbd_dialer_finish */

    bool running;
    pthread_t thread;
    int cancel_fd, error;
    struct nbd_link link;
};

/* These return 0 or a negative errno; -EMEDIUMTYPE is an export that has shrunk or has stricter block sizes. */
int nbd_dialer_start(struct nbd_dialer *dialer);
int nbd_dialer_finish(struct nbd_dialer *dialer, struct nbd_link *link);

/* Abandons the attempt, if there is one. */
void nbd_dialer_cancel(struct nbd_dialer *dialer);
