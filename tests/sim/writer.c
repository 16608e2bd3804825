#include "writer.h"

#include "core/disk/state.h"

/* So few that writers often find their slot taken, as threads do that share a core. */
enum { CORES = 3 };

static void claim_slice(struct writer *writer)
{
    struct host *host = writer->host;
    enum step step = request_claim(host->disk, writer->request, &writer->claim, writer->slot);
    writer->has_ended = step == STEP_ENDED;
    writer->has_parked = step == STEP_PARKED;
    world_trace(host->world, "%s claims %u runs for the write at %ju", host->name, writer->claim.run_count,
                (uintmax_t)writer->request->offset);
    writer->claimed(writer);
}

static void pause_writer(struct writer *writer)
{
    struct world *world = writer->host->world;
    world_schedule(world, &writer->next_step, world->now_ns + random_between(world, 0, writer->host->step_ns));
}

static void take_step(struct event *event)
{
    struct writer *writer = CONTAINER_OF(event, struct writer, next_step);
    writer->host->world->activity++;
    if (writer->claim.slot) {
        claim_advance(&writer->host->disk->writers, &writer->claim);
    } else if (writer->has_ended) {
        writer->ended(writer);
        return;
    } else if (writer->has_parked) {
        writer_forget(writer);
        return;
    } else {
        claim_slice(writer);
    }
    pause_writer(writer);
}

bool writer_submit(struct writer *writer, struct host *host, struct disk_request *request)
{
    if (!request_may_claim(host->disk, request))
        return false;
    writer->host = host;
    writer->request = request;
    request->progress.resets = cache_resets(disk_cache(host->disk));
    writer->next_step.run = take_step;
    writer->slot = (unsigned)random_below(host->world, CORES);
    TAILQ_INSERT_TAIL(&host->writers, writer, link);
    claim_slice(writer);
    pause_writer(writer);
    return true;
}

void writer_forget(struct writer *writer)
{
    struct host *host = writer->host;
    if (!host)
        return;
    REQUIRE(host->world, !host->disk || !writer->claim.slot, "a write ended before its bytes were copied");
    world_schedule(host->world, &writer->next_step, NEVER_NS);
    TAILQ_REMOVE(&host->writers, writer, link);
    writer->host = NULL;
}

void writer_before_wait(struct disk_host *hooks, unsigned slot)
{
    struct host *host = CONTAINER_OF(hooks, struct host, hooks);
    struct writers *writers = &host->disk->writers;
    /* The simulator's own checks wait too, and they run outside any event, where the worker cannot die. */
    uint64_t writes_to_live = host->worker->arena_writes_to_live;
    host->worker->arena_writes_to_live = 0;
    for (struct writer *writer = TAILQ_FIRST(&host->writers); writer; writer = TAILQ_NEXT(writer, link))
        if (writer->claim.slot == &writers->slots[slot])
            claim_finish(writers, &writer->claim);
    host->worker->arena_writes_to_live = writes_to_live;
}
