/*
 * What joins a keeper and its worker: a channel for messages, a little shared state, and a store of descriptors.
 *
 * A worker starts with a copy of all that its keeper knows, by fork. Whatever changes after that is told in a message.
 * The keeper reads every message of a dead worker before it starts the next one. So a change outlives a worker once the
 * keeper has applied it to its own copy, and it is lost if only the worker has.
 */
#pragma once

#include "base/base.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Names one disk of a server, in all its processes. Ids start at 1, and are never reused. An id is not an index. */
typedef uint32_t disk_id;

/* How a step went, in a form that can be sent to another process. */
struct outcome {
    int error;
    struct failure failure; /* meaningful unless `error` is 0 */
};

/* ---- Messages ---- */

/* At an upgrade, an old worker talks to a new keeper. So a new type goes at the end, whoever sends it. */
enum message_type {
    /* From the worker to the keeper. */
    MESSAGE_READY,           /* the worker serves */
    MESSAGE_START_FAILED,    /* the worker is about to end without having served; `outcome` says why */
    MESSAGE_DETACH,          /* a stop has begun, so run the helper process that detaches the block device */
    MESSAGE_DISK_CLOSED,     /* the worker has done its part in the removal of `disk` */
    MESSAGE_KEEP_DESCRIPTOR, /* put the one descriptor in the descriptor store, under `disk` and `label` */
    MESSAGE_DROP_DESCRIPTOR, /* close the descriptor that was stored under `disk` and `label` */

    /* From the keeper to the worker. */
    MESSAGE_DETACHED, /* `outcome` is that of the helper process */
    MESSAGE_STOP,     /* a signal has asked the server to stop */
    MESSAGE_CHANGED,  /* `outcome` answers a set, a reload or an upgrade; the descriptor is a hand-over of new disks */
    MESSAGE_RESTART,  /* the keeper is a new program, so make way for a new worker */

    /* From the worker to the keeper. */
    MESSAGE_DISK_OPENED, /* `disk` is about to serve for the first time */
    MESSAGE_SET,         /* commit the settings in the hand-over that the descriptor is */
    MESSAGE_RELOAD,      /* the same, from the config file */
    MESSAGE_UPGRADE,
    MESSAGE_GROW,       /* the disk has its new size, so grow its block device; MESSAGE_CHANGED answers this too */
    MESSAGE_TRY_RELOAD, /* as MESSAGE_RELOAD, but let go of the new disks again, and commit nothing */
};

/* Tells apart the stored descriptors of one disk. */
struct descriptor_label {
    uint64_t serial;  /* unique among them, over all workers */
    uint64_t purpose; /* for whoever claims the descriptor; the store does not look at it */
};

/* The purpose of what a disk holds for a snapshot or a clone. Any other purpose is a waiting control client's. */
#define DESCRIPTOR_OF_DEPENDANT UINT64_MAX

struct message {
    enum message_type type;
    disk_id disk; /* 0 if the message concerns the whole server */
    union {
        struct outcome outcome;
        struct descriptor_label label;
    };
    struct passed_fds fds;
};

/* ---- Shared state ---- */

enum worker_end {
    END_UNPLANNED, /* it was killed, it crashed, or it could not start */
    END_RESTART,
    END_STOP,
};

/*
 * What must be known after a worker's sudden death, whichever instruction it died at. These are plain values in memory
 * that both processes map, since writing to memory can neither fail nor block. Each disk has one more: enum disk_state.
 */
struct shared_state {
    atomic_bool stop_has_begun;  /* and has not been refused, so the next worker carries it on */
    atomic_bool stop_is_pending; /* a stop is to be tried until it succeeds; this is never cleared */
    _Atomic enum worker_end end; /* of the latest worker */
    struct outcome lost_writes;  /* a detach found that the kernel had lost writes, which the stop must report */
};

/* ---- The channel ---- */

/* The keeper creates one channel, and connects it anew to each worker. */
struct channel;

int channel_create(struct channel **result, struct failure *failure);

/* NULL is allowed. */
void channel_destroy(struct channel *channel);

/* In a keeper: writes the channel to a hand-over, or reads one. */
void channel_hand_over(struct handover *handover, struct channel **result);

struct shared_state *channel_shared_state(const struct channel *channel);

/* Forks a worker, and connects the two processes. Returns what fork does, or a negative errno. */
pid_t channel_fork(struct channel *channel);

/* Closes this process's end, if it is open. The shared state stays. */
void channel_disconnect(struct channel *channel);
bool channel_is_connected(const struct channel *channel);

/* For an event loop. It is readable when channel_receive has something to report. */
int channel_fd(const struct channel *channel);

/*
 * The descriptors stay the caller's. The message is dropped if the other process has gone. If the channel is full, a
 * worker waits for room. The keeper must never wait for a worker, so it drops the message instead.
 */
void channel_send(const struct channel *channel, const struct message *message);

/*
 * Never blocks. Returns 0 with a message, whose descriptors are now the caller's; -EAGAIN if there is none yet; or
 * -EPIPE once the other process has gone and all that it sent has been received.
 */
int channel_receive(const struct channel *channel, struct message *message);

/*
 * In the keeper: whether the worker's first thread has ended, as the liveness lock shows. waitpid does not report a
 * dead process while one of its threads is stuck in the kernel, but this does. It returns true only once.
 */
bool channel_worker_has_died(const struct channel *channel);

/* ---- The descriptor store ---- */

/*
 * Descriptors that workers have left with the keeper, so that they outlast a worker: those of the control clients that
 * wait for a reply, and those of snapshots and clones. A new worker inherits a copy of the store, and claims from that
 * copy at its start.
 *
 * The keeper's copy of a connection keeps it open, and in the worker's epoll set. So to end one, the worker removes it
 * from its loop, sends MESSAGE_DROP_DESCRIPTOR, and closes it.
 */
struct descriptor_store;

int descriptor_store_create(struct descriptor_store **result, struct failure *failure);

/* Closes the descriptors too. NULL is allowed. */
void descriptor_store_destroy(struct descriptor_store *store);

/* Writes the store to a hand-over, or reads one. */
void descriptor_store_hand_over(struct handover *handover, struct descriptor_store **result);

/* Takes the descriptor. If the store is full, it closes it. */
void descriptor_store_keep(struct descriptor_store *store, disk_id disk, struct descriptor_label label, int fd);

/* These close this process's copies of one descriptor, of those of one disk, and of all. */
void descriptor_store_drop(struct descriptor_store *store, disk_id disk, struct descriptor_label label);
void descriptor_store_drop_disk(struct descriptor_store *store, disk_id disk);
void descriptor_store_drop_all(struct descriptor_store *store);

/*
 * Takes any one descriptor of the disk's control clients out of this process's copy of the store, and returns it, or
 * -ENOENT. If a worker claims one, the keeper's copy stays until the worker asks for it to be dropped.
 */
int descriptor_store_claim(struct descriptor_store *store, disk_id disk, struct descriptor_label *label);

/* The same for those of its dependants. */
int descriptor_store_claim_dependant(struct descriptor_store *store, disk_id disk, struct descriptor_label *label);
