/* The memory that a client shares with the server: the guest's RAM, and the in-flight region. */
#pragma once

#include "base/base.h"
#include "export/vhost/wire.h"

#include <stdatomic.h>
#include <stddef.h>

/*
 * ---- memory.c: the client's files, and the guest's addresses in them. They change only while every queue rests. ----
 */

enum { VHOST_MAX_REGIONS = 256 };

/* A range of a shared file. It is zeroed while nothing is mapped. The SIGBUS handler reads the atomic fields. */
struct vhost_mapping {
    char *bytes;                /* what was asked for */
    _Atomic(char *) pages;      /* the whole pages around that */
    atomic_size_t mapped_bytes; /* the length of `pages` */
    size_t page_bytes;
};

struct vhost_region {
    struct vhost_region_description is; /* the size of a free slot is 0 */
    struct vhost_mapping mapping;
};

struct vhost_memory {
    struct vhost_region regions[VHOST_MAX_REGIONS];
    unsigned slots_used;
    atomic_bool lost; /* some shared pages have vanished, so nothing that is read from now on means anything */
};

int vhost_mapping_open(struct vhost_mapping *mapping, int fd, uint64_t offset, uint64_t size, struct failure *failure);
void vhost_mapping_close(struct vhost_mapping *mapping);

/* If the address is in the mapping, sets `lost` and puts private zeroes in its page's place. For signal handlers. */
bool vhost_mapping_absorb_fault(struct vhost_mapping *mapping, const void *address, atomic_bool *lost);

int vhost_memory_add(struct vhost_memory *memory, const struct vhost_region_description *description, int fd,
                     struct failure *failure);
int vhost_memory_remove(struct vhost_memory *memory, const struct vhost_region_description *description,
                        struct failure *failure);
void vhost_memory_clear(struct vhost_memory *memory);

/* Where a guest's address is, or NULL. Cuts `length` down to what lies in the same region. */
void *vhost_memory_find(const struct vhost_memory *memory, uint64_t guest_address, uint64_t *length);

/* Copies from the guest, across regions. Returns whether it was all there. */
bool vhost_memory_read(const struct vhost_memory *memory, uint64_t guest_address, void *to, size_t length);

/* Where a part of a ring is, given the client's own address for it. NULL unless it is aligned and in one region. */
void *vhost_memory_find_ring(const struct vhost_memory *memory, uint64_t front_end_address, size_t length,
                             size_t alignment);

/*
 * ---- inflight.c ----
 *
 * The in-flight region is memory that the client keeps for us. It holds a *log* for each queue, from which the next
 * worker learns which requests the last one took and did not answer. A worker can die between any two writes to it,
 * and the client can overwrite it at any time.
 */

/* One queue's log, laid out as the specification suggests. */
struct vhost_log {
    uint64_t features;
    _Atomic uint16_t version; /* 0 until it is first used */
    uint16_t size;
    _Atomic uint16_t last_answered; /* the newest of a list through `next` */
    _Atomic uint16_t used_index;    /* the answers before this one are no longer marked as taken */
    struct {
        _Atomic uint8_t taken;
        _Atomic uint16_t next;
        _Atomic uint64_t order;
    } heads[];
};

struct vhost_inflight {
    struct vhost_mapping mapping;
    uint16_t queue_count, ring_size;
};

/* Makes an empty region for the description's queues and fills in the rest of it. Returns a memfd or negative errno. */
int vhost_inflight_create(struct vhost_inflight_description *description, struct failure *failure);

int vhost_inflight_open(struct vhost_inflight *inflight, const struct vhost_inflight_description *description, int fd,
                        struct failure *failure);

/* Returns NULL if there is no region, or no room in it for such a queue. */
struct vhost_log *vhost_inflight_log(const struct vhost_inflight *inflight, unsigned queue, uint16_t ring_size);

/* The byte in which the device keeps its enum vhost_cache_mode, or NULL if there is no region. */
_Atomic uint8_t *vhost_inflight_cache_mode(const struct vhost_inflight *inflight);

struct vhost_taken {
    uint64_t order;
    uint16_t head;
};

/* Lists the heads that were taken and not answered, oldest first, and returns how many. */
int vhost_log_recover(struct vhost_log *log, uint16_t ring_size, uint16_t used_index, struct vhost_taken *unanswered);

/*
 * Record each head as taken, in the ring's order. Record its answer before the used index is published, and settle the
 * log afterwards, which clears the marks of the published answers.
 */
void vhost_log_take(struct vhost_log *log, uint16_t head, uint64_t order);
void vhost_log_answer(struct vhost_log *log, uint16_t head);
void vhost_log_settle(struct vhost_log *log, uint16_t ring_size, uint16_t used_index);
