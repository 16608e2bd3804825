/* The packets of a link, in the machine's byte order, and what the files of this folder need from each other. */
#pragma once

#include "export/snapshot/snapshot.h"

#define LINK_MAGIC UINT64_C(0x314b4e4c52494557) /* "WEIRLNK1"; it changes with the protocol */

enum {
    /* With its header this fits in a socket's usual buffer. */
    LINK_DATA_BYTES = 128 * KIB,
    /* The reads and extents that one link may have under way. Each can take a buffer at the source. */
    LINK_WINDOW = 8,
};

enum packet_type {
    /* From the dependant. The source answers the last two with the same type and serial. */
    PACKET_WISH = 1, /* with any spill file */
    PACKET_SHARE,    /* with the source's end of another link */
    PACKET_READ,     /* the bytes follow the answer */
    PACKET_EXTENT,

    /* From the source. */
    PACKET_GRANT,   /* with the descriptors of a grant */
    PACKET_REFUSAL, /* a struct failure follows */
    PACKET_RESUME,  /* a new worker serves, and the last may have taken requests with it */
};

struct packet {
    uint64_t magic;
    uint32_t type;
    int32_t error;
    union {
        struct {
            uint64_t serial, offset, length;
            uint64_t extent_flags;
        };
        struct snapshot_wish wish;
        struct snapshot_grant grant;
    };
};

/* remote.c: opens the source, as it is now, as a store. With a spill file it also empties the snapshot's ring. */
struct remote_config {
    struct loop *loop;
    const char *name;
    struct snapshot *snapshot;
    int socket_fd, spill_fd; /* they stay the caller's */
};

int remote_open(const struct remote_config *config, struct store **store);
