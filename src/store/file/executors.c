/* The two ways to run a file's operations without blocking the loop: an io_uring, and a set of I/O threads. */
#include "base/base.h"
#include "store/file/internal.h"

#include <errno.h>
#include <liburing.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>

/* How long to wait before submitting again, after the kernel had no memory for a batch. */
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
    ASSERT(entry);
    io_uring_prep_rw(io->op == STORE_READ ? IORING_OP_READV : IORING_OP_WRITEV, entry, ring->target->fd, io->segments,
                     (unsigned)io->segment_count, io->offset);
    io_uring_sqe_set_data(entry, request);
    /* Without this flag the kernel would first try the transfer on this thread, and might block it. */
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
        /*
         * These errors come from the ring and not from the device, so they count as a transfer that stopped at 0
         * bytes.
         */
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

/* Ample for one system call, and small enough not to matter when all memory is locked. */
#define STACK_BYTES (128 * KIB)

struct file_threads {
    const struct file_target *target;
    struct loop *loop;
    struct loop_task *notice;

    pthread_mutex_t lock; /* guards the next four */
    pthread_cond_t wanted;
    struct file_requests waiting, finished;
    bool stopping;

    unsigned thread_count;
    pthread_t ids[];
};

static struct file_request *await_request(struct file_threads *threads)
{
    pthread_mutex_lock(&threads->lock);
    while (!threads->stopping && STAILQ_EMPTY(&threads->waiting))
        pthread_cond_wait(&threads->wanted, &threads->lock);
    struct file_request *request = threads->stopping ? NULL : file_requests_take(&threads->waiting);
    pthread_mutex_unlock(&threads->lock);
    return request;
}

static void *work(void *argument)
{
    struct file_threads *threads = argument;
    (void)pthread_setname_np(pthread_self(), "weir-file");
    for (struct file_request *request; (request = await_request(threads));) {
        request->error = request->io ? file_perform(threads->target, request->io, request->done_bytes)
                                     : file_extend(threads->target, request->grown_bytes);
        pthread_mutex_lock(&threads->lock);
        STAILQ_INSERT_TAIL(&threads->finished, request, link);
        pthread_mutex_unlock(&threads->lock);
        loop_post(threads->loop, threads->notice);
    }
    return NULL;
}

/*
 * Every thread starts now, because writing dirty memory out must never itself need memory. The threads block all
 * signals, and so leave them to the program's own threads.
 */
static int start_threads(struct file_threads *threads, unsigned count)
{
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_attr_setsigmask_np(&attributes, &all_signals);
    while (!error && threads->thread_count < count) {
        error = pthread_create(&threads->ids[threads->thread_count], &attributes, work, threads);
        threads->thread_count += !error;
    }
    pthread_attr_destroy(&attributes);
    return -error;
}

int file_threads_create(const struct file_target *target, unsigned thread_count, struct loop *loop,
                        struct loop_task *finished, struct file_threads **threads)
{
    struct file_threads *made = calloc(1, sizeof *made + thread_count * sizeof(pthread_t));
    if (!made)
        return -ENOMEM;
    made->target = target;
    made->loop = loop;
    made->notice = finished;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->wanted, NULL);
    STAILQ_INIT(&made->waiting);
    STAILQ_INIT(&made->finished);
    int error = start_threads(made, thread_count);
    if (error)
        file_threads_destroy(made);
    else
        *threads = made;
    return error;
}

void file_threads_submit(struct file_threads *threads, struct file_request *request)
{
    pthread_mutex_lock(&threads->lock);
    STAILQ_INSERT_TAIL(&threads->waiting, request, link);
    pthread_mutex_unlock(&threads->lock);
    pthread_cond_signal(&threads->wanted);
}

void file_threads_collect(struct file_threads *threads, struct file_requests *finished)
{
    pthread_mutex_lock(&threads->lock);
    STAILQ_CONCAT(finished, &threads->finished);
    pthread_mutex_unlock(&threads->lock);
}

void file_threads_destroy(struct file_threads *threads)
{
    if (!threads)
        return;
    pthread_mutex_lock(&threads->lock);
    threads->stopping = true;
    pthread_mutex_unlock(&threads->lock);
    pthread_cond_broadcast(&threads->wanted);
    for (unsigned i = 0; i < threads->thread_count; i++)
        pthread_join(threads->ids[i], NULL);
    pthread_cond_destroy(&threads->wanted);
    pthread_mutex_destroy(&threads->lock);
    free(threads);
}
