/*
 * One ring, served on one loop.
 *
 *               vhost_queue_serve            vhost_queue_drain
 *     RESTING ---------------------> SERVING -----------------> DRAINING
 *        ^                                                         |
 *        +----------------- its last request ends -----------------+
 *
 * A resting queue belongs to the thread that handles messages, and touches no shared memory. Otherwise it belongs to
 * its loop, and neither it nor the memory table may be changed. So serving takes no lock.
 */
#pragma once

#include "base/base.h"
#include "export/vhost/virtio.h"

struct vhost_slot;

/* What all the queues of a device share. */
struct vhost_shared {
    struct vhost_block block;
    struct vhost_memory memory;
    atomic_bool withdrawn; /* the disk is being removed from a server that goes on */
    struct loop *control_loop;
    struct loop_task attention; /* posted there when a queue comes to rest or breaks, or finds the memory lost */
};

enum vhost_queue_state { VHOST_QUEUE_RESTING, VHOST_QUEUE_SERVING, VHOST_QUEUE_DRAINING };

struct vhost_queue {
    struct vhost_shared *shared;
    struct loop *loop;
    _Atomic enum vhost_queue_state state;
    _Atomic(const char *) unreported; /* why it broke, until the control thread takes that */

    /* From the client. */
    struct vhost_ring ring;
    struct vhost_ring_addresses addresses;
    struct vhost_log *log;  /* may be NULL */
    struct loop_watch kick; /* if it has no descriptor, a timer polls the ring */
    atomic_int call_fd, error_fd;
    bool enabled;

    /* From vhost_queue_start to vhost_queue_stop. */
    struct vhost_slot *slots; /* one for each head */
    struct reader_guesses *guesses;
    bool recovered, broken;
    uint64_t next_order;
    unsigned busy_count;
    _Atomic(struct vhost_slot *) ended; /* by the disk thread; newest first */

    struct loop_task turn;
    struct loop_timer look;
    bool watching, polling_pays;
    unsigned spins_to_skip, next_spins_to_skip;
    uint64_t idle_since_ns; /* 0 while there is work */
};

void vhost_queue_init(struct vhost_queue *queue, struct vhost_shared *shared, struct loop *loop);

/* These need a resting queue. The size may change only while it is stopped, and `kick_fd` becomes the queue's. */
int vhost_queue_start(struct vhost_queue *queue, int kick_fd);
void vhost_queue_stop(struct vhost_queue *queue);
void vhost_queue_serve(struct vhost_queue *queue);

/* Stops it and forgets what the client said. It is resting, or its loop and the disk have stopped for good. */
void vhost_queue_reset(struct vhost_queue *queue);

/* Returns whether it rests. If not, it will come to rest, and then post `attention`. */
bool vhost_queue_drain(struct vhost_queue *queue);

/* Makes `call_fd` or `error_fd` a copy of `fd`, in any state. */
int vhost_queue_set_notifier(atomic_int *notifier, int fd);
void vhost_queue_notify(const atomic_int *notifier);

/* Takes it off its loop, which has stopped for good. */
void vhost_queue_abandon(struct vhost_queue *queue);
