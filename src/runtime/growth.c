/* Decides which disks may grow, and grows a running disk's store on the disk's own thread. */
#include "runtime/private.h"

#include <errno.h>
#include <inttypes.h>

#define GROWTH_PERIOD_NS (2 * MILLISECOND_NS)

/* Returns why a disk of this kind keeps its size, or NULL. */
static const char *find_obstacle(const struct disk_settings *settings)
{
    if (settings->base)
        return "a snapshot or a clone keeps the size of its source; save it to a file, and grow that";
    if (settings->overlay)
        return "an overlay keeps the size of its base; save it to a file, and grow that";
    if (settings->store_count > 1)
        return "a stripe cannot grow; copy it to a larger one";
    const char *path = settings->store_count ? source_path_of(settings->stores[0]) : NULL;
    if (path && strcmp(path, settings->stores[0]) != 0)
        return "an image in another format than raw keeps its size; stop the disk, and use \"qemu-img resize\"";
    if (settings->read_only)
        return "a read-only disk keeps its size; stop it and start it again";
    return NULL;
}

int disk_thread_check_growth(const struct disk_thread *thread, uint64_t size_bytes, struct failure *failure)
{
    const char *obstacle = find_obstacle(disk_thread_settings(thread));
    if (obstacle)
        return fail(failure, ENOTSUP, "%s", obstacle);
    uint64_t old_bytes = disk_size(disk_thread_disk(thread));
    if (size_bytes < old_bytes)
        return fail(failure, EINVAL, "it has %s (%" PRIu64 " bytes), and a disk cannot shrink; give at least that size",
                    units_format_size(old_bytes).text, old_bytes);
    /* Write-back, the journal and the write log all treat a store's last, partial page as a case of its own. */
    bool has_store = disk_thread_store_count(thread) > 0;
    if (has_store && old_bytes % FRAME_BYTES != 0)
        return fail(failure, ENOTSUP,
                    "its %" PRIu64 " bytes are no multiple of 4 KiB, so it cannot grow while it runs; stop it first",
                    old_bytes);
    if (has_store && size_bytes % FRAME_BYTES != 0)
        return fail(failure, EINVAL, "%" PRIu64 " bytes are no multiple of 4 KiB; round the size up", size_bytes);
    uint32_t sector_bytes = resources_sector_bytes(disk_thread_resources(thread));
    if (sector_bytes > SETTINGS_LEAST_SECTOR_BYTES && size_bytes % sector_bytes != 0)
        return fail(failure, EINVAL,
                    "%" PRIu64 " bytes are no whole number of %" PRIu32 "-byte sectors; round the size up", size_bytes,
                    sector_bytes);
    return 0;
}

void resources_follow_size(struct resources *resources)
{
    const struct disk_settings *settings = resources->settings;
    struct store_shape *shape = &resources->shapes->all[0];
    if (find_obstacle(settings))
        return;
    if (shape->size_bytes < settings->size_bytes)
        shape->size_bytes = settings->size_bytes;
    if (resources->source_count == 1 && resources->sources->size_bytes < settings->size_bytes)
        resources->sources->size_bytes = settings->size_bytes;
}

int disk_thread_follow_size(const struct disk_thread *thread, struct failure *failure)
{
    const struct disk_settings *settings = disk_thread_settings(thread);
    return find_obstacle(settings) ? 0 : disk_grow(disk_thread_disk(thread), settings->size_bytes, failure);
}

/* ---- The store ---- */

/* A new worker's store can grow only once it is open and fenced. */
static int try_to_grow(const struct store_growth *growth)
{
    if (stack_is_ready(growth->stack))
        return store_try_grow(stack_members(growth->stack)[0], growth->size_bytes);
    int error = stack_trouble(growth->stack).error;
    return error ? error : -EAGAIN;
}

static void take_step(struct loop_timer *timer)
{
    struct store_growth *growth = CONTAINER_OF(timer, struct store_growth, timer);
    int result = try_to_grow(growth);
    if (result == -EAGAIN)
        loop_set_timer(growth->loop, timer, clock_now_ns() + GROWTH_PERIOD_NS);
    else
        growth->result = result;
}

static void take_first_step(struct loop_task *task)
{
    take_step(&CONTAINER_OF(task, struct store_growth, task)->timer);
}

void store_growth_begin(struct store_growth *growth, struct loop *loop, struct stack *stack, uint64_t size_bytes)
{
    if (growth->result == -EAGAIN)
        return;
    growth->loop = loop;
    growth->stack = stack;
    growth->size_bytes = size_bytes;
    growth->task.run = take_first_step;
    growth->timer.expired = take_step;
    growth->result = -EAGAIN;
    loop_post(loop, &growth->task);
}
