#include "export/nbd/request.h"

#include "base/base.h"
#include "export/nbd/bounds.h"
#include "export/nbd/wire.h"

#include <errno.h>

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
