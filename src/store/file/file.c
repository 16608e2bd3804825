/*
 * The file store, which sends each operation one of two ways.
 *
 *   submit --+-- direct read or write --> ring -----+--------------> done
 *            |                                      | stopped short   ^
 *            +-- everything else ------> threads <--+                 |
 *                                           +-------------------------+
 *
 * The I/O threads are always there: io_uring has no call for extents, and would itself hand flushes and holes to a
 * thread.
 *
 * The kernel reports lost writes once, to whichever fdatasync comes first, and that may be a flush which was not asked
 * to cover them. So flushes run one at a time, and the failure of one is known before the next succeeds.
 */
#include "store/file/internal.h"

#include "base/base.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    THREADS_BESIDE_RING = 4, /* a slow flush and a slow trim still leave room for extents and the tail */
    THREADS_ALONE = 16,      /* the device's queue depth: more suits flash, but each has a stack */
};

struct file_store {
    struct store store;
    struct file_target target;
    struct loop *loop;
    struct file_ring *ring; /* or NULL */
    struct file_threads *threads;
    struct loop_watch ring_finished;
    struct loop_task threads_finished;

    bool flushing;
    struct file_requests waiting_flushes;
    struct flush_errors flush_errors;

    struct file_memo *memo;     /* or NULL */
    struct file_request growth; /* its grown_bytes are 0 unless the store is growing */
    bool has_extended;          /* that request has ended */

    struct file_requests spare;
    struct file_request requests[STORE_MAX_IN_FLIGHT];
    char name[];
};

static void start_next_flush(struct file_store *file)
{
    struct file_request *flush = file_requests_take(&file->waiting_flushes);
    file->flushing = flush != NULL;
    if (flush)
        file_threads_submit(file->threads, flush);
}

static void submit_flush(struct file_store *file, struct file_request *flush)
{
    STAILQ_INSERT_TAIL(&file->waiting_flushes, flush, link);
    if (!file->flushing)
        start_next_flush(file);
}

static void file_submit(struct store *store, struct store_io *io)
{
    struct file_store *file = CONTAINER_OF(store, struct file_store, store);
    struct file_request *request = file_requests_take(&file->spare);
    ASSERT(request && "more than STORE_MAX_IN_FLIGHT operations");
    *request = (struct file_request){.io = io};
    flush_errors_note_submission(&file->flush_errors, io);
    if (io->op == STORE_FLUSH)
        submit_flush(file, request);
    else if (file->ring && file_is_direct_transfer(&file->target, io))
        file_ring_submit(file->ring, request);
    else
        file_threads_submit(file->threads, request);
}

static void complete(struct file_store *file, struct file_request *request)
{
    if (request == &file->growth) {
        file->has_extended = true;
        return;
    }
    if (request->io->op == STORE_FLUSH)
        start_next_flush(file);
    STAILQ_INSERT_HEAD(&file->spare, request, link);
    flush_errors_complete(&file->flush_errors, request->io, request->error);
}

static void collect_from_threads(struct loop_task *task)
{
    struct file_store *file = CONTAINER_OF(task, struct file_store, threads_finished);
    struct file_requests finished = STAILQ_HEAD_INITIALIZER(finished);
    file_threads_collect(file->threads, &finished);
    for (struct file_request *request; (request = file_requests_take(&finished));)
        complete(file, request);
}

static void collect_from_ring(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct file_store *file = CONTAINER_OF(watch, struct file_store, ring_finished);
    struct file_requests ended = STAILQ_HEAD_INITIALIZER(ended);
    file_ring_collect(file->ring, &ended);
    for (struct file_request *request; (request = file_requests_take(&ended));) {
        if (request->error || request->done_bytes == request->io->length)
            complete(file, request);
        else
            file_threads_submit(file->threads, request);
    }
}

static void file_close(struct store *store)
{
    struct file_store *file = CONTAINER_OF(store, struct file_store, store);
    file_threads_destroy(file->threads);
    loop_cancel(file->loop, &file->threads_finished);
    file_ring_destroy(file->ring);
    file_target_close(&file->target);
    free(file);
}

static int file_fence(struct store *store)
{
    return file_fence_try(&CONTAINER_OF(store, struct file_store, store)->target);
}

static int file_grow(struct store *store, uint64_t size_bytes)
{
    struct file_store *file = CONTAINER_OF(store, struct file_store, store);
    if (!file->growth.grown_bytes) {
        file->growth.grown_bytes = size_bytes;
        file_threads_submit(file->threads, &file->growth);
    }
    if (!file->has_extended)
        return -EAGAIN;
    ASSERT(file->growth.grown_bytes == size_bytes);
    file->growth.grown_bytes = 0;
    file->has_extended = false;
    if (file->growth.error)
        return file->growth.error == -EAGAIN ? -EIO : file->growth.error;
    store->size_bytes = file->target.size_bytes = size_bytes;
    if (file->target.direct)
        file->target.direct_bytes = size_bytes;
    if (file->memo)
        file->memo->size_bytes = size_bytes;
    return 0;
}

static int file_permanent_error(const struct store *store)
{
    return file_target_permanent_error(&CONTAINER_OF(store, const struct file_store, store)->target);
}

static const struct store_ops file_ops = {.kind = "file",
                                          .submit = file_submit,
                                          .close = file_close,
                                          .fence = file_fence,
                                          .grow = file_grow,
                                          .permanent_error = file_permanent_error};

static const char *method_of(const struct file_store *file)
{
    if (file->ring)
        return "io_uring, direct";
    return file->target.direct ? "threads, direct" : "threads, buffered";
}

static int start(struct file_store *file, struct loop *loop)
{
    file->loop = loop;
    file->ring_finished.ready = collect_from_ring;
    file->threads_finished.run = collect_from_threads;
    STAILQ_INIT(&file->waiting_flushes);
    STAILQ_INIT(&file->spare);
    for (size_t i = 0; i < COUNT_OF(file->requests); i++)
        STAILQ_INSERT_TAIL(&file->spare, &file->requests[i], link);

    if (file->target.direct)
        file->ring = file_ring_create(&file->target, loop, &file->ring_finished);
    file->store = (struct store){
        .ops = &file_ops,
        .name = file->name,
        .method = method_of(file),
        .size_bytes = file->target.size_bytes,
        .block_bytes = file->target.block_bytes,
        .max_io_bytes = STORE_USUAL_MAX_IO_BYTES,
        .zeroes_cheaply = file->target.zeroes_cheaply,
    };
    return file_threads_create(&file->target, file->ring ? THREADS_BESIDE_RING : THREADS_ALONE, loop,
                               &file->threads_finished, &file->threads);
}

int file_open(const struct file_options *options, int claim_fd, struct loop *loop, struct store **store,
              struct failure *failure)
{
    size_t name_bytes = strlen(options->path) + 1;
    struct file_store *file = calloc(1, sizeof *file + name_bytes);
    if (!file)
        return fail(failure, ENOMEM, "cannot open %s: out of memory", options->path);
    memcpy(file->name, options->path, name_bytes);
    file->memo = options->memo;
    int error = file_target_open(&file->target, options, claim_fd, failure);
    if (error) {
        free(file);
        return error;
    }
    error = start(file, loop);
    if (error) {
        file_close(&file->store);
        return fail(failure, -error, "cannot start threads for %s: %s; raise the limit on processes", options->path,
                    strerror(-error));
    }
    *store = &file->store;
    return 0;
}
