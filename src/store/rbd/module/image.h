/* One client's connection to its image. Every call may block for as long as the cluster is away. */
#pragma once

#include "store/rbd/wire.h"

#include <rbd/librbd.h>

struct image {
    struct rbd_remote *remote;
    rados_t cluster;
    rados_ioctx_t pool;
    rbd_image_t handle;
};

/* A failure leaves it half open, for the process's end to clear away. */
int image_open(struct image *image, struct rbd_shape *shape, struct failure *failure);

void image_close(struct image *image);
