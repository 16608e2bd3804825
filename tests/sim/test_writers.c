/* Directed cases for writers that copy without the disk's lock. core/disk/writers.h has the rules. */
#include "rig.h"
#include "writer.h"

#include "core/disk/state.h"

/* So long that nothing else in a case happens by chance to come after a writer's next step. */
#define STEP_NS (3600 * SECOND_NS)

static void start_memory_disk(struct rig *rig)
{
    rig->settings.disks[0].store_count = 0;
    rig->settings.disks[0].size_bytes = MIB;
    start(rig);
}

static unsigned count_unfinished(const struct rig *rig)
{
    unsigned count = 0;
    for (const struct writer *writer = TAILQ_FIRST(&rig->host->writers); writer; writer = TAILQ_NEXT(writer, link))
        count += writer->claim.slot != NULL;
    return count;
}

/* Begins a write whose thread then stalls before its copy, until somebody waits for it. */
static void begin(struct rig *rig, uint64_t offset, uint64_t length)
{
    struct host *host = rig->host;
    host->stepped_percent = 100;
    host->step_ns = STEP_NS;
    client_submit(host, (struct order){DISK_WRITE, .offset = offset, .length = length, .is_one_segment = true});
    host->stepped_percent = 0;
}

/* Lets the stalled writers go on until they are acknowledged. */
static void resume(struct rig *rig)
{
    rig->host->step_ns = 0;
    for (struct writer *writer = TAILQ_FIRST(&rig->host->writers); writer; writer = TAILQ_NEXT(writer, link))
        world_schedule(&rig->world, &writer->next_step, rig->world.now_ns);
    machine_drain(&rig->machine);
}

/* Unlike `perform`, this runs no event and no check, either of which could take the disk's lock. */
static void submit_now(struct rig *rig, enum disk_op op, uint64_t offset, uint64_t length)
{
    client_submit(rig->host, (struct order){op, .offset = offset, .length = length, .is_one_segment = true});
}

static void writers_of_different_pages_copy_at_once(void **state)
{
    struct rig *rig = *state;
    start(rig);
    for (int pass = 0; pass < 2; pass++) {
        for (uint64_t writer = 0; writer < 4; writer++)
            begin(rig, writer * 4 * PAGE, 4 * PAGE);
        assert_int_equal(count_unfinished(rig), 4);
        resume(rig);
    }
    assert_int_equal(stats_of(rig->host).written_bytes, 32 * PAGE);
    stop(rig);
}

static void writers_of_one_page_take_turns(void **state)
{
    struct rig *rig = *state;
    start(rig);
    for (uint64_t sector = 0; sector < 4; sector++) {
        begin(rig, sector % 2 * 512, 512);
        assert_int_equal(count_unfinished(rig), 1);
    }
    resume(rig);
    stop(rig);
}

static void writers_beyond_the_slots_wait_for_one(void **state)
{
    struct rig *rig = *state;
    start(rig);
    for (uint64_t page = 0; page < WRITER_SLOTS + 8; page++)
        begin(rig, page * PAGE, PAGE);
    assert_int_equal(count_unfinished(rig), WRITER_SLOTS);
    resume(rig);
    stop(rig);
}

static void whoever_needs_the_bytes_waits_for_the_writer(void **state)
{
    struct rig *rig = *state;
    start(rig);
    const enum disk_op ops[] = {DISK_READ, DISK_TRIM, DISK_ZERO, DISK_FLUSH, DISK_EXTENTS};
    for (size_t at = 0; at < COUNT_OF(ops); at++) {
        begin(rig, 0, 2 * PAGE);
        assert_int_equal(count_unfinished(rig), 1);
        submit_now(rig, ops[at], 0, PAGE);
        assert_int_equal(count_unfinished(rig), 0);
        resume(rig);
    }
    begin(rig, 0, PAGE);
    assert_int_equal(client_pin(rig->host, 0, PAGE, MOMENT_NS), PAGE);
    resume(rig);
    stop(rig);
}

static void a_read_of_another_page_waits_for_no_writer(void **state)
{
    struct rig *rig = *state;
    start(rig);
    perform(rig, DISK_WRITE, PAGE, PAGE);
    begin(rig, 0, PAGE);
    submit_now(rig, DISK_READ, PAGE, PAGE);
    assert_int_equal(rig->host->request_count, 1);
    assert_int_equal(count_unfinished(rig), 1);
    resume(rig);
    stop(rig);
}

static void a_fill_spares_the_sectors_of_an_unfinished_writer(void **state)
{
    struct rig *rig = *state;
    start(rig);
    int read;
    park(rig, DISK_READ, 0, PAGE, &read);
    run_until_sent(rig, STORE_READ);
    begin(rig, 512, 1024);
    assert_int_equal(count_unfinished(rig), 1);
    while (read == OUTCOME_PENDING)
        machine_step(&rig->machine, rig->world.now_ns + MOMENT_NS);
    resume(rig);
    perform(rig, DISK_READ, 0, PAGE);
    stop(rig);
}

static void a_closed_epoch_waits_for_its_unfinished_writer(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    struct cache *cache = disk_cache(rig->host->disk);
    uint32_t epoch = cache_open_epoch(cache);
    begin(rig, 0, PAGE);
    for (uint64_t page = 1; cache_open_epoch(cache) == epoch; page++)
        submit_now(rig, DISK_WRITE, page * PAGE, PAGE);
    assert_int_equal(count_unfinished(rig), 1);
    /* This write gets a copy of the closed epoch's frame, and the copy must hold what the first write brings. */
    submit_now(rig, DISK_WRITE, 0, 512);
    assert_int_equal(count_unfinished(rig), 0);
    resume(rig);
    perform(rig, DISK_READ, 0, PAGE);
    stop(rig);
}

static void a_worker_may_die_with_unfinished_writers(void **state)
{
    struct rig *rig = *state;
    start(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_READ, PAGE, PAGE);
    /* A new page, a clean one and a dirty one. */
    for (uint64_t page = 3; page--;)
        begin(rig, page * PAGE, PAGE);
    assert_int_equal(count_unfinished(rig), 3);
    machine_kill_worker(&rig->machine);
    perform(rig, DISK_READ, 0, 3 * PAGE);
    stop(rig);
}

static void a_write_that_died_unfinished_does_not_age_the_next_epoch(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    begin(rig, 0, PAGE);
    machine_kill_worker(&rig->machine);
    machine_run_for(&rig->machine, 60 * SECOND_NS);
    submit_now(rig, DISK_WRITE, PAGE, PAGE);
    assert_in_range(stats_of(rig->host).behind_ns, 0, MOMENT_NS);
    stop(rig);
}

/* ---- Overwrites. These go round the oracle, so the machine is not settled. ---- */

/* Returns whether it ended with no need of the disk's lock. */
static bool overwrite_unlocked(struct disk *disk, uint64_t offset)
{
    static const char bytes[PAGE] = {1};
    const struct iovec segment = {(void *)bytes, sizeof bytes};
    struct disk_request request = {DISK_WRITE, .offset = offset, .length = PAGE, .segments = &segment};
    struct claim claim;
    uint64_t locked_bytes = disk->written_bytes;
    assert_int_equal(request_claim(disk, &request, &claim, 0), STEP_ENDED);
    claim_finish(&disk->writers, &claim);
    return disk->written_bytes == locked_bytes;
}

static void expect_overwrites_unlocked(struct rig *rig)
{
    struct disk *disk = rig->host->disk;
    const bool expected[] = {false, false, true, true};
    for (size_t at = 0; at < COUNT_OF(expected); at++)
        assert_int_equal(overwrite_unlocked(disk, 0), expected[at]);
    assert_int_equal(stats_of(rig->host).written_bytes, COUNT_OF(expected) * PAGE);
    assert_false(overwrite_unlocked(disk, 0));
    assert_true(overwrite_unlocked(disk, 0));
    machine_destroy(&rig->machine);
}

static void overwrites_of_a_memory_disk_take_no_lock(void **state)
{
    start_memory_disk(*state);
    expect_overwrites_unlocked(*state);
}

static void overwrites_of_unsent_pages_take_no_lock(void **state)
{
    start(*state);
    expect_overwrites_unlocked(*state);
}

static void overwrites_in_the_open_epoch_take_no_lock(void **state)
{
    start_deferred(*state);
    expect_overwrites_unlocked(*state);
}

/* A page that is written again is moved to the back of the unsent list only once it is in the older half. */
static void overwrites_of_a_spilling_disk_take_the_lock_for_old_pages(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].spill = true;
    start(rig);
    struct disk *disk = rig->host->disk;
    for (uint64_t page = 0; page < 8; page++) {
        overwrite_unlocked(disk, page * PAGE);
        machine_run_for(&rig->machine, MOMENT_NS);
    }
    assert_false(overwrite_unlocked(disk, 7 * PAGE));
    assert_true(overwrite_unlocked(disk, 6 * PAGE));
    assert_false(overwrite_unlocked(disk, 0));
    struct cache *cache = disk_cache(disk);
    assert_true(cache_stamp_ns(cache, cache_find(cache, 0)) > cache_stamp_ns(cache, cache_find(cache, 7)));
    machine_destroy(&rig->machine);
}

/* Pages that were written in order lie in adjacent frames, so a slot learns to guess them. Here one of them moves. */
static void an_overwrite_checks_the_frame_that_it_guesses(void **state)
{
    struct rig *rig = *state;
    start_memory_disk(rig);
    struct disk *disk = rig->host->disk;
    struct cache *cache = disk_cache(disk);
    for (uint64_t page = 0; page < 4; page++)
        overwrite_unlocked(disk, page * PAGE);
    uint32_t guessed = cache_find(cache, 3);
    assert_true(disk_submit(disk, &(struct disk_request){DISK_TRIM, .offset = 3 * PAGE, .length = PAGE}));
    overwrite_unlocked(disk, 9 * PAGE);
    assert_int_equal(cache_find(cache, 9), guessed);
    for (uint64_t page = 0; page < 3; page++)
        assert_int_equal(overwrite_unlocked(disk, page * PAGE), page > 0);
    assert_int_equal(reader_guess(cache_arena(cache), disk->writers.slots[0].guesses, 3), guessed);

    assert_false(overwrite_unlocked(disk, 3 * PAGE));
    assert_int_not_equal(cache_find(cache, 3), NO_FRAME);
    machine_destroy(&rig->machine);
}

/* A reader without the lock takes an equal version for unchanged bytes. This outlasts two of a slot's stocks. */
static void no_version_comes_twice(void **state)
{
    struct rig *rig = *state;
    start_memory_disk(rig);
    struct disk *disk = rig->host->disk;
    const struct arena *arena = cache_arena(disk_cache(disk));
    overwrite_unlocked(disk, 0);
    const struct descriptor *descriptor = &arena->descriptors[cache_find(disk_cache(disk), 0)];
    for (uint64_t writes = 0, last = descriptor->version; writes < 2 * WRITER_STOCK_VERSIONS + 8; writes++) {
        overwrite_unlocked(disk, 0);
        assert_in_range(descriptor->version, last + 1, arena->header->last_tick);
        last = descriptor->version;
    }
    machine_destroy(&rig->machine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(writers_of_different_pages_copy_at_once),
        CASE(writers_of_one_page_take_turns),
        CASE(writers_beyond_the_slots_wait_for_one),
        CASE(whoever_needs_the_bytes_waits_for_the_writer),
        CASE(a_read_of_another_page_waits_for_no_writer),
        CASE(a_fill_spares_the_sectors_of_an_unfinished_writer),
        CASE(a_closed_epoch_waits_for_its_unfinished_writer),
        CASE(a_worker_may_die_with_unfinished_writers),
        CASE(a_write_that_died_unfinished_does_not_age_the_next_epoch),
        CASE(overwrites_of_a_memory_disk_take_no_lock),
        CASE(overwrites_of_unsent_pages_take_no_lock),
        CASE(overwrites_in_the_open_epoch_take_no_lock),
        CASE(overwrites_of_a_spilling_disk_take_the_lock_for_old_pages),
        CASE(an_overwrite_checks_the_frame_that_it_guesses),
        CASE(no_version_comes_twice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
