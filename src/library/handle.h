/* What the two kinds of handle have in common. calls.c checks every argument before it comes here. */
#pragma once

#include "export/direct/direct.h"

#include <weir.h>

/* `read` and `change` defer cancellation themselves, so that a client's cached read does not pay for that. */
struct handle_ops {
    /* The range is inside the disk, and not empty. */
    int (*read)(struct weir_disk *handle, void *buffer, size_t length, uint64_t offset);
    /* A write, zero, trim, flush or sync. */
    int (*change)(struct weir_disk *handle, struct direct_request request, const void *bytes);
    /* Sets `of_disk`, and those of the public fields that describe the handle. */
    int (*get_stats)(struct weir_disk *handle, struct direct_stats *of_disk, struct weir_stats *stats);
    /* Frees all but the handle's own memory. */
    int (*close)(struct weir_disk *handle);
};

/* The first member of each kind's own structure. */
struct weir_disk {
    const struct handle_ops *ops;
    uint64_t size_bytes;
    size_t handle_bytes;
    bool read_only;
};

/* Returns zeroed memory for a handle, or NULL. The child of a fork finds it zeroed again, and so without `ops`. */
void *handle_allocate(size_t bytes, const struct handle_ops *ops);
void handle_free(struct weir_disk *handle);

/* A thread that was cancelled inside the library would leave a request or a lock behind. */
static inline int cancellation_defer(void)
{
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void cancellation_restore(int state)
{
    pthread_setcancelstate(state, NULL);
}
