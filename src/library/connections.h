/*
 * A client's connections to its server. Each carries one request at a time, so a call has one to itself and a slow call
 * delays no other. They are opened as threads need them, and again after the server's worker has restarted.
 */
#pragma once

#include "export/direct/direct.h"
#include "runtime/run_folder/run_folder.h"

/* Calls beyond this many at once wait for a turn. */
enum { CHANNELS_MAX = 16 };

struct channel {
    int fd;
    struct direct_mailbox *mailbox; /* NULL while it is not connected */
    bool is_busy;
};

struct channels {
    struct run_path path;
    struct direct_greeting greeting; /* the first one */
    atomic_bool has_stopped;

    pthread_mutex_t lock;
    pthread_cond_t turn;
    unsigned limit; /* lowered for a while when no more can be opened */
    uint64_t limited_until_ns;
    struct channel all[CHANNELS_MAX];
};

/* `channels` is zeroed. The arena's descriptor is the caller's to close; it is -1 if the server gave none. */
int channels_open(struct channels *channels, const char *disk_name, int *arena_fd);

/* Also after channels_open has failed. */
void channels_close(struct channels *channels);

struct channel_call {
    struct direct_request request;
    const void *from; /* optional: request.length bytes for the mailbox's data */
    void *to;         /* optional: gets as many from there */
    /* Optional: the reference map of the connection that answers is mapped here, in place of what was. */
    struct reference_map *references;
};

/* Returns the server's answer. If the worker dies first, the request is sent again to its successor. */
int channels_call(struct channels *channels, const struct channel_call *call);
