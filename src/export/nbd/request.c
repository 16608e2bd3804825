/* The wire form of requests and of their replies, and the one place that decides whether a request is legal. */
#include "export/nbd/connection.h"

#include <errno.h>

/* ---- Requests ---- */

static const struct rule {
    uint16_t flags; /* besides FUA, which every command must tolerate */
    bool ranged, carries_data, modifies;
    int past_end_errno;
} rules[] = {
    [NBD_CMD_READ] = {.flags = NBD_CMD_FLAG_DF, .ranged = true, .carries_data = true, .past_end_errno = EINVAL},
    [NBD_CMD_WRITE] = {.ranged = true, .carries_data = true, .modifies = true, .past_end_errno = ENOSPC},
    [NBD_CMD_DISC] = {0},
    [NBD_CMD_FLUSH] = {0},
    [NBD_CMD_TRIM] = {.ranged = true, .modifies = true, .past_end_errno = EINVAL},
    [NBD_CMD_CACHE] = {.ranged = true, .past_end_errno = EINVAL},
    [NBD_CMD_WRITE_ZEROES] = {.flags = NBD_CMD_FLAG_NO_HOLE | NBD_CMD_FLAG_FAST_ZERO,
                              .ranged = true,
                              .modifies = true,
                              .past_end_errno = ENOSPC},
    [NBD_CMD_BLOCK_STATUS] = {.flags = NBD_CMD_FLAG_REQ_ONE, .ranged = true, .past_end_errno = EINVAL},
};

bool nbd_request_decode(const uint8_t *bytes, struct nbd_request *request)
{
    request->flags = wire_get16(bytes + 4);
    request->type = wire_get16(bytes + 6);
    request->cookie = wire_get64(bytes + 8);
    request->offset = wire_get64(bytes + 16);
    request->length = wire_get32(bytes + 24);
    return wire_get32(bytes) == NBD_REQUEST_MAGIC;
}

int nbd_request_validate(const struct nbd_request *request, const struct nbd_terms *terms)
{
    if (request->type >= COUNT_OF(rules))
        return -EINVAL;
    const struct rule *rule = &rules[request->type];
    if (request->flags & ~(rule->flags | NBD_CMD_FLAG_FUA))
        return -EINVAL;
    if ((request->flags & NBD_CMD_FLAG_DF) && !terms->structured)
        return -EINVAL;
    if (request->type == NBD_CMD_BLOCK_STATUS && !terms->allocation)
        return -EINVAL;
    if (rule->modifies && terms->read_only)
        return -EROFS;
    if (!rule->ranged)
        return request->offset || request->length ? -EINVAL : 0;
    if (request->length == 0 || (rule->carries_data && request->length > NBD_MAX_PAYLOAD_BYTES))
        return -EINVAL;
    if (request->offset > terms->size_bytes || request->length > terms->size_bytes - request->offset)
        return -rule->past_end_errno;
    return 0;
}

/* ---- Replies ---- */

static uint32_t wire_error(const struct nbd_request *request, int error)
{
    if (error == -EOPNOTSUPP && request->flags & NBD_CMD_FLAG_FAST_ZERO)
        return NBD_ENOTSUP;
    switch (-error) {
    case 0:
        return 0;
    case EPERM:
    case EROFS:
        return NBD_EPERM;
    case ENOMEM:
        return NBD_ENOMEM;
    case EINVAL:
        return NBD_EINVAL;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
        return NBD_ENOSPC;
    default: /* also a remote store's ESHUTDOWN, which would tell the client that this server is going away */
        return NBD_EIO;
    }
}

uint8_t *nbd_reply_put_simple(uint8_t *at, const struct nbd_request *request, int error)
{
    at = wire_put32(at, NBD_SIMPLE_REPLY_MAGIC);
    at = wire_put32(at, wire_error(request, error));
    return wire_put64(at, request->cookie);
}

static uint8_t *put_chunk(uint8_t *at, const struct nbd_request *request, uint16_t type, uint32_t length, bool last)
{
    at = wire_put32(at, NBD_CHUNK_MAGIC);
    at = wire_put16(at, last ? NBD_CHUNK_FLAG_DONE : 0);
    at = wire_put16(at, type);
    at = wire_put64(at, request->cookie);
    return wire_put32(at, length);
}

uint8_t *nbd_reply_put_data_chunk(uint8_t *at, const struct nbd_request *request, uint32_t start, uint32_t length)
{
    at = put_chunk(at, request, NBD_CHUNK_OFFSET_DATA, 8 + length, start + length == request->length);
    return wire_put64(at, request->offset + start);
}

static uint8_t *add_last_chunk(struct nbd_connection *connection, const struct nbd_request *request, uint16_t type,
                               uint32_t length)
{
    return put_chunk(nbd_output_text(connection, NBD_CHUNK_BYTES + length), request, type, length, true);
}

void nbd_reply_status(struct nbd_connection *connection, const struct nbd_request *request, int error)
{
    bool would_carry_data = request->type == NBD_CMD_READ || request->type == NBD_CMD_BLOCK_STATUS;
    if (connection->terms.structured && would_carry_data) {
        uint8_t *at = add_last_chunk(connection, request, NBD_CHUNK_ERROR, 4 + 2);
        at = wire_put32(at, wire_error(request, error));
        wire_put16(at, 0); /* the length of a message */
    } else {
        nbd_reply_put_simple(nbd_output_text(connection, NBD_SIMPLE_REPLY_BYTES), request, error);
    }
}

void nbd_reply_extents(struct nbd_connection *connection, const struct nbd_request *request,
                       const struct extent *extents, uint32_t count)
{
    uint8_t *at = add_last_chunk(connection, request, NBD_CHUNK_BLOCK_STATUS, 4 + 8 * count);
    at = wire_put32(at, NBD_ALLOCATION_CONTEXT_ID);
    for (uint32_t i = 0; i < count; i++) {
        at = wire_put32(at, (uint32_t)extents[i].length);
        at = wire_put32(at, extents[i].flags);
    }
}
