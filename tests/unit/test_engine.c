/* Disks join and leave an engine that is running, and leave nothing behind. */
#include "scratch.h"

#include "runtime/runtime.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

#define POOL_BYTES (8 * MIB)
#define WRITE_BYTES (64 * KIB)

/* A plain memory disk. All of them are in one pool. */
struct test_disk {
    struct disk_settings settings;
    struct resources *resources;
    struct disk_thread *thread;
};

static struct engine *open_engine(void)
{
    struct failure failure;
    struct engine *engine;
    assert_int_equal(engine_open(&(struct engine_options){.loop_count = 1, .logs_health = true}, &engine, &failure), 0);
    return engine;
}

static void run_engine(struct engine *engine)
{
    struct failure failure;
    assert_int_equal(engine_run(engine, &failure), 0);
}

static void close_engine(struct engine *engine)
{
    assert_true(engine_halt(engine, 10));
    engine_close(engine);
}

static void add_disk(struct engine *engine, struct test_disk *disk, unsigned planned_disk_count)
{
    struct failure failure;
    disk->settings = (struct disk_settings){
        .size_bytes = 2 * POOL_BYTES,
        .share = {.pool = POOL_OF_MEMORY_DISKS,
                  .pool_disk_count = planned_disk_count,
                  .pool_bytes = POOL_BYTES,
                  .most_bytes = POOL_BYTES},
    };
    assert_int_equal(resources_create(&disk->settings, POOL_BYTES, &disk->resources, &failure), 0);
    assert_int_equal(engine_open_disk(engine, "test", disk->resources, &disk->thread, &failure), 0);
}

static void remove_disk(struct engine *engine, struct test_disk *disk)
{
    disk_thread_retire(disk->thread);
    while (!disk_thread_has_ended(disk->thread))
        usleep(1000);
    engine_close_disk(engine, disk->thread);
    resources_destroy(disk->resources, false);
}

/* Writes until the disk refuses, and returns how much it took. A plain memory disk parks no request. */
static uint64_t fill(const struct test_disk *disk)
{
    static char bytes[WRITE_BYTES];
    memset(bytes, 1, sizeof bytes);
    const struct iovec segment = {bytes, sizeof bytes};
    for (uint64_t offset = 0;; offset += WRITE_BYTES) {
        struct disk_request request = {.op = DISK_WRITE, .offset = offset, .length = WRITE_BYTES, .segments = &segment};
        assert_true(disk_submit(disk_thread_disk(disk->thread), &request));
        if (request.error) {
            assert_int_equal(request.error, -ENOSPC);
            return offset;
        }
    }
}

static unsigned count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    unsigned count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Arenas and the stores' shapes are the only shared mappings that can be written. */
static unsigned count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    unsigned count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);)
        count += strstr(line, " rw-s ") != NULL;
    (void)fclose(maps);
    return count;
}

static void a_removed_disk_leaves_nothing_behind(void **state)
{
    (void)state;
    struct engine *engine = open_engine();
    run_engine(engine);
    unsigned descriptors = count_descriptors(), mappings = count_shared_mappings();
    for (int round = 0; round < 10; round++) {
        struct test_disk disk;
        add_disk(engine, &disk, 1);
        assert_true(count_shared_mappings() > mappings);
        assert_int_equal(fill(&disk), POOL_BYTES);
        remove_disk(engine, &disk);
        assert_int_equal(count_descriptors(), descriptors);
        assert_int_equal(count_shared_mappings(), mappings);
    }
    close_engine(engine);
}

static void a_pool_keeps_nothing_for_a_disk_that_was_never_opened(void **state)
{
    (void)state;
    struct engine *engine = open_engine();
    struct test_disk disk;
    add_disk(engine, &disk, 3);
    assert_true(fill(&disk) < POOL_BYTES);
    run_engine(engine);
    assert_int_equal(fill(&disk), POOL_BYTES);
    close_engine(engine);
    resources_destroy(disk.resources, false);
}

static void a_late_disk_shares_its_pool_and_gives_it_back(void **state)
{
    (void)state;
    struct engine *engine = open_engine();
    struct test_disk first, late;
    add_disk(engine, &first, 1);
    run_engine(engine);
    add_disk(engine, &late, 1);
    uint64_t first_bytes = fill(&first), late_bytes = fill(&late);
    assert_true(late_bytes > 0);
    assert_true(first_bytes + late_bytes <= POOL_BYTES);
    remove_disk(engine, &late);
    assert_int_equal(fill(&first), POOL_BYTES);
    remove_disk(engine, &first);
    close_engine(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_removed_disk_leaves_nothing_behind),
        cmocka_unit_test(a_pool_keeps_nothing_for_a_disk_that_was_never_opened),
        cmocka_unit_test(a_late_disk_shares_its_pool_and_gives_it_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
