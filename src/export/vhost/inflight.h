/*
 * The in-flight region: memory that the front end keeps for us, so that the next worker knows which requests the last
 * one took and did not answer. A worker can die between any two stores to it, and the front end can scribble on it.
 */
#pragma once

#include "export/vhost/memory.h"

/* One queue's part, laid out as the specification suggests. */
struct vhost_ledger {
    uint64_t features;
    _Atomic uint16_t version; /* 0 until it is first used */
    uint16_t size;
    _Atomic uint16_t last_answered; /* the newest of a list through `next` */
    _Atomic uint16_t used_index;    /* the answers before this one have been struck off */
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

/* These two return NULL if there is no region, or no room in it for such a queue. The note is a byte for the device. */
struct vhost_ledger *vhost_inflight_ledger(const struct vhost_inflight *inflight, unsigned queue, uint16_t ring_size);
_Atomic uint8_t *vhost_inflight_note(const struct vhost_inflight *inflight);

struct vhost_taken {
    uint64_t order;
    uint16_t head;
};

/* Lists the heads that were taken and not answered, oldest first, and returns how many. */
int vhost_ledger_recover(struct vhost_ledger *ledger, uint16_t ring_size, uint16_t used_index,
                         struct vhost_taken *unanswered);

/* Heads are taken in the ring's order, answered before the used index is published, and settled after. */
void vhost_ledger_take(struct vhost_ledger *ledger, uint16_t head, uint64_t order);
void vhost_ledger_answer(struct vhost_ledger *ledger, uint16_t head);
void vhost_ledger_settle(struct vhost_ledger *ledger, uint16_t ring_size, uint16_t used_index);
