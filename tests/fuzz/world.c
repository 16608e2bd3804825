#include "world.h"

#include "base/base.h"
#include "core/cache/cache.h"

#include <err.h>
#include <stdlib.h>
#include <unistd.h>

enum { DISK_BYTES = (1 << 20) + 777, MEMORY_BYTES = 256 << 10 };

void require(bool condition, const char *what)
{
    if (condition)
        return;
    warnx("%s", what);
    abort();
}

static uint64_t now_ns(struct disk_host *host)
{
    (void)host;
    return SECOND_NS;
}

/* Every turn polls the disk anyway. */
static void wake(struct disk_host *host)
{
    (void)host;
}

void world_open(struct world *world, bool read_only)
{
    struct failure failure = {"out of resources"};
    *world = (struct world){.host = {.now_ns = now_ns, .wake = wake}, .budget = budget_create(MEMORY_BYTES, 1)};
    world->arena_fd = disk_create_arena("fuzz", DISK_BYTES, MEMORY_BYTES, &failure);
    require(world->budget && world->arena_fd >= 0 && loop_create(&world->loop) == 0, failure.text);
    struct disk_config disk = {.host = &world->host,
                               .budget = world->budget,
                               .arena_fd = world->arena_fd,
                               .policy.export_is_read_only = read_only};
    require(disk_open(&disk, &world->disk, &failure) == 0, failure.text);
}

void world_turn(struct world *world)
{
    disk_poll(world->disk);
    loop_stop(world->loop);
    loop_run(world->loop);
    require(disk_pinned_frames(world->disk) == 0, "a frame is pinned between turns");
}

void world_close(struct world *world)
{
    const char *broken_rule = disk_check(world->disk);
    require(!broken_rule, broken_rule);
    disk_close(world->disk);
    loop_destroy(world->loop);
    budget_destroy(world->budget);
    close(world->arena_fd);
}
