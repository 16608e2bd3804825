/* The files that a front end shares, and the guest's addresses in them. They change only while every queue rests. */
#pragma once

#include "base/base.h"
#include "export/vhost/wire.h"

#include <stdatomic.h>
#include <stddef.h>

enum { VHOST_MAX_REGIONS = 256 };

/* Zeroed when there is none. */
struct vhost_mapping {
    char *bytes;                /* what was asked for */
    _Atomic(char *) pages;      /* the whole pages around that, */
    atomic_size_t mapped_bytes; /* which a signal handler may look at */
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

/* Where a part of a ring is, given the front end's own address for it. NULL unless it is aligned and in one region. */
void *vhost_memory_find_ring(const struct vhost_memory *memory, uint64_t front_end_address, size_t length,
                             size_t alignment);
