/* Requests and pins, each checked against the oracle as it ends. */
#pragma once

#include "host.h"

/* What an outcome is besides 0 or a negative errno. */
enum { OUTCOME_PENDING = 1, OUTCOME_DIED = 2 };

enum filling { FILL_RANDOM, FILL_ZEROES, FILL_PATCHY };

struct order {
    enum disk_op op;
    unsigned flags;
    uint64_t offset, length; /* packed: only a zero, a trim or extents may reach into another island */
    enum filling fill;       /* write */
    bool is_one_segment;     /* read, write: otherwise it may have several */
    int *outcome;            /* optional */
    uint8_t *copy;           /* optional: receives what was read */
    struct event *then;      /* optional: is run from inside `done`, if the request parks */
};

void client_submit(struct host *host, struct order order);

/* Pins what is cached at the start of the range, lets it go after hold_ns, and returns its length. */
size_t client_pin(struct host *host, uint64_t offset, size_t length, uint64_t hold_ns);

void client_hold_writes(struct host *host, bool hold);

/* The disk has been closed, with all its requests and pins. */
void client_abandon(struct host *host);

/* Checks that pinned bytes are unchanged, and that no request has waited longer than a healthy disk could need. */
void client_check(struct host *host);
