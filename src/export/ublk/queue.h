/*
 * One of a device's queues, on one loop. The kernel ties a queue to the thread that first fetches from it.
 *
 * A tag is either the kernel's, with a fetch pending, or ours, with a request. One command answers and fetches again.
 */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"

struct ublk_queue;

struct ublk_queue_config {
    struct disk *disk;
    struct loop *loop;
    uint16_t index;
    bool wired;                                 /* take the buffers' memory now */
    void (*broke)(const char *step, int error); /* on the loop's thread; the queue serves no more */
};

int ublk_queue_create(const struct ublk_queue_config *config, struct ublk_queue **result);

/* From any thread, once. The descriptor stays the caller's. The queue lets go of the device when that is stopped. */
int ublk_queue_start(struct ublk_queue *queue, int channel_fd);

/* Once its loop and the disk's home thread have ended. */
void ublk_queue_destroy(struct ublk_queue *queue);
