#include "timed_store.h"

#include <errno.h>

static void complete(struct event *event)
{
    struct timed_operation *operation = CONTAINER_OF(event, struct timed_operation, event);
    struct timed_store *timed = operation->store;
    struct store_io *io = operation->io;
    unsigned period = timed->model.starved_flush_period;
    if (io->op == STORE_FLUSH && period && timed->counts.flushes % period == period - 1 && timed->writing_bytes) {
        world_schedule(timed->world, event, timed->world->now_ns + timed->model.latency_ns / 8);
        return;
    }
    timed->counts.flushes += io->op == STORE_FLUSH;
    if (io->op == STORE_WRITE)
        timed->writing_bytes -= io->length;
    timed->counts.extent_queries += io->op == STORE_EXTENT;
    io->extent = (struct extent){io->length, EXTENT_HOLE | EXTENT_ZERO};
    timed->counts.drains += io->drain;
    io->error = io->drain ? timed->drain_error : 0;
    if ((io->op == STORE_WRITE || io->keep_allocated) && timed->is_full)
        io->error = -ENOSPC;
    if (io->op == STORE_ZERO && timed->model.refuses_zeroes)
        io->error = -EOPNOTSUPP;
    io->done(io);
}

static void count(struct timed_store *timed, const struct store_io *io)
{
    if (io->op == STORE_READ) {
        timed->counts.reads++;
        timed->counts.read_bytes += io->length;
        return;
    }
    timed->counts.writes++;
    timed->counts.written_bytes += io->length;
    timed->counts.backward_writes += io->offset < timed->write_end;
    timed->write_end = io->offset + io->length;
    timed->writing_bytes += io->length;
}

/* How long a read or a write holds the store, at the cost of any burst credit. */
static uint64_t occupy(struct timed_store *timed, const struct store_io *io)
{
    const struct store_timing *model = &timed->model;
    bool has_credit = timed->credit_spent_ns < model->burst_ns;
    uint64_t bytes_per_second =
        has_credit && model->burst_bytes_per_second ? model->burst_bytes_per_second : model->bytes_per_second;
    uint64_t requests_per_second =
        has_credit && model->burst_requests_per_second ? model->burst_requests_per_second : model->requests_per_second;
    uint64_t busy_ns = io->length * SECOND_NS / bytes_per_second;
    if (requests_per_second)
        busy_ns = MAX(busy_ns, SECOND_NS / requests_per_second);
    busy_ns += model->command_ns + (io->offset == timed->head ? 0 : model->seek_ns);
    timed->credit_spent_ns += busy_ns;
    return busy_ns;
}

static void submit(struct store *store, struct store_io *io)
{
    struct timed_store *timed = CONTAINER_OF(store, struct timed_store, store);
    const struct store_timing *model = &timed->model;
    uint64_t transferred_ns = timed->world->now_ns;
    if (io->op == STORE_READ || io->op == STORE_WRITE) {
        count(timed, io);
        transferred_ns = MAX(transferred_ns, timed->busy_until_ns) + occupy(timed, io);
        timed->busy_until_ns = transferred_ns;
        timed->head = io->offset + io->length;
    }
    if ((io->op == STORE_ZERO || io->op == STORE_TRIM) && model->zero_bytes_per_second) {
        transferred_ns =
            MAX(transferred_ns, timed->busy_until_ns) + transfer_ns(io->length, model->zero_bytes_per_second);
        timed->busy_until_ns = transferred_ns;
    }
    struct timed_operation *operation = timed->operations;
    while (operation->event.armed)
        REQUIRE(timed->world, ++operation < timed->operations + STORE_MAX_IN_FLIGHT, "too many operations in flight");
    *operation = (struct timed_operation){.event.run = complete, .store = timed, .io = io};
    uint64_t latency_ns = model->latency_ns + random_between(timed->world, 0, model->jitter_ns);
    world_schedule(timed->world, &operation->event, transferred_ns + latency_ns);
}

static void abandon(struct store *store)
{
    struct timed_store *timed = CONTAINER_OF(store, struct timed_store, store);
    for (size_t at = 0; at < COUNT_OF(timed->operations); at++)
        world_schedule(timed->world, &timed->operations[at].event, NEVER_NS);
}

void timed_store_init(struct timed_store *timed, struct world *world, struct store_timing model, uint64_t size_bytes)
{
    static const struct store_ops ops = {.submit = submit, .close = abandon};
    *timed = (struct timed_store){
        .store = {&ops, model.name, "simulated", size_bytes, .block_bytes = 512,
                  .max_io_bytes = STORE_USUAL_MAX_IO_BYTES,
                  .zeroes_cheaply = !model.zero_bytes_per_second && !model.refuses_zeroes},
        .world = world,
        .model = model,
    };
}
