/* What the files of the file store share. */
#pragma once

#include "store/file/file.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An open file or device: what it can do, and the blocking calls that do it. Private to the file store. */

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

/* Tells when the I/O that an earlier process sent to a file or a device has ended. Private to the file store. */

/* A writer's claim locks the bytes before this one, and its fence may lock this one. No store is so long. */
#define FILE_FENCE_BYTE ((int64_t)1 << 62)

/* See `fence` in store.h. */
int file_fence_try(const struct file_target *target);

/* What /proc and /sys know about files and devices. Private to the file store. */

struct descriptor_path {
    char text[32];
};

/* A path that opens the very file behind a descriptor, whatever has become of its name. */
struct descriptor_path file_descriptor_path(int fd);

/* Reads the attribute at the formatted path, less its last newline. */
__attribute__((format(printf, 3, 4))) bool file_read_attribute(char *value, size_t room, const char *format, ...);

/* Whether the file goes when its last descriptor closes. Asks no server, so it does not block. */
bool file_is_deleted(int fd);

/* The length of a regular file or a block device, or a negative errno. Asks no server, so it does not block. */
int64_t file_length(int fd, bool device);

/* Direct reads and writes through io_uring. Private to the file store. */

struct file_ring;

/* NULL where io_uring is forbidden. `finished` is given its descriptor, and is ready when there is more to collect. */
struct file_ring *file_ring_create(const struct file_target *target, struct loop *loop, struct loop_watch *finished);

/* All the requests of one turn of the loop enter the kernel together. */
void file_ring_submit(struct file_ring *ring, struct file_request *request);

/* Appends the requests that have ended, with `error` and `done_bytes` set. They may have stopped short. */
void file_ring_collect(struct file_ring *ring, struct file_requests *finished);

/* Waits for the requests that the kernel has and forgets the rest. */
void file_ring_destroy(struct file_ring *ring);

/* Threads that make a store's blocking calls. Private to the file store. */

struct file_pool;

/* `finished` is posted to the loop when there is something to collect. Returns 0 or a negative errno. */
int file_pool_create(const struct file_target *target, unsigned thread_count, struct loop *loop,
                     struct loop_task *finished, struct file_pool **pool);

void file_pool_submit(struct file_pool *pool, struct file_request *request);

/* Appends the requests that have ended, with `error` set. */
void file_pool_collect(struct file_pool *pool, struct file_requests *finished);

/* Waits for the calls under way and forgets the rest. */
void file_pool_destroy(struct file_pool *pool);
