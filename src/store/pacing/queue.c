#include "store/pacing/pacing.h"

#include "base/base.h"

void store_queue_init(struct store_queue *store_queue, void (*wake)(void *context), void *context)
{
    *store_queue = (struct store_queue){.wake = wake, .context = context};
    TAILQ_INIT(&store_queue->chosen);
    TAILQ_INIT(&store_queue->completed);
}

static void complete(struct store_io *io)
{
    struct store_queue *store_queue = CONTAINER_OF(io, struct queued_io, io)->store_queue;
    TAILQ_INSERT_TAIL(&store_queue->completed, io, link);
    store_queue->wake(store_queue->context);
}

void store_queue_send(struct store_queue *store_queue, struct queued_io *io, struct store *store, uint64_t now_ns)
{
    io->io.done = complete;
    io->store = store;
    io->store_queue = store_queue;
    io->sent_ns = now_ns;
    TAILQ_INSERT_TAIL(&store_queue->chosen, &io->io, link);
}

void store_queue_restart_clocks(struct store_queue *store_queue, uint64_t now_ns)
{
    for (struct store_io *io = TAILQ_FIRST(&store_queue->chosen); io; io = TAILQ_NEXT(io, link))
        CONTAINER_OF(io, struct queued_io, io)->sent_ns = now_ns;
}

static struct queued_io *pop(struct store_io_queue *queue)
{
    struct store_io *io = TAILQ_FIRST(queue);
    if (!io)
        return NULL;
    TAILQ_REMOVE(queue, io, link);
    return CONTAINER_OF(io, struct queued_io, io);
}

void store_queue_finish_completed(struct store_queue *store_queue, uint64_t now_ns)
{
    for (struct queued_io *io; (io = pop(&store_queue->completed));)
        io->finish(io, now_ns);
}

void store_queue_take_chosen(struct store_queue *store_queue, struct store_io_queue *batch)
{
    TAILQ_INIT(batch);
    TAILQ_CONCAT(batch, &store_queue->chosen, link);
}

void store_queue_submit(struct store_io_queue *batch)
{
    for (struct queued_io *io; (io = pop(batch));) {
        io->io.error = io->prepare ? io->prepare(io) : 0;
        if (io->io.error)
            complete(&io->io);
        else
            store_submit(io->store, &io->io);
    }
}
