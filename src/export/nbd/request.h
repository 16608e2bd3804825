/* A request as it came over the wire, and the one place that decides whether it is legal. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct nbd_request {
    uint64_t cookie, offset;
    uint32_t length;
    uint16_t type, flags;
};

/* What the handshake settled. */
struct nbd_terms {
    uint64_t size_bytes;
    bool read_only;
    bool structured; /* replies */
    bool allocation; /* the base:allocation context is selected */
};

enum { NBD_ALLOCATION_CONTEXT_ID = 1 };

/* Reads NBD_REQUEST_BYTES. Returns false if they are no request, after which the stream makes no sense. */
bool nbd_request_decode(const uint8_t *bytes, struct nbd_request *request);

/* Returns 0, or the negative errno to answer with. */
int nbd_request_validate(const struct nbd_request *request, const struct nbd_terms *terms);
