/*
 * The protocol between libweir and a disk, and its server. They talk on the Unix socket NAME.direct in the run folder.
 *
 * The server greets each connection and passes it two descriptors: its *mailbox*, a sealed memfd that is the
 * connection's alone, and the disk's arena, read-only. The client then sends one request at a time and awaits its
 * reply. Data lies in the mailbox, so every message has a fixed size. Numbers are in the machine's byte order.
 *
 * None of this depends on the arena's format, so a client that cannot read the arena can still use the socket.
 */
#pragma once

#include "base/base.h"
#include "core/arena/arena.h"
#include "core/disk/disk.h"

#define DIRECT_SUFFIX ".direct"
#define DIRECT_MAGIC UINT64_C(0x5249445f52494557) /* "WEIR_DIR" */

enum {
    DIRECT_PROTOCOL = 1,
    /* A larger mailbox would save round trips on long writes, but the server may hold one for every connection. */
    DIRECT_DATA_BYTES = 128 * KIB,
    DIRECT_REFERENCES_BYTES = 64 * KIB, /* whole pages on any kernel */
};

/*
 * The descriptors of a greeting. A server with no arena to give sends the mailbox alone.
 *
 * An arena has room for any later budget, so it may not fit a client whose address space is limited. Version 0.1 of
 * libweir fails if it cannot map the whole of the second descriptor, but uses the socket if that is no arena. So such a
 * client gets its mailbox twice, and the arena in the third place, where only later versions look.
 */
enum { DIRECT_MAILBOX_FD, DIRECT_ARENA_FD, DIRECT_LIMITED_ARENA_FD, DIRECT_FDS };

enum { DIRECT_READ_ONLY = 1, DIRECT_EVICTS = 2 };

struct direct_greeting {
    uint64_t magic;
    uint32_t protocol;
    int32_t error; /* a negative errno if the client is turned away */
    uint64_t size_bytes;
    uint64_t identity; /* the same under every worker of a disk, and different for the next disk of that name */
    uint64_t flags;
};

enum direct_op {
    DIRECT_READ = 1,
    DIRECT_WRITE,
    DIRECT_ZERO,
    DIRECT_TRIM,
    DIRECT_FLUSH,
    DIRECT_SYNC,
    DIRECT_STATS,
    DIRECT_WATCH, /* the client reads the arena, and reports its use in this connection's mailbox */
};

struct direct_request {
    uint64_t op, offset, length;
};

struct direct_reply {
    int64_t error;
};

struct direct_stats {
    uint64_t memory_bytes, resident_bytes, dirty_bytes, in_flight_bytes, oldest_dirty_ns;
    uint64_t hit_bytes, miss_bytes, written_bytes;
};

struct direct_mailbox {
    union {
        struct reference_map references;
        char reference_pages[DIRECT_REFERENCES_BYTES];
    };
    union {
        char data[DIRECT_DATA_BYTES];
        struct direct_stats stats;
    };
};

_Static_assert(offsetof(struct direct_mailbox, data) == DIRECT_REFERENCES_BYTES, "the reference map must fit");

/* For the requests from DIRECT_READ to DIRECT_SYNC. */
enum disk_op direct_disk_op(enum direct_op op);

struct direct_stats direct_stats_of(struct disk *disk);

/* Serves the clients of one disk. */
struct direct_server;

/* The server listens on its own duplicate of the socket. The rest stays the caller's, and outlives the server. */
struct direct_server_config {
    struct disk *disk;
    int arena_fd, listening_fd;
    bool evicts;               /* the disk has a store, so it needs to know which pages its clients read */
    struct loop *const *loops; /* they may be running; the first also accepts clients */
    unsigned loop_count;
};

int direct_server_create(const struct direct_server_config *config, struct direct_server **server,
                         struct failure *failure);

/* From any thread. */
unsigned direct_server_connection_count(const struct direct_server *server);

/* From any thread, once. Stops listening, and hangs up on each client after answering what it has already sent. */
void direct_server_withdraw(struct direct_server *server);

/* From any thread: whether it is withdrawn, and nothing on any loop or in the disk refers to it any more. */
bool direct_server_is_idle(const struct direct_server *server);

/* Call it once the server is idle, or the loops and the disk thread have stopped for good, and before loop_destroy. */
void direct_server_destroy(struct direct_server *server);
