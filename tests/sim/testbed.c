#include "testbed.h"

#include "core/cache/cache.h"
#include "core/writeback/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The disk thread takes up to this long to wake. */
#define POLL_LAG_NS (50 * MICROSECOND_NS)
#define SHARED_WRITE_BYTES (128 * KIB)

/* The linker's wrapper below is given only a pacer, which may be a journal's. There is one testbed at a time. */
static struct testbed *current_bed;

static void failed(const char *text)
{
    fprintf(stderr, "%s\n", text);
}

static uint64_t now_ns(struct disk_host *hooks)
{
    return CONTAINER_OF(hooks, struct bed_disk, hooks)->bed->world.now_ns;
}

static void poll_by(struct bed_disk *disk, uint64_t due_ns)
{
    struct world *world = &disk->bed->world;
    if (due_ns == NEVER_NS)
        return;
    due_ns = MAX(due_ns, world->now_ns) + random_between(world, 1, POLL_LAG_NS);
    if (!disk->poll.armed || due_ns < disk->poll.due_ns)
        world_schedule(world, &disk->poll, due_ns);
}

/* Room in a shared window is anybody's, so all hear of it, and whoever wakes first takes it. */
static void wake(struct disk_host *hooks)
{
    struct bed_disk *disk = CONTAINER_OF(hooks, struct bed_disk, hooks);
    for (struct bed_disk *each = disk->bed->disks; each < disk->bed->disks + disk->bed->disk_count; each++)
        if (each == disk || disk->bed->shared_window_bytes)
            poll_by(each, 0);
}

static void run_poll(struct event *event)
{
    struct bed_disk *disk = CONTAINER_OF(event, struct bed_disk, poll);
    poll_by(disk, disk_poll(disk->disk));
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names. */
uint64_t __real_pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns);

uint64_t __wrap_pacer_admit_bytes(struct pacer *pacer, uint64_t now_ns)
{
    struct testbed *bed = current_bed;
    if (!bed->shared_window_bytes)
        return __real_pacer_admit_bytes(pacer, now_ns);
    struct store *store = CONTAINER_OF(pacer, struct pipeline, pacer)->store;
    uint64_t in_flight_bytes = pacer->in_flight_bytes;
    for (struct bed_disk *disk = bed->disks; disk < bed->disks + bed->disk_count; disk++)
        for (struct timed_store *other = disk->stores; other < disk->stores + TESTBED_STORES; other++)
            in_flight_bytes += &other->store == store ? 0 : other->writing_bytes;
    return in_flight_bytes < bed->shared_window_bytes ? SHARED_WRITE_BYTES : 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

struct testbed *testbed_create(uint64_t memory_bytes, unsigned disk_count, uint64_t seed)
{
    struct testbed *bed = current_bed = allocate(sizeof *bed);
    world_init(&bed->world, seed, failed);
    bed->memory_bytes = memory_bytes;
    bed->budget = budget_create(memory_bytes, disk_count);
    REQUIRE(&bed->world, bed->budget, "out of memory");
    bed->buffer = (struct iovec){memset(allocate(MIB), 0xa5, MIB), MIB};
    return bed;
}

void testbed_destroy(struct testbed *bed)
{
    for (struct bed_disk *disk = bed->disks; disk < bed->disks + bed->disk_count; disk++) {
        const char *broken = disk_check(disk->disk);
        REQUIRE(&bed->world, !broken, "broken rule: %s", broken);
        disk_close(disk->disk);
        close(disk->arena_fd);
    }
    budget_destroy(bed->budget);
    free(bed->buffer.iov_base);
    free(bed);
}

struct bed_disk *testbed_add_disk(struct testbed *bed, struct store_timing model, struct disk_config config)
{
    struct bed_disk *disk = &bed->disks[bed->disk_count++];
    disk->hooks = (struct disk_host){.now_ns = now_ns, .wake = wake};
    disk->bed = bed;
    disk->poll.run = run_poll;
    config.store_count = config.stripe_bytes ? TESTBED_STORES : 1;
    for (unsigned member = 0; member < config.store_count; member++) {
        timed_store_init(&disk->stores[member], &bed->world, model, TESTBED_STORE_BYTES);
        config.stores[member] = &disk->stores[member].store;
    }
    struct failure failure;
    disk->arena_fd = disk_create_arena("bed", config.store_count * TESTBED_STORE_BYTES, bed->memory_bytes, &failure);
    config.host = &disk->hooks;
    config.budget = bed->budget;
    config.arena_fd = disk->arena_fd;
    config.delay_ns = config.delay_ns ? config.delay_ns : TESTBED_DELAY_NS;
    if (config.policy.orders_writes) {
        timed_store_init(&disk->journal, &bed->world, NVME_DISK, GIB);
        config.journal = &disk->journal.store;
    }
    config.store_timeout_ns = 30 * SECOND_NS;
    REQUIRE(&bed->world, disk->arena_fd >= 0 && !disk_open(&config, &disk->disk, &failure), "%s", failure.text);
    poll_by(disk, 0);
    return disk;
}

void testbed_run_for(struct testbed *bed, uint64_t duration_ns)
{
    uint64_t end_ns = bed->world.now_ns + duration_ns;
    for (struct event *event; (event = world_advance(&bed->world, end_ns));)
        event->run(event);
    bed->world.now_ns = end_ns;
}

void testbed_step(struct testbed *bed)
{
    struct event *event = world_advance(&bed->world, NEVER_NS);
    REQUIRE(&bed->world, event, "a request waits for nothing");
    event->run(event);
}

static void mark_done(struct disk_request *request)
{
    request->done = NULL;
}

uint64_t testbed_perform(struct bed_disk *disk, enum disk_op op, uint64_t offset, uint64_t length)
{
    struct testbed *bed = disk->bed;
    uint64_t began_ns = bed->world.now_ns;
    struct disk_request request = {op, .offset = offset, .length = length, .segments = &bed->buffer, .done = mark_done};
    if (!disk_submit(disk->disk, &request))
        while (request.done)
            testbed_step(bed);
    REQUIRE(&bed->world, !request.error, "a request failed with %d", request.error);
    /* A read of zeroes must not make later writes into holes. */
    *(char *)bed->buffer.iov_base = 1;
    return bed->world.now_ns - began_ns;
}

struct disk_stats testbed_stats(const struct bed_disk *disk)
{
    struct disk_stats stats;
    disk_get_stats(disk->disk, &stats);
    return stats;
}
