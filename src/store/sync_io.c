/* Store operations that are waited for, and a source that is opened for those alone. */
#include "store/store.h"

#include "base/base.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A killed server's I/O usually ends within milliseconds. */
#define FENCE_TIMEOUT_NS (3 * SECOND_NS)

struct sync_batch {
    struct store_waiter *waiter;
    size_t left;
    int error;
};

struct sync_store {
    struct store_waiter waiter;
    const struct source *source;
    struct loop *loop;
    struct store *store; /* NULL once a wait has timed out */
    uint64_t timeout_ns;
    struct loop_timer deadline;
};

int store_await_fence(struct store *store, struct failure *failure)
{
    uint64_t deadline_ns = clock_now_ns() + FENCE_TIMEOUT_NS;
    int error = 0;
    while ((error = store_try_fence(store)) && clock_now_ns() <= deadline_ns)
        nanosleep(&(struct timespec){.tv_nsec = STORE_FENCE_PERIOD_NS}, NULL);
    if (error == -EAGAIN)
        return fail(failure, EBUSY,
                    "cannot open %s: an earlier server's I/O is still stuck in it, or another program holds a "
                    "flock on it; try again when that has ended",
                    store->name);
    if (error)
        return fail(failure, EIO,
                    "cannot lock %s, to see that earlier I/O has ended: %s; put it on a file system that has locks",
                    store->name, strerror(-error));
    return 0;
}

static int run_loop(struct store_waiter *waiter)
{
    loop_run(CONTAINER_OF(waiter, struct loop_waiter, waiter)->loop);
    return 0;
}

static void stop_loop(struct store_waiter *waiter)
{
    loop_stop(CONTAINER_OF(waiter, struct loop_waiter, waiter)->loop);
}

struct loop_waiter loop_waiter_of(struct loop *loop)
{
    return (struct loop_waiter){{run_loop, stop_loop}, loop};
}

static void end_one(struct store_io *io)
{
    struct sync_batch *batch = CONTAINER_OF(io, struct sync_io, io)->batch;
    if (!batch->error)
        batch->error = io->error;
    if (!--batch->left)
        batch->waiter->stop(batch->waiter);
}

int sync_io_run_batch(struct store_waiter *waiter, struct sync_io *ios, size_t count)
{
    ASSERT(count <= STORE_MAX_IN_FLIGHT);
    struct sync_batch batch = {.waiter = waiter, .left = count};
    for (struct sync_io *one = ios; one < ios + count; one++) {
        one->batch = &batch;
        one->segment = (struct iovec){one->buffer, one->io.length};
        one->io.segments = &one->segment;
        one->io.segment_count = one->buffer ? 1 : 0;
        one->io.done = end_one;
        store_submit(one->store, &one->io);
    }
    int error = 0;
    while (batch.left && !error)
        error = waiter->run(waiter);
    for (struct sync_io *one = ios; one < ios + count; one++)
        one->batch = NULL;
    return error ? error : batch.error;
}

int sync_io_run(struct store_waiter *waiter, struct store *store, enum store_op op, uint64_t offset, uint64_t length,
                void *buffer)
{
    uint64_t done = 0;
    int error;
    do {
        struct sync_io one = {
            .store = store,
            .io = {.op = op,
                   .offset = offset + done,
                   .length = buffer ? MIN(length - done, store->max_io_bytes) : length},
            .buffer = buffer ? (char *)buffer + done : NULL,
        };
        error = sync_io_run_batch(waiter, &one, 1);
        done += one.io.length;
    } while (!error && done < length);
    return error;
}

/* Only closing the store makes sure that it will not touch the caller's buffer later. */
static void give_up(struct loop_timer *timer)
{
    struct sync_store *sync = CONTAINER_OF(timer, struct sync_store, deadline);
    store_close(sync->store);
    sync->store = NULL;
    loop_stop(sync->loop);
}

static int run_until_deadline(struct store_waiter *waiter)
{
    struct sync_store *sync = CONTAINER_OF(waiter, struct sync_store, waiter);
    loop_set_timer(sync->loop, &sync->deadline, clock_now_ns() + sync->timeout_ns);
    loop_run(sync->loop);
    loop_set_timer(sync->loop, &sync->deadline, NEVER_NS);
    return sync->store ? 0 : -ETIMEDOUT;
}

static void stop_own_loop(struct store_waiter *waiter)
{
    loop_stop(CONTAINER_OF(waiter, struct sync_store, waiter)->loop);
}

int sync_store_open(const struct source *source, uint64_t timeout_ns, struct sync_store **sync, struct failure *failure)
{
    *sync = NULL;
    struct sync_store *made = malloc(sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    *made = (struct sync_store){.waiter = {run_until_deadline, stop_own_loop},
                                .source = source,
                                .timeout_ns = timeout_ns,
                                .deadline.expired = give_up};
    int error = loop_create(&made->loop);
    if (error)
        fail(failure, -error, "cannot open %s: %s", source->options.text, strerror(-error));
    else
        error = source_open(source, made->loop, &made->store, failure);
    if (error)
        sync_store_close(made);
    else
        *sync = made;
    return error;
}

void sync_store_close(struct sync_store *sync)
{
    if (!sync)
        return;
    if (sync->store)
        store_close(sync->store);
    loop_destroy(sync->loop);
    free(sync);
}

const struct source *sync_store_source(const struct sync_store *sync)
{
    return sync->source;
}

static int explain(const struct sync_store *sync, enum store_op op, int error, struct failure *failure)
{
    if (!error)
        return 0;
    return fail(failure, EIO, "cannot %s %s: %s; mend the store and try again",
                op == STORE_READ || op == STORE_EXTENT ? "read" : "write to", sync->source->options.text,
                store_error_text(error));
}

int sync_store_run(struct sync_store *sync, enum store_op op, uint64_t offset, uint64_t length, void *buffer,
                   struct failure *failure)
{
    ASSERT(sync->store);
    return explain(sync, op, sync_io_run(&sync->waiter, sync->store, op, offset, length, buffer), failure);
}

int sync_store_run_batch(struct sync_store *sync, struct sync_io *ios, size_t count, struct failure *failure)
{
    ASSERT(sync->store && count > 0);
    for (size_t i = 0; i < count; i++)
        ios[i].store = sync->store;
    return explain(sync, ios[0].io.op, sync_io_run_batch(&sync->waiter, ios, count), failure);
}

int sync_store_extent(struct sync_store *sync, uint64_t offset, uint64_t length, struct extent *extent,
                      struct failure *failure)
{
    ASSERT(sync->store);
    struct sync_io query = {.store = sync->store, .io = {.op = STORE_EXTENT, .offset = offset, .length = length}};
    int error = sync_io_run_batch(&sync->waiter, &query, 1);
    *extent = error ? (struct extent){0} : query.io.extent;
    return sync->store ? 0 : explain(sync, STORE_EXTENT, error, failure);
}
