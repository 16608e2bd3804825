/* An open file or device: what it can do, and the blocking calls that do it. Private to the file store. */
#pragma once

#include "store/file/file_inner.h"

#include <stddef.h>

/* Constant once open, so any thread may use it. */
struct file_target {
    int fd;
    /*
     * A second description, never O_DIRECT. It carries the tail, and waits for buffered writes. The kernel reports a
     * write-back error once to each description, so waiting here hides no error from the next flush of `fd`.
     */
    int cached_fd;
    uint64_t size_bytes;
    uint64_t direct_bytes; /* O_DIRECT serves this much from the start, and the page cache the rest */
    uint32_t block_bytes, page_bytes, server_id;
    bool read_only, device, direct;
    bool may_block;       /* the file system cannot start I/O without waiting, as FUSE and NFS cannot */
    bool offloads_zeroes; /* a device that zeroes without being sent the data */
    bool zeroes_cheaply;
    bool needs_name, keeps_allocated; /* as in struct file_memo */
};

struct file_request {
    struct store_io *io;
    uint64_t done_bytes;
    int error;
    STAILQ_ENTRY(file_request) link;
};

STAILQ_HEAD(file_requests, file_request);

static inline struct file_request *file_requests_take(struct file_requests *queue)
{
    struct file_request *request = STAILQ_FIRST(queue);
    if (request)
        STAILQ_REMOVE_HEAD(queue, link);
    return request;
}

int file_target_open(struct file_target *target, const struct file_options *options, int claim_fd,
                     struct failure *failure);
void file_target_close(struct file_target *target);

/* See `ruin` in store.h. Does not block. */
int file_target_permanent_error(const struct file_target *target);

/* Whether this is a valid read or write that one O_DIRECT call can do. Does not block. */
bool file_is_direct_transfer(const struct file_target *target, const struct store_io *io);

/* Does any operation, from done_bytes on, and waits for it. Returns 0 or a negative errno. */
int file_perform(const struct file_target *target, struct store_io *io, uint64_t done_bytes);
