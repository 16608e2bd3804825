#include "store/file/pool.h"

#include "base/base.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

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
