#include "store/sync_io.h"

#include "base/base.h"

#include <errno.h>
#include <string.h>

/* A killed server's I/O usually ends within milliseconds. */
#define FENCE_TIMEOUT_NS (3 * SECOND_NS)

struct job_batch {
    struct store_driver *driver;
    size_t left;
    int error;
};

int store_await_fence(struct store *store, struct failure *failure)
{
    uint64_t deadline_ns = clock_now_ns() + FENCE_TIMEOUT_NS;
    int error = 0;
    while (store->ops->fence && (error = store->ops->fence(store)) && clock_now_ns() <= deadline_ns)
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

static int run_loop(struct store_driver *driver)
{
    loop_run(CONTAINER_OF(driver, struct loop_driver, driver)->loop);
    return 0;
}

static void stop_loop(struct store_driver *driver)
{
    loop_stop(CONTAINER_OF(driver, struct loop_driver, driver)->loop);
}

struct loop_driver loop_driver_of(struct loop *loop)
{
    return (struct loop_driver){{run_loop, stop_loop}, loop};
}

static void end_job(struct store_io *io)
{
    struct job_batch *batch = CONTAINER_OF(io, struct store_job, io)->batch;
    if (!batch->error)
        batch->error = io->error;
    if (!--batch->left)
        batch->driver->stop(batch->driver);
}

int store_run_jobs(struct store_driver *driver, struct store_job *jobs, size_t count)
{
    struct job_batch batch = {.driver = driver, .left = count};
    for (struct store_job *job = jobs; job < jobs + count; job++) {
        job->batch = &batch;
        job->segment = (struct iovec){job->buffer, job->io.length};
        job->io.segments = &job->segment;
        job->io.segment_count = job->buffer ? 1 : 0;
        job->io.done = end_job;
        store_submit(job->store, &job->io);
    }
    int error = 0;
    while (batch.left && !error)
        error = driver->run(driver);
    for (struct store_job *job = jobs; job < jobs + count; job++)
        job->batch = NULL;
    return error ? error : batch.error;
}

int store_run(struct store_driver *driver, struct store *store, enum store_op op, uint64_t offset, uint64_t length,
              void *buffer)
{
    uint64_t done = 0;
    int error;
    do {
        struct store_job job = {
            .store = store,
            .io = {.op = op,
                   .offset = offset + done,
                   .length = buffer ? MIN(length - done, store->max_io_bytes) : length},
            .buffer = buffer ? (char *)buffer + done : NULL,
        };
        error = store_run_jobs(driver, &job, 1);
        done += job.io.length;
    } while (!error && done < length);
    return error;
}
