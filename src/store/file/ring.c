#include "store/file/ring.h"

#include "base/base.h"

#include <liburing.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* How long to leave a kernel that had no memory for a batch. */
#define RESEND_NS MILLISECOND_NS

struct file_ring {
    struct io_uring uring;
    const struct file_target *target;
    struct loop *loop;
    struct loop_watch *watch;
    struct loop_task send;
    struct loop_timer resend;
    unsigned in_kernel;
};

static void send_batch(struct loop_task *task)
{
    struct file_ring *ring = CONTAINER_OF(task, struct file_ring, send);
    int sent = io_uring_submit(&ring->uring);
    ring->in_kernel += (unsigned)MAX(sent, 0);
    if (io_uring_sq_ready(&ring->uring))
        loop_set_timer(ring->loop, &ring->resend, clock_now_ns() + RESEND_NS);
}

static void resend_batch(struct loop_timer *timer)
{
    send_batch(&CONTAINER_OF(timer, struct file_ring, resend)->send);
}

/* A sandbox may allow a ring to be made and still forbid its use. */
static bool is_usable(struct io_uring *uring)
{
    io_uring_prep_nop(io_uring_get_sqe(uring));
    struct io_uring_cqe *completion;
    if (io_uring_submit(uring) != 1 || io_uring_peek_cqe(uring, &completion) != 0)
        return false;
    io_uring_cqe_seen(uring, completion);
    return true;
}

struct file_ring *file_ring_create(const struct file_target *target, struct loop *loop, struct loop_watch *finished)
{
    struct file_ring *ring = malloc(sizeof *ring);
    if (!ring)
        return NULL;
    *ring = (struct file_ring){
        .target = target, .loop = loop, .watch = finished, .send.run = send_batch, .resend.expired = resend_batch};
    if (io_uring_queue_init(STORE_MAX_IN_FLIGHT, &ring->uring, 0) == 0) {
        finished->fd = ring->uring.ring_fd;
        if (is_usable(&ring->uring) && loop_add(loop, finished, EPOLLIN) == 0)
            return ring;
        io_uring_queue_exit(&ring->uring);
    }
    free(ring);
    return NULL;
}

void file_ring_submit(struct file_ring *ring, struct file_request *request)
{
    const struct store_io *io = request->io;
    /* There is an entry for every operation that may be in flight, so one is free. */
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);
    io_uring_prep_rw(io->op == STORE_READ ? IORING_OP_READV : IORING_OP_WRITEV, entry, ring->target->fd, io->segments,
                     (unsigned)io->segment_count, io->offset);
    io_uring_sqe_set_data(entry, request);
    /* Left alone, the kernel would try such a file on this thread first. */
    if (ring->target->may_block)
        io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
    loop_post(ring->loop, &ring->send);
}

void file_ring_collect(struct file_ring *ring, struct file_requests *finished)
{
    struct io_uring_cqe *completion;
    while (io_uring_peek_cqe(&ring->uring, &completion) == 0) {
        struct file_request *request = io_uring_cqe_get_data(completion);
        int result = completion->res;
        /* These say that the ring gave up, not the device: a transfer that stopped short at no bytes. */
        bool given_up = result == -EAGAIN || result == -EINTR || result == -ECANCELED;
        request->error = given_up ? 0 : MIN(result, 0);
        request->done_bytes = (uint64_t)MAX(result, 0);
        STAILQ_INSERT_TAIL(finished, request, link);
        io_uring_cqe_seen(&ring->uring, completion);
        ring->in_kernel--;
    }
}

void file_ring_destroy(struct file_ring *ring)
{
    if (!ring)
        return;
    loop_cancel(ring->loop, &ring->send);
    loop_set_timer(ring->loop, &ring->resend, NEVER_NS);
    loop_remove(ring->loop, ring->watch);
    /* Closing a ring does not wait, and the device would go on filling memory that is no longer ours. */
    while (ring->in_kernel) {
        struct io_uring_cqe *completion;
        if (io_uring_wait_cqe(&ring->uring, &completion) == 0) {
            io_uring_cqe_seen(&ring->uring, completion);
            ring->in_kernel--;
        }
    }
    io_uring_queue_exit(&ring->uring);
    free(ring);
}
