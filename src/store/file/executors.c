/* The two ways to run a file's operations without blocking the loop: an io_uring, and a set of I/O threads. */
#include "base/base.h"
#include "store/file/internal.h"

#include <errno.h>
#include <liburing.h>
#include <pthread.h>
#include <signal.h>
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

/* Ample for one system call, and small enough not to matter when all memory is locked. */
#define STACK_BYTES (128 * KIB)

struct file_pool {
    const struct file_target *target;
    struct loop *loop;
    struct loop_task *notice;

    pthread_mutex_t lock; /* guards the next four */
    pthread_cond_t wanted;
    struct file_requests waiting, finished;
    bool stopping;

    unsigned thread_count;
    pthread_t threads[];
};

static struct file_request *await_request(struct file_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping && STAILQ_EMPTY(&pool->waiting))
        pthread_cond_wait(&pool->wanted, &pool->lock);
    struct file_request *request = pool->stopping ? NULL : file_requests_take(&pool->waiting);
    pthread_mutex_unlock(&pool->lock);
    return request;
}

static void *work(void *argument)
{
    struct file_pool *pool = argument;
    (void)pthread_setname_np(pthread_self(), "weir-file");
    for (struct file_request *request; (request = await_request(pool));) {
        request->error = file_perform(pool->target, request->io, request->done_bytes);
        pthread_mutex_lock(&pool->lock);
        STAILQ_INSERT_TAIL(&pool->finished, request, link);
        pthread_mutex_unlock(&pool->lock);
        loop_post(pool->loop, pool->notice);
    }
    return NULL;
}

/* All start now, since cleaning memory must never need any. They leave the program's signals to its own threads. */
static int start_threads(struct file_pool *pool, unsigned count)
{
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_attr_setsigmask_np(&attributes, &all_signals);
    while (!error && pool->thread_count < count) {
        error = pthread_create(&pool->threads[pool->thread_count], &attributes, work, pool);
        pool->thread_count += !error;
    }
    pthread_attr_destroy(&attributes);
    return -error;
}

int file_pool_create(const struct file_target *target, unsigned thread_count, struct loop *loop,
                     struct loop_task *finished, struct file_pool **pool)
{
    struct file_pool *made = calloc(1, sizeof *made + thread_count * sizeof(pthread_t));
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
        file_pool_destroy(made);
    else
        *pool = made;
    return error;
}

void file_pool_submit(struct file_pool *pool, struct file_request *request)
{
    pthread_mutex_lock(&pool->lock);
    STAILQ_INSERT_TAIL(&pool->waiting, request, link);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->wanted);
}

void file_pool_collect(struct file_pool *pool, struct file_requests *finished)
{
    pthread_mutex_lock(&pool->lock);
    STAILQ_CONCAT(finished, &pool->finished);
    pthread_mutex_unlock(&pool->lock);
}

void file_pool_destroy(struct file_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->wanted);
    for (unsigned i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wanted);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
