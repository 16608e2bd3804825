/*
 * Passes on changes in the health of a disk's stores, from a thread of its own. The disk notes them under its lock,
 * and whoever listens may block, as a write to standard error can. A store that keeps changing is told of only now and
 * then, but its last state always is.
 */
#pragma once

#include "store/store.h"

#include <pthread.h>

/* It holds no lock while it blocks, because its thread is cancelled if it is still blocked at the end. */
typedef void health_callback(const char *disk_name, const struct store *store, int error);

struct health_log_topic {
    const struct store *store;
    int error, told_error;
    int untold_failure; /* so that a failure that has already passed is still told */
    uint64_t paid_until_ns;
};

struct health_log {
    const char *disk_name;
    health_callback *tell;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool running, stopping;
    struct health_log_topic topics[LAYOUT_MAX_MEMBERS + 2]; /* and a journal, and the marks that name it */
};

/* With no callback it starts no thread. Returns 0 or a negative errno; either way, end with herald_stop. */
int health_log_start(struct health_log *health_log, const char *disk_name, health_callback *callback);

/* From any thread, also after herald_stop. It never waits for the listener. */
void health_log_note(struct health_log *health_log, const struct store *store, int error);

/* Call it before the stores are closed. */
void health_log_stop(struct health_log *health_log);
