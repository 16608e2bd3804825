#include "store/pacing/queue.h"

#include "base/base.h"

void port_init(struct port *port, void (*wake)(void *context), void *context)
{
    *port = (struct port){.wake = wake, .context = context};
    TAILQ_INIT(&port->chosen);
    TAILQ_INIT(&port->completed);
}

static void complete(struct store_io *io)
{
    struct port *port = CONTAINER_OF(io, struct port_io, io)->port;
    TAILQ_INSERT_TAIL(&port->completed, io, link);
    port->wake(port->context);
}

void port_send(struct port *port, struct port_io *io, struct store *store, uint64_t now_ns)
{
    io->io.done = complete;
    io->store = store;
    io->port = port;
    io->sent_ns = now_ns;
    TAILQ_INSERT_TAIL(&port->chosen, &io->io, link);
}

void port_restart_clocks(struct port *port, uint64_t now_ns)
{
    for (struct store_io *io = TAILQ_FIRST(&port->chosen); io; io = TAILQ_NEXT(io, link))
        CONTAINER_OF(io, struct port_io, io)->sent_ns = now_ns;
}

static struct port_io *pop(struct store_io_queue *queue)
{
    struct store_io *io = TAILQ_FIRST(queue);
    if (!io)
        return NULL;
    TAILQ_REMOVE(queue, io, link);
    return CONTAINER_OF(io, struct port_io, io);
}

void port_finish_completed(struct port *port, uint64_t now_ns)
{
    for (struct port_io *io; (io = pop(&port->completed));)
        io->finish(io, now_ns);
}

void port_take_chosen(struct port *port, struct store_io_queue *batch)
{
    TAILQ_INIT(batch);
    TAILQ_CONCAT(batch, &port->chosen, link);
}

void port_submit(struct store_io_queue *batch)
{
    for (struct port_io *io; (io = pop(batch));) {
        io->io.error = io->prepare ? io->prepare(io) : 0;
        if (io->io.error)
            complete(&io->io);
        else
            store_submit(io->store, &io->io);
    }
}
