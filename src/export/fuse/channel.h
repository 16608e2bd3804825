/* What a server needs of its channel. */
#pragma once

#include "export/fuse/fuse.h"

#include <stddef.h>

struct fuse_channel {
    int device_fd, mount_fd; /* -1 when closed */
    uint32_t connection;     /* its number in fusectl */
    bool can_resend;         /* the kernel will repeat the requests that a dead server took */
    uint64_t greeting[32];   /* the kernel's INIT, which it sends once and every new session needs */
    size_t greeting_bytes;
};

/* A new descriptor for a server to take requests from, or a negative errno. */
int fuse_channel_open_queue(const struct fuse_channel *channel);

/* Queues again the requests that were taken and never answered, where the kernel can. */
int fuse_channel_resend(const struct fuse_channel *channel);
