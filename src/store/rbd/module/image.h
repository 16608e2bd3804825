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

/* A failure leaves the image half open. The process then ends, which clears that away. */
int image_open(struct image *image, struct rbd_shape *shape, struct failure *failure);

void image_close(struct image *image);

/*
 * The image's exclusive lock. Taken explicitly, it is not handed to another client that asks. It is broken only for a
 * holder that is gone, and that one is blocklisted first, since its last writes may still be on their way.
 */

/* For a source's first client. A reader takes nothing, but is refused too (-EBUSY) while a writer is there. */
int lock_take(struct image *image, struct failure *failure);

/* For a later client. -ENOLCK: its predecessor no longer holds the lock, so somebody else may have written. */
int lock_inherit(struct image *image);

/* Asks the cluster. An answer that proves nothing counts as false. */
bool lock_is_lost(struct image *image);

void lock_release(struct image *image);
