/*
 * Runs a real queue on guest memory that the input fills. Each region is an allocation of its own, so that the
 * sanitizer sees any step outside one.
 *
 * The first byte says how the queue is set up; then come the in-flight log, the ring and the rest of the memory.
 */
#include "base/base.h"
#include "export/vhost/queue.h"
#include "world.h"

#include <stdlib.h>
#include <string.h>

enum { EVENT_INDEX = 1, HAS_LOG = 2, HELD_WRITES = 4, READ_ONLY = 8, WRITE_THROUGH = 16 };

enum {
    RING_SIZE = 8,
    LOG_BYTES = sizeof(struct vhost_log) + RING_SIZE * sizeof((struct vhost_log *)0)->heads[0],
    TURNS = 4,
};

static const struct vhost_ring_addresses addresses = {.descriptors = 0, .available = 128, .used = 160};

/* Two that touch, then a gap, and one that ends at the last address that a region may have. */
static const struct vhost_region_description regions[] = {
    {.guest_address = 0, .size = 777},
    {.guest_address = 777, .size = 8192, .front_end_address = 1 << 20},
    {.guest_address = UINT64_MAX - 1024, .size = 1024, .front_end_address = 2 << 20},
};

struct input {
    const uint8_t *bytes;
    size_t length;
};

static void *allocate_from(struct input *input, size_t size)
{
    void *memory = calloc(1, size);
    require(memory, "out of memory");
    size_t length = MIN(size, input->length);
    memcpy(memory, input->bytes, length);
    *input = (struct input){input->bytes + length, input->length - length};
    return memory;
}

static void ignore(struct loop_task *task)
{
    (void)task;
}

static void run_queue(struct world *world, struct vhost_queue *queue, bool holds_writes)
{
    require(vhost_queue_start(queue, -1) == 0, "out of memory");
    disk_hold_writes(world->disk, holds_writes);
    vhost_queue_serve(queue);
    for (int i = 0; i < TURNS; i++)
        world_turn(world);
    vhost_queue_drain(queue);
    disk_hold_writes(world->disk, false);
    /* A queue that is stuck shows as libFuzzer's timeout. */
    while (!vhost_queue_drain(queue))
        world_turn(world);
    require(queue->busy_count == 0 && queue->ring.next_used == queue->ring.published_used, "an answer was left behind");
    vhost_queue_stop(queue);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    if (length == 0)
        return 0;
    unsigned manner = bytes[0];
    struct input input = {bytes + 1, length - 1};
    struct world world;
    world_open(&world, manner & READ_ONLY);

    struct vhost_log *log = allocate_from(&input, LOG_BYTES);
    struct vhost_shared shared = {.control_loop = world.loop, .attention.run = ignore};
    vhost_block_init(&shared.block, world.disk, "a-name-longer-than-a-serial", 512);
    shared.block.write_through = manner & WRITE_THROUGH;
    shared.memory.slots_used = COUNT_OF(regions);
    char *contents[COUNT_OF(regions)];
    for (size_t i = 0; i < COUNT_OF(regions); i++) {
        shared.memory.regions[i].is = regions[i];
        shared.memory.regions[i].mapping.bytes = contents[i] = allocate_from(&input, regions[i].size);
    }

    struct vhost_queue queue;
    vhost_queue_init(&queue, &shared, world.loop);
    queue.ring = (struct vhost_ring){.size = RING_SIZE, .has_event_index = manner & EVENT_INDEX};
    queue.log = manner & HAS_LOG ? log : NULL;
    require(vhost_ring_locate(&queue.ring, &shared.memory, &addresses), "the ring is misplaced");
    run_queue(&world, &queue, manner & HELD_WRITES);
    run_queue(&world, &queue, false); /* as the next worker would find it */

    world_close(&world);
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        free(contents[i]);
    free(log);
    return 0;
}
