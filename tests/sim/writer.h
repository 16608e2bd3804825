/* A write that takes its steps as separate events, as it would on a thread of its own. */
#pragma once

#include "host.h"

#include "core/disk/writers.h"

/* A client's request embeds one, zeroed but for `claimed` and `ended`. */
struct writer {
    void (*claimed)(struct writer *writer); /* it is called after each attempt to claim frames */
    void (*ended)(struct writer *writer);   /* it is called where disk_submit would have returned true */
    struct host *host;                      /* NULL unless it is between steps */
    struct disk_request *request;
    struct claim claim;
    struct event next_step;
    unsigned slot;
    bool has_ended, has_parked;
    TAILQ_ENTRY(writer) link;
};

/* Takes the place of disk_submit for a new request that is inside the disk. Returns false if it does not copy apart. */
bool writer_submit(struct writer *writer, struct host *host, struct disk_request *request);

/* The request has ended, or has died with the worker. */
void writer_forget(struct writer *writer);

/* The disk's hook. Whoever holds the slot gets to finish its copy. */
void writer_before_wait(struct disk_host *hooks, unsigned slot);
