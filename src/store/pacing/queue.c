/* The store queue, and how long an operation on it has waited for its store. */
#include "store/pacing/pacing.h"

#include "base/base.h"

void store_queue_init(struct store_queue *queue, void (*wake)(void *context), void *context)
{
    *queue = (struct store_queue){.wake = wake, .context = context};
    TAILQ_INIT(&queue->chosen);
    TAILQ_INIT(&queue->completed);
}

static void complete(struct store_io *io)
{
    struct store_queue *queue = CONTAINER_OF(io, struct queued_io, io)->queue;
    TAILQ_INSERT_TAIL(&queue->completed, io, link);
    queue->wake(queue->context);
}

void store_queue_send(struct store_queue *queue, struct queued_io *io, struct store *store, uint64_t now_ns)
{
    ASSERT(io->finish);
    io->io.done = complete;
    io->store = store;
    io->queue = queue;
    io->sent_ns = io->waiting_since_ns = now_ns;
    TAILQ_INSERT_TAIL(&queue->chosen, &io->io, link);
}

void store_queue_restart_clocks(struct store_queue *queue, uint64_t now_ns)
{
    for (struct store_io *io = TAILQ_FIRST(&queue->chosen); io; io = TAILQ_NEXT(io, link)) {
        struct queued_io *queued = CONTAINER_OF(io, struct queued_io, io);
        queued->sent_ns = queued->waiting_since_ns = now_ns;
    }
}

static struct queued_io *pop(struct store_io_queue *list)
{
    struct store_io *io = TAILQ_FIRST(list);
    if (!io)
        return NULL;
    TAILQ_REMOVE(list, io, link);
    return CONTAINER_OF(io, struct queued_io, io);
}

void store_queue_finish_completed(struct store_queue *queue, uint64_t now_ns)
{
    for (struct queued_io *io; (io = pop(&queue->completed));)
        io->finish(io, now_ns);
}

void store_queue_take_chosen(struct store_queue *queue, struct store_io_queue *batch)
{
    TAILQ_INIT(batch);
    TAILQ_CONCAT(batch, &queue->chosen, link);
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

static uint64_t waiting_since_ns(struct queued_io *io, uint64_t now_ns)
{
    if (store_pressure(io->store) != STORE_PRESSURE_NONE)
        io->waiting_since_ns = now_ns;
    return io->waiting_since_ns;
}

uint64_t queued_io_watch(struct queued_io *io, uint64_t timeout_ns, uint64_t now_ns)
{
    uint64_t overdue_ns = waiting_since_ns(io, now_ns) + timeout_ns;
    /*
     * A store does not announce its pressure. If it were asked only at the deadline, pressure that had ended a moment
     * before would go unseen, and all of that time would count.
     */
    return io->store->ops->pressure ? MIN(overdue_ns, now_ns + store_retry_period_ns(timeout_ns)) : overdue_ns;
}

struct queued_io *queued_io_longer_waiting(struct queued_io *one, struct queued_io *other, uint64_t now_ns)
{
    uint64_t other_ns = waiting_since_ns(other, now_ns);
    return one && waiting_since_ns(one, now_ns) <= other_ns ? one : other;
}
