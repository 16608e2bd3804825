/*
 * The bounded memory in which requests are received, and in which parked ones wait. Any thread may call.
 *
 * Whatever is claimed is already mapped and writable. If the kernel had to fault a page in for a process that is being
 * killed, it would fail the request instead of keeping it for the next server.
 */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/queue.h>

enum { STAGING_PAGE_BYTES = 4096 };

/* The header of a claimed range, at its start. */
struct staging_claim {
    TAILQ_ENTRY(staging_claim) link;
    size_t bytes;
};

struct staging {
    char *base;
    size_t bytes, mapped_bytes;
    pthread_mutex_t lock;
    TAILQ_HEAD(, staging_claim) claims; /* by address */
};

/* Whatever it returns, end with staging_destroy. */
int staging_init(struct staging *staging, size_t bytes);
void staging_destroy(struct staging *staging);

/* Takes the lowest gap that is large enough, so that memory is touched only as far as the load needs. NULL if none. */
struct staging_claim *staging_claim(struct staging *staging, size_t bytes);

void staging_shrink(struct staging *staging, struct staging_claim *claim, size_t bytes);
void staging_release(struct staging *staging, struct staging_claim *claim);
