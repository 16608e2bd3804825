/* The device's side of a split virtqueue. The guest can change any of it at any time, so nothing is read twice. */
#pragma once

#include "export/vhost/memory.h"

#include <linux/virtio_ring.h>
#include <sys/uio.h>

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

/* How many chains the guest says are waiting; a lie if more than the size. Then each may be taken, as a raw number. */
uint16_t vhost_ring_waiting(const struct vhost_ring *ring);
uint16_t vhost_ring_take(struct vhost_ring *ring);

/* The guest sees what was put once it is published. Publishing returns whether the guest wants an interrupt. */
void vhost_ring_put(struct vhost_ring *ring, uint16_t head, uint32_t written_bytes);
bool vhost_ring_publish(struct vhost_ring *ring);

/* After asking for kicks, look at the ring once more: a chain that came just before brings none. */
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
