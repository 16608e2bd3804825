/* What the files of the file store share. */
#pragma once

#include "store/file/file.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What is remembered about a claimed file, in memory that the processes which open it in turn all share. */
struct file_memo {
    /* Set when the store is claimed. */
    uint64_t reader_id;   /* random, so that no other claim has it, in this process or in another container */
    uint64_t size_bytes;  /* the store keeps this size until its `grow`; 0 takes the file's length */
    bool needs_name;      /* flushes fail once the file has been deleted */
    bool keeps_allocated; /* the file was preallocated, and gets no holes */

    /* The first opener finds these by trial I/O. Later openers must not repeat that, as the file may hang by then. */
    bool known, zeroes_cheaply, may_block;
    uint32_t direct_alignment;
};

/*
 * An open file or device, and what it can do. Only its size changes, so any thread may use it. The *tail* is the
 * last page of a file whose length is no multiple of the block: O_DIRECT cannot serve it.
 */
struct file_target {
    int fd;
    /*
     * A second open file description, never O_DIRECT. It carries the tail, and is used to wait for buffered writes. The
     * kernel reports a write-back error once to each description, so waiting here hides no error from the next flush of
     * `fd`.
     */
    int cached_fd;
    _Atomic uint64_t size_bytes;
    _Atomic uint64_t direct_bytes; /* O_DIRECT serves this much from the start, and the page cache the rest */
    uint32_t block_bytes, page_bytes;
    uint64_t reader_id;
    bool read_only, device, direct;
    bool may_block;       /* the file system cannot start I/O without waiting, as FUSE and NFS cannot */
    bool offloads_zeroes; /* a device that zeroes without being sent the data */
    bool zeroes_cheaply;
    bool needs_name, keeps_allocated; /* as in struct file_memo */
};

struct file_request {
    struct store_io *io;  /* NULL for the request that makes the file longer */
    uint64_t grown_bytes; /* the length that such a request asks for */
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

/* See `permanent_error` in store.h. Does not block. */
int file_target_permanent_error(const struct file_target *target);

/* Whether this is a valid read or write that one O_DIRECT call can do. Does not block. */
bool file_is_direct_transfer(const struct file_target *target, const struct store_io *io);

/* Does any operation, from done_bytes on, and waits for it. Returns 0 or a negative errno. */
int file_perform(const struct file_target *target, struct store_io *io, uint64_t done_bytes);

/* Makes a file at least this long, durably, or checks that a device is. It waits, and returns as `grow` does. */
int file_extend(const struct file_target *target, uint64_t size_bytes);

/* A writer's claim locks the bytes before this one, and its fence may lock this one. No store is so long. */
#define FILE_FENCE_BYTE ((int64_t)1 << 62)

/* Tells whether the I/O that an earlier process sent has ended. See `fence` in store.h. */
int file_fence_try(const struct file_target *target);

/* What /proc and /sys know about files and devices. */

/* Reads the short text file at the formatted path, such as one in /sys, and drops its last newline. */
__attribute__((format(printf, 3, 4))) bool file_read_attribute(char *value, size_t room, const char *format, ...);

/* The length of a regular file or a block device, or a negative errno. Asks no server, so it does not block. */
int64_t file_length(int fd, bool device);

/* Direct reads and writes through io_uring. */

struct file_ring;

/*
 * Returns NULL where io_uring is forbidden. It sets the descriptor of `finished` and adds that to the loop, so that
 * `finished` is ready whenever there are requests to collect.
 */
struct file_ring *file_ring_create(const struct file_target *target, struct loop *loop, struct loop_watch *finished);

/* All the requests of one turn of the loop enter the kernel together. */
void file_ring_submit(struct file_ring *ring, struct file_request *request);

/* Appends the requests that have ended, with `error` and `done_bytes` set. They may have stopped short. */
void file_ring_collect(struct file_ring *ring, struct file_requests *finished);

/* Waits for the requests that the kernel has and forgets the rest. */
void file_ring_destroy(struct file_ring *ring);

/* Threads that make a store's blocking calls. */

struct file_threads;

/* `finished` is posted to the loop when there is something to collect. Returns 0 or a negative errno. */
int file_threads_create(const struct file_target *target, unsigned thread_count, struct loop *loop,
                        struct loop_task *finished, struct file_threads **threads);

void file_threads_submit(struct file_threads *threads, struct file_request *request);

/* Appends the requests that have ended, with `error` set. */
void file_threads_collect(struct file_threads *threads, struct file_requests *finished);

/* Waits for the calls under way and forgets the rest. */
void file_threads_destroy(struct file_threads *threads);
