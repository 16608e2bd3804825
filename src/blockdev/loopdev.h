/* Loop devices. The name of the file beneath holds the attachment's tag, and that is how one is known for ours. */
#pragma once

#include "blockdev/attachment.h"

/* Whether this process could attach one. A failure's text is only the cause. */
int loopdev_check(struct failure *failure);

struct loopdev_config {
    int file_fd; /* it stays the caller's */
    uint32_t sector_bytes;
    bool read_only;
    bool partitioned; /* it may have partitions */
    bool direct;      /* whole requests, many at a time; it fails if the kernel declines */
    bool needs_flushes;
    struct tuning_limits limits;
};

/* Sets attachment->device. After a failure, too, call loopdev_detach if loopdev_exists. */
int loopdev_attach(struct attachment *attachment, const struct loopdev_config *config, struct failure *failure);

bool loopdev_exists(const struct attachment *attachment);

/*
 * A device that is open is refused with -EBUSY and goes on working; with `force` it goes when it is closed, and its
 * dirty pages may be discarded. Without, they are written out first, and page_cache.h explains `loss`.
 */
int loopdev_detach(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);
