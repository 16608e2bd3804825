/* Direct reads and writes through io_uring. Private to the file store. */
#pragma once

#include "store/file/target.h"

struct file_ring;

/* NULL where io_uring is forbidden. `finished` is given its descriptor, and is ready when there is more to collect. */
struct file_ring *file_ring_create(const struct file_target *target, struct loop *loop, struct loop_watch *finished);

/* All the requests of one turn of the loop enter the kernel together. */
void file_ring_submit(struct file_ring *ring, struct file_request *request);

/* Appends the requests that have ended, with `error` and `done_bytes` set. They may have stopped short. */
void file_ring_collect(struct file_ring *ring, struct file_requests *finished);

/* Waits for the requests that the kernel has and forgets the rest. */
void file_ring_destroy(struct file_ring *ring);
