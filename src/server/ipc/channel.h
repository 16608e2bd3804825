/* What joins a keeper and its worker: shared memory for what must outlast the worker, and a socket for news. */
#pragma once

#include "config/config.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

enum news {
    NEWS_NONE,
    NEWS_GONE,     /* the other end has closed */
    NEWS_READY,    /* to the keeper: the worker serves */
    NEWS_DETACH,   /* to the keeper: run ways_detach */
    NEWS_DETACHED, /* to the worker: `detached` has the verdict */
    NEWS_LEFT,     /* to the keeper: a disk has a new fate */
    NEWS_STOP,     /* to the worker: a signal has asked for a stop */
};

enum worker_end {
    END_UNPLANNED, /* it was killed, or crashed */
    END_UNOPENED,  /* `opened` says why */
    END_RESTART,
    END_STOP,
};

/* Of one disk among several: see departure.h. */
enum fate {
    FATE_STAYING,
    FATE_CLOSING,
    FATE_QUIET, /* nothing in the worker uses its frames */
    FATE_STUCK, /* the kernel may still write them to a store */
};

#define verdict outcome /* until its last user has gone */
struct outcome {
    int error;
    struct failure failure;
};

struct ledger {
    pid_t keeper_pid;
    unsigned restart_count;
    atomic_bool stopping;        /* a stop has begun and has not been refused, so a successor carries it on */
    atomic_bool stop_is_pending; /* see pending_stop.h; it is never cleared */
    _Atomic enum worker_end end;
    _Atomic enum fate fates[SETTINGS_MAX_DISKS];
    struct verdict opened, detached;
    struct verdict lost_writes; /* of an earlier detach, for the answer to the stop; see `detach` in way_in.h */
    /*
     * A robust mutex that the worker's first thread holds. A process cannot be waited for while one of its threads is
     * stuck in a store, but this shows that it has died.
     */
    pthread_mutex_t pulse;
};

unsigned ledger_count_staying(const struct ledger *ledger, unsigned disk_count);

/* Of the disks that stay. There always is one, because the last ends with the server. */
unsigned ledger_first_staying(const struct ledger *ledger);

struct lifeline {
    struct ledger *ledger;
    int fd; /* this process's end; -1 when the other has gone */
};

int lifeline_create(struct lifeline *lifeline, struct failure *failure);
void lifeline_destroy(struct lifeline *lifeline);

/* As fork, but with a negative errno. Each process gets its end of a new socket. */
pid_t lifeline_fork(struct lifeline *lifeline);
void lifeline_cut(struct lifeline *lifeline);

/* Neither blocks. */
void lifeline_tell(const struct lifeline *lifeline, enum news news);
enum news lifeline_hear(const struct lifeline *lifeline);

/* In the keeper: whether the worker's first thread has ended. */
bool lifeline_pulse_has_stopped(const struct lifeline *lifeline);
