/*
 * A FUSE connection and its mount, which outlast any one server. The mount is in no namespace: nobody can wander into
 * it, and it ends with its last descriptor, so that not even a crash leaves it behind.
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fuse_channel {
    int device_fd, mount_fd; /* -1 when closed */
    uint32_t connection;     /* its number in fusectl, which goes to another once the mount has ended */
    bool can_resend;         /* the kernel will repeat the requests that a dead server took */
    uint64_t greeting[32];   /* the kernel's INIT, which it sends once and every new session needs */
    size_t greeting_bytes;
};

/* A failure leaves it closed. */
int fuse_channel_open(struct fuse_channel *channel, struct failure *failure);

/* A new descriptor for a server to take requests from, or a negative errno. */
int fuse_channel_tap(const struct fuse_channel *channel);

/* Queues again the requests that were taken and never answered, where the kernel can. */
int fuse_channel_resend(const struct fuse_channel *channel);

/* Opens the disk's file, which answers to any name. It waits for a server. */
int fuse_channel_open_file(const struct fuse_channel *channel, const char *name, bool read_only);

/* For a process that uses the file. If it kept the device open, it would wait for ever once the server had gone. */
void fuse_channel_leave(struct fuse_channel *channel);

/*
 * For any process: opens the file in fusectl that aborts the connection which has this number now. The descriptor stays
 * tied to that connection, even if the number goes to another. Returns a negative errno if there is none.
 */
int fuse_channel_open_abort(uint32_t connection);
void fuse_channel_abort(int abort_fd);

/* Fails every request, now and later, even if a stuck process still has the device open. */
void fuse_channel_close(struct fuse_channel *channel);
