/*
 * The image's exclusive lock. Taken explicitly, it is not handed to another client that asks. It is broken only for a
 * holder that is gone, and that one is blocklisted first, since its last writes may still be on their way.
 */
#pragma once

#include "store/rbd/module/image.h"

/* For a source's first client. A reader takes nothing, but is refused too (-EBUSY) while a writer is there. */
int lock_take(struct image *image, struct failure *failure);

/* For a later client. -ENOLCK: its predecessor no longer holds the lock, so somebody else may have written. */
int lock_inherit(struct image *image);

/* Asks the cluster. An answer that proves nothing counts as false. */
bool lock_is_lost(struct image *image);

void lock_release(struct image *image);
