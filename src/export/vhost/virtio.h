/* The virtio side of the server: how requests are read from a guest's ring, and what they mean to a block device. */
#pragma once

#include "core/disk/disk.h"
#include "export/vhost/memory.h"

#include <linux/virtio_blk.h>
#include <linux/virtio_ring.h>
#include <sys/uio.h>

/* ---- ring.c: a split virtqueue. The guest can change any of it at any time, so nothing is read twice. ---- */

struct vhost_ring {
    uint16_t size; /* a power of two */
    bool has_event_index;
    const struct vring_desc *descriptors;
    struct vring_avail *available;
    struct vring_used *used;
    uint16_t next_available, next_used, published_used; /* these run freely, and wrap at 65536 */
};

/* Finds the three parts. Returns false if one is misaligned or outside the memory. */
bool vhost_ring_locate(struct vhost_ring *ring, const struct vhost_memory *memory,
                       const struct vhost_ring_addresses *addresses);

/* The used index as it stands in the guest's memory. */
uint16_t vhost_ring_used_index(const struct vhost_ring *ring);

/* How many chains the guest says are waiting. More than the ring's size means that the guest is broken. */
uint16_t vhost_ring_waiting(const struct vhost_ring *ring);

/* Takes the next waiting chain, and returns its head, which has not been checked. */
uint16_t vhost_ring_take(struct vhost_ring *ring);

/* The guest sees what was put once it is published. Publishing returns whether the guest wants an interrupt. */
void vhost_ring_put(struct vhost_ring *ring, uint16_t head, uint32_t written_bytes);
bool vhost_ring_publish(struct vhost_ring *ring);

/* After asking for kicks, look at the ring once more: a chain that came just before brings no kick. */
void vhost_ring_ask_for_kicks(struct vhost_ring *ring);
void vhost_ring_decline_kicks(struct vhost_ring *ring);

/* The longest chain, as in QEMU. A guest is offered far fewer segments, however large its ring. */
enum { VHOST_MAX_SEGMENTS = 1024 };

/* A chain's buffers: those that the device reads, then those that it writes. */
struct vhost_chain {
    struct iovec segments[VHOST_MAX_SEGMENTS];
    unsigned segment_count;
    uint64_t readable_bytes, writable_bytes;
    uint8_t *last_writable; /* the chain's very last byte, or NULL if the device cannot write it */
    bool incomplete;        /* some buffer is outside the memory, or found no room in `segments` */
};

/* Follows the chain from a head that is less than the size. Returns NULL, or why that cannot be done. */
const char *vhost_ring_read_chain(const struct vhost_ring *ring, const struct vhost_memory *memory, uint16_t head,
                                  struct vhost_chain *chain);

/* ---- block.c: virtio-blk ---- */

struct vhost_block {
    struct disk *disk;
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
 * Uses up a chain whose `last_writable` is set. If it returns true, the caller sets request->disk.done and submits
 * request->disk. Otherwise request->disk.error is already the answer.
 */
bool vhost_block_decode(const struct vhost_block *block, struct vhost_chain *chain,
                        struct vhost_block_request *request);

/* Writes the status, and returns the length for the used ring. */
uint32_t vhost_block_answer(const struct vhost_block_request *request);

void vhost_block_release(struct vhost_block_request *request);
