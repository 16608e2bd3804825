/* How far a disk falls behind its clients, and what long zeroes, full stores, drains and empty ranges cost them. */
#include "expect.h"
#include "flood.h"

#include <errno.h>

#define GLANCE_NS (20 * MILLISECOND_NS)
#define WRITES_ZEROES ((struct store_timing){"writes zeroes", 20000000, 2 * MILLISECOND_NS, .refuses_zeroes = true})
#define ZEROES_SLOWLY \
    ((struct store_timing){"zeroes slowly", 100000000, 2 * MILLISECOND_NS, .zero_bytes_per_second = 50000000})

static struct bed_disk *one_disk(uint64_t memory_bytes, struct store_timing model, struct disk_config config)
{
    return testbed_add_disk(testbed_create(memory_bytes, 1, 1), model, config);
}

static struct disk_config deferred_by(uint64_t delay_ns)
{
    return (struct disk_config){.policy = disk_policy_for((struct disk_mode){DURABILITY_DEFERRED, .has_store = true}),
                                .delay_ns = delay_ns};
}

static struct load commits_to(struct bed_disk *disk)
{
    return (struct load){disk, DISK_WRITE, PAGE, .random_bytes = GIB, .flush_period = 20};
}

static uint64_t most_behind_over(struct bed_disk *disk, uint64_t duration_ns)
{
    uint64_t most_ns = 0;
    for (uint64_t waited_ns = 0; waited_ns < duration_ns; waited_ns += GLANCE_NS) {
        testbed_run_for(disk->bed, GLANCE_NS);
        uint64_t behind_ns = testbed_stats(disk).behind_ns;
        most_ns = MAX(most_ns, behind_ns);
    }
    return most_ns;
}

static void commit_after_a_copy(struct store_timing model, uint64_t delay_ns, double pages_per_second)
{
    struct bed_disk *disk = one_disk(256 * MIB, model, deferred_by(delay_ns));
    struct load copy = {disk, DISK_WRITE, .request_bytes = MIB, .start = 8 * GIB}, commits = commits_to(disk);
    load_start(&copy);
    EXPECT_WITHIN(model.name, most_behind_over(disk, 2 * SECOND_NS), 0, 2 * delay_ns);
    load_stop(&copy);
    load_start(&commits);
    EXPECT_WITHIN(model.name, most_behind_over(disk, 4 * delay_ns), 0, 2 * delay_ns);
    load_begin_window(&commits);
    EXPECT_WITHIN(model.name, most_behind_over(disk, 4 * delay_ns), 0, 2 * delay_ns);
    EXPECT_WITHIN(model.name, load_bytes_per_second(&commits) / PAGE / pages_per_second, 0.75, 1.25);
    EXPECT_WITHIN(model.name, load_wait_ns(&commits, 1), 0, 100 * MILLISECOND_NS);
    load_stop(&commits);
    testbed_destroy(disk->bed);
}

static void scattered_commits_after_a_copy_keep_the_bound_at_the_stores_speed(void **state)
{
    (void)state;
    for (uint64_t delay_ns = SECOND_NS; delay_ns <= 5 * SECOND_NS; delay_ns *= 5) {
        commit_after_a_copy(SEEKING_DISK, delay_ns, 125);
        commit_after_a_copy(CLOUD_VOLUME, delay_ns, 500);
        commit_after_a_copy(USB_STICK, delay_ns, 1400);
    }
}

static void a_stream_after_commits_gets_the_bandwidth(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(256 * MIB, SEEKING_DISK, deferred_by(SECOND_NS));
    struct load copy = {disk, DISK_WRITE, .request_bytes = MIB, .start = 8 * GIB}, commits = commits_to(disk);
    load_start(&commits);
    testbed_run_for(disk->bed, 5 * SECOND_NS);
    load_stop(&commits);
    load_start(&copy);
    EXPECT_WITHIN("behind", most_behind_over(disk, 2 * SECOND_NS), 0, 2 * SECOND_NS);
    EXPECT_WITHIN("share", flood_share_over(disk, 2 * SECOND_NS), 0.9, 1.01);
    load_stop(&copy);
    testbed_destroy(disk->bed);
}

static void writers_wait_while_a_store_that_slowed_down_is_late(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(64 * MIB, CLOUD_VOLUME, deferred_by(SECOND_NS));
    struct load commits = commits_to(disk);
    struct load rewrites = {disk, DISK_WRITE, PAGE, .start = 2 * GIB, .random_bytes = PAGE, .pause_ns = GLANCE_NS};
    load_start(&commits);
    load_start(&rewrites);
    testbed_run_for(disk->bed, 5 * SECOND_NS);
    disk->stores[0].model.command_ns *= 10;
    while (testbed_stats(disk).behind_ns <= 2 * SECOND_NS)
        testbed_run_for(disk->bed, GLANCE_NS);
    uint64_t written_bytes = testbed_stats(disk).written_bytes;
    testbed_run_for(disk->bed, SECOND_NS);
    assert_int_equal(testbed_stats(disk).written_bytes, written_bytes);

    testbed_run_for(disk->bed, 25 * SECOND_NS);
    load_begin_window(&commits);
    EXPECT_WITHIN("once it has learnt", most_behind_over(disk, 10 * SECOND_NS), 0, 2 * SECOND_NS);
    /* The store takes 50 requests a second now, and each epoch spends up to eight of them on its witnesses. */
    EXPECT_WITHIN("pages a second", load_bytes_per_second(&commits) / PAGE, 30, 50);
    load_stop(&commits);
    load_stop(&rewrites);
    testbed_destroy(disk->bed);
}

static void writers_go_on_through_a_failure_and_the_catching_up(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(64 * MIB, CLOUD_VOLUME, deferred_by(SECOND_NS));
    struct load commits = commits_to(disk);
    commits.pause_ns = 3 * MILLISECOND_NS;
    load_start(&commits);
    testbed_run_for(disk->bed, 3 * SECOND_NS);
    load_begin_window(&commits);
    disk->stores[0].is_full = true;
    testbed_run_for(disk->bed, 10 * SECOND_NS);
    disk->stores[0].is_full = false;
    testbed_run_for(disk->bed, 30 * SECOND_NS);
    EXPECT_WITHIN("longest write", load_wait_ns(&commits, 1), 0, 100 * MILLISECOND_NS);
    EXPECT_WITHIN("behind", most_behind_over(disk, 3 * SECOND_NS), 0, 2 * SECOND_NS);
    load_stop(&commits);
    testbed_destroy(disk->bed);
}

static void zero_beside_writes(struct store_timing model, enum disk_op op, struct disk_config config, double rate)
{
    struct bed_disk *disk = one_disk(8 * MIB, model, config);
    struct load zero = {disk, op, .request_bytes = 512 * MIB, .total_bytes = 512 * MIB};
    struct load writer = {disk, DISK_WRITE, 64 * KIB, .random_bytes = 512 * MIB, .pause_ns = GLANCE_NS};
    load_start(&zero);
    load_start(&writer);
    while (!zero.is_over) {
        uint64_t behind_ns = most_behind_over(disk, GLANCE_NS);
        if (config.policy.orders_writes)
            EXPECT_WITHIN(model.name, behind_ns, 0, 2 * config.delay_ns);
    }
    EXPECT_WITHIN(model.name, load_bytes_per_second(&zero) / rate, 0.7, 1.1);
    EXPECT_WITHIN(model.name, load_wait_ns(&writer, 1), 0, 500 * MILLISECOND_NS);
    load_stop(&writer);
    load_stop(&zero);
    EXPECT_WITHIN(model.name, testbed_perform(disk, DISK_SYNC, 0, 0), 0, SECOND_NS);
    testbed_destroy(disk->bed);
}

static void a_long_zero_holds_up_neither_writers_nor_the_bound(void **state)
{
    (void)state;
    const struct disk_config configs[] = {{.delay_ns = SECOND_NS}, deferred_by(500 * MILLISECOND_NS)};
    for (size_t at = 0; at < COUNT_OF(configs); at++) {
        zero_beside_writes(WRITES_ZEROES, DISK_ZERO, configs[at], 20e6);
        zero_beside_writes(ZEROES_SLOWLY, DISK_ZERO, configs[at], 50e6);
    }
}

static void a_store_that_makes_holes_zeroes_any_length_in_a_moment(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){0});
    EXPECT_WITHIN("zero", testbed_perform(disk, DISK_ZERO, 0, TESTBED_STORE_BYTES), 0, 20 * MILLISECOND_NS);
    testbed_destroy(disk->bed);
}

static void a_fast_zero_is_refused_if_it_would_be_slow(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, WRITES_ZEROES, (struct disk_config){0});
    struct disk_request zero = {DISK_ZERO, DISK_FAST, .offset = 512, .length = GIB};
    assert_true(disk_submit(disk->disk, &zero));
    assert_int_equal(zero.error, -EOPNOTSUPP);
    assert_int_equal(testbed_stats(disk).zeroing_bytes + testbed_stats(disk).dirty_bytes, 0);
    zero.length = MIB;
    assert_true(disk_submit(disk->disk, &zero));
    assert_int_equal(zero.error, 0);
    testbed_destroy(disk->bed);
}

static void the_first_zero_keeps_the_bound_if_it_must_be_written_under_a_cap(void **state)
{
    (void)state;
    struct disk_config config = deferred_by(500 * MILLISECOND_NS);
    config.max_rate = MIB;
    struct bed_disk *disk = one_disk(8 * MIB, WRITES_ZEROES, config);
    struct load zero = {disk, DISK_ZERO, .request_bytes = 4 * MIB, .total_bytes = 4 * MIB};
    load_start(&zero);
    EXPECT_WITHIN("behind", most_behind_over(disk, 6 * SECOND_NS), 0, SECOND_NS);
    load_stop(&zero);
    testbed_destroy(disk->bed);
}

static void the_time_left_counts_zeroes(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, ZEROES_SLOWLY, (struct disk_config){0});
    testbed_perform(disk, DISK_ZERO, 0, 256 * MIB);
    double forecast_ns = (double)testbed_stats(disk).zeroing_ns;
    EXPECT_WITHIN("forecast", forecast_ns / (double)testbed_perform(disk, DISK_SYNC, 0, 0), 0.8, 1.5);
    testbed_destroy(disk->bed);
}

static void a_full_store_takes_trims(void **state)
{
    (void)state;
    for (int spills = 0; spills <= 1; spills++) {
        struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){.policy = testbed_policy(spills)});
        for (uint64_t offset = 0; offset < 32 * MIB; offset += MIB)
            testbed_perform(disk, DISK_WRITE, offset, MIB);
        disk->stores[0].is_full = true;
        testbed_perform(disk, DISK_WRITE, 32 * MIB, 64 * KIB);
        /* By now the store has been failing for longer than its timeout. */
        testbed_run_for(disk->bed, 40 * SECOND_NS);
        uint64_t trimming_ns = 0;
        for (uint64_t number = 0; number < 2000; number++)
            trimming_ns += testbed_perform(disk, DISK_TRIM, GIB + number * 4 * PAGE, PAGE);
        EXPECT_WITHIN("trims", trimming_ns, 0, 2 * SECOND_NS);
        if (!spills)
            assert_int_equal(testbed_stats(disk).stores[0].error, -ENOSPC);
        testbed_destroy(disk->bed);
    }
}

static void mark_ended(struct disk_request *request)
{
    request->done = NULL;
}

static void a_zero_that_a_full_store_refuses_keeps_no_trim_out(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){0});
    disk->stores[0].is_full = true;
    struct disk_request zero = {DISK_ZERO, DISK_NO_HOLE, .length = GIB, .done = mark_ended};
    assert_false(disk_submit(disk->disk, &zero));
    testbed_run_for(disk->bed, 40 * SECOND_NS);
    assert_int_equal(zero.error, -ENOSPC);
    assert_in_range(testbed_stats(disk).zeroing_bytes, 256 * MIB, 512 * MIB);
    EXPECT_WITHIN("trim", testbed_perform(disk, DISK_TRIM, GIB, MIB), 0, 0);
    uint64_t pending_bytes = testbed_stats(disk).zeroing_bytes;
    testbed_run_for(disk->bed, 5 * SECOND_NS);
    assert_int_equal(testbed_stats(disk).zeroing_bytes, pending_bytes - MIB);
    testbed_destroy(disk->bed);
}

static void an_empty_stripe_is_mapped_with_one_query_for_each_member(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){.stripe_bytes = 64 * KIB});
    struct extent extents[2];
    struct disk_request request = {DISK_EXTENTS, .length = disk_size(disk->disk), .extents = extents,
                                   .extent_room = COUNT_OF(extents), .done = mark_ended};
    assert_false(disk_submit(disk->disk, &request));
    while (request.done)
        testbed_step(disk->bed);
    assert_int_equal(request.extent_count, 1);
    assert_int_equal(extents[0].length, request.length);
    assert_int_equal(extents[0].flags, EXTENT_HOLE | EXTENT_ZERO);
    assert_int_equal(disk->stores[0].counts.extent_queries + disk->stores[1].counts.extent_queries, 2);
    testbed_destroy(disk->bed);
}

static void read_ahead_counts_as_misses_and_old_reads_leave_the_recent_counts(void **state)
{
    (void)state;
    for (uint64_t request_bytes = PAGE; request_bytes <= MIB; request_bytes *= 16) {
        struct bed_disk *disk = one_disk(64 * MIB, CLOUD_DISK, (struct disk_config){0});
        /* The pauses let read-ahead stay in front, so that few reads wait. */
        for (uint64_t offset = 0; offset < 16 * MIB; offset += request_bytes) {
            testbed_perform(disk, DISK_READ, offset, request_bytes);
            testbed_run_for(disk->bed, transfer_ns(request_bytes, 50000000));
        }
        struct disk_stats cold = testbed_stats(disk);
        assert_int_equal(cold.hit_bytes, 0);
        assert_int_equal(cold.miss_bytes, 16 * MIB);
        assert_int_equal(cold.recent_miss_bytes, 16 * MIB);

        testbed_run_for(disk->bed, 20 * SECOND_NS);
        for (uint64_t offset = 0; offset < 16 * MIB; offset += request_bytes)
            testbed_perform(disk, DISK_READ, offset, request_bytes);
        struct disk_stats warm = testbed_stats(disk);
        /* The piece of read-ahead that the first pass ended in counts whole. */
        assert_in_range(warm.miss_bytes, 16 * MIB, 16 * MIB + 128 * KIB);
        assert_int_equal(warm.hit_bytes + warm.miss_bytes, 32 * MIB);
        assert_in_range(warm.recent_hit_bytes, 15 * MIB, 16 * MIB);
        assert_int_equal(warm.recent_miss_bytes, 0);
        testbed_destroy(disk->bed);
    }
}

static void a_sync_drains_each_member_that_needs_it_and_a_flush_none(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){.stripe_bytes = 64 * KIB});
    disk->stores[1].store.needs_drain = true;
    testbed_perform(disk, DISK_WRITE, 0, MIB);
    testbed_perform(disk, DISK_FLUSH, 0, 0);
    assert_int_equal(disk->stores[1].counts.drains, 0);
    uint64_t flushes = disk->stores[0].counts.flushes;
    for (uint64_t syncs = 1; syncs <= 2; syncs++) {
        testbed_perform(disk, DISK_SYNC, 0, 0);
        assert_int_equal(disk->stores[1].counts.drains, syncs);
    }
    assert_int_equal(disk->stores[0].counts.flushes, flushes);
    testbed_destroy(disk->bed);
}

static void note_end(struct disk_request *request)
{
    request->done = NULL;
}

static void a_drain_that_fails_is_retried_until_the_timeout(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(8 * MIB, CLOUD_DISK, (struct disk_config){0});
    disk->stores[0].store.needs_drain = true;
    for (int heals = 0; heals <= 1; heals++) {
        disk->stores[0].drain_error = -EIO;
        struct disk_request sync = {DISK_SYNC, .done = note_end};
        assert_false(disk_submit(disk->disk, &sync));
        testbed_run_for(disk->bed, 20 * SECOND_NS);
        assert_non_null(sync.done);
        assert_int_equal(testbed_stats(disk).stores[0].error, -EIO);
        disk->stores[0].drain_error = heals ? 0 : -EIO;
        testbed_run_for(disk->bed, 20 * SECOND_NS);
        assert_null(sync.done);
        assert_int_equal(sync.error, heals ? 0 : -EIO);
        assert_int_equal(testbed_stats(disk).stores[0].error, 0);
    }
    testbed_destroy(disk->bed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scattered_commits_after_a_copy_keep_the_bound_at_the_stores_speed),
        cmocka_unit_test(a_stream_after_commits_gets_the_bandwidth),
        cmocka_unit_test(writers_wait_while_a_store_that_slowed_down_is_late),
        cmocka_unit_test(writers_go_on_through_a_failure_and_the_catching_up),
        cmocka_unit_test(a_long_zero_holds_up_neither_writers_nor_the_bound),
        cmocka_unit_test(a_store_that_makes_holes_zeroes_any_length_in_a_moment),
        cmocka_unit_test(a_fast_zero_is_refused_if_it_would_be_slow),
        cmocka_unit_test(the_first_zero_keeps_the_bound_if_it_must_be_written_under_a_cap),
        cmocka_unit_test(the_time_left_counts_zeroes),
        cmocka_unit_test(a_full_store_takes_trims),
        cmocka_unit_test(a_sync_drains_each_member_that_needs_it_and_a_flush_none),
        cmocka_unit_test(a_drain_that_fails_is_retried_until_the_timeout),
        cmocka_unit_test(a_zero_that_a_full_store_refuses_keeps_no_trim_out),
        cmocka_unit_test(an_empty_stripe_is_mapped_with_one_query_for_each_member),
        cmocka_unit_test(read_ahead_counts_as_misses_and_old_reads_leave_the_recent_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
