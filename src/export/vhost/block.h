/* virtio-blk: what the device says of itself, and how a chain becomes a disk request. */
#pragma once

#include "core/disk/disk.h"
#include "export/vhost/ring.h"

#include <linux/virtio_blk.h>

struct vhost_block {
    struct disk *disk;
    uint64_t sectors;       /* whole ones: the bytes of a last, partial sector are out of the guest's reach */
    uint32_t logical_bytes; /* the block size that the guest is told; requests still need only whole sectors */
    char serial[VIRTIO_BLK_ID_BYTES];
    atomic_bool write_through;
};

struct vhost_block_request {
    struct disk_request disk;
    uint8_t *status;
    uint32_t data_bytes;          /* what success writes to the guest, beside the status */
    struct iovec few_segments[2]; /* more are allocated */
};

void vhost_block_init(struct vhost_block *block, struct disk *disk, const char *name, uint32_t logical_bytes);
uint64_t vhost_block_features(const struct vhost_block *block);
struct virtio_blk_config vhost_block_config(const struct vhost_block *block, bool write_back);

/*
 * Uses up a chain that has a last writable byte. Returns true if `disk` is now to be submitted, once its `done` is set;
 * otherwise its `error` is already the answer.
 */
bool vhost_block_decode(const struct vhost_block *block, struct vhost_chain *chain,
                        struct vhost_block_request *request);

/* Writes the status, and returns the length for the used ring. */
uint32_t vhost_block_answer(const struct vhost_block_request *request);

void vhost_block_release(struct vhost_block_request *request);
