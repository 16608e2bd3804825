/*
 * A client's connections to its server. Each carries one request at a time, so a call has one to itself and a slow call
 * delays no other. They are opened as threads need them, and again after the server's worker has restarted.
 */
#pragma once

#include "export/direct/direct.h"
#include "runtime/run_folder/run_folder.h"

/* Calls beyond this many at once wait for a turn. */
enum { CONNECTIONS_MAX = 16 };

struct connection {
    int fd;
    struct direct_mailbox *mailbox; /* NULL while it is not connected */
    bool is_busy;
};

struct connections {
    struct run_path path;
    struct direct_greeting greeting; /* that of the first connection */
    atomic_bool has_stopped;

    pthread_mutex_t lock;
    pthread_cond_t turn;
    unsigned limit; /* lowered for a while when no more can be opened */
    uint64_t limited_until_ns;
    struct connection all[CONNECTIONS_MAX];
};

/* `connections` is zeroed. The arena's descriptor is the caller's to close; it is -1 if the server gave none. */
int connections_open(struct connections *connections, const char *disk_name, int *arena_fd);

/* Call it even if connections_open failed. */
void connections_close(struct connections *connections);

struct connection_call {
    struct direct_request request;
    const void *from; /* optional: request.length bytes for the mailbox's data */
    void *to;         /* optional: gets as many from there */
    /* Optional: the reference map of the connection that answers is mapped here, in place of what was. */
    struct reference_map *references;
};

/* Returns the server's answer. If the worker dies first, the request is sent again to its successor. */
int connections_call(struct connections *connections, const struct connection_call *call);
