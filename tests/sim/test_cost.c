/* The model of a store's cost and what follows from it, on the virtual clock. No case sets anything for its store. */
#include "expect.h"
#include "flood.h"

static struct bed_disk *one_disk(uint64_t memory_bytes, struct store_timing model, struct disk_config config)
{
    return testbed_add_disk(testbed_create(memory_bytes, 1, 1), model, config);
}

static void a_stream_fills_a_volume_that_is_short_of_requests(void **state)
{
    (void)state;
    const uint64_t limits[] = {100, 16000};
    for (size_t at = 0; at < COUNT_OF(limits); at++)
        EXPECT_WITHIN("its share", flood_volume_share(METERED_VOLUME(limits[at]), 1), 0.9, 1.01);
}

static void the_model_follows_a_volume_whose_credit_runs_out(void **state)
{
    (void)state;
    const struct store_timing models[] = {REQUEST_CREDIT_VOLUME, BYTE_CREDIT_VOLUME};
    for (size_t at = 0; at < COUNT_OF(models); at++) {
        struct credit_result result = flood_past_credit(models[at], 1);
        EXPECT_WITHIN(models[at].name, result.share_before, 0.9, 1.01);
        EXPECT_WITHIN(models[at].name, result.share_after, 0.9, 1.01);
        EXPECT_WITHIN(models[at].name, result.longest_write_ns, 0, 20 * MILLISECOND_NS);
        EXPECT_WITHIN(models[at].name, result.forecast_over_sync, 0.8, 1.25);
    }
}

/* Writes 4 MiB, one page in every `stride`, and syncs. Returns the disk's forecast for the sync over what it took. */
static double forecast_over_sync(struct bed_disk *disk, uint64_t stride)
{
    for (uint64_t page = 0; page < 4 * MIB / PAGE; page++)
        testbed_perform(disk, DISK_WRITE, page * stride * PAGE, PAGE);
    double forecast_ns = (double)testbed_stats(disk).writing_ns;
    return forecast_ns / (double)testbed_perform(disk, DISK_SYNC, 0, 0);
}

static void the_time_left_depends_on_how_scattered_the_data_is(void **state)
{
    (void)state;
    const struct store_timing models[] = {SEEKING_DISK, METERED_VOLUME(500)};
    for (size_t at = 0; at < COUNT_OF(models); at++) {
        struct bed_disk *disk = one_disk(64 * MIB, models[at], (struct disk_config){0});
        testbed_perform(disk, DISK_WRITE, GIB, PAGE);
        assert_int_equal(testbed_stats(disk).writing_ns, NEVER_NS);
        forecast_over_sync(disk, 8);
        for (uint64_t offset = 0; offset < 128 * MIB; offset += MIB)
            testbed_perform(disk, DISK_WRITE, GIB + offset, MIB);
        testbed_perform(disk, DISK_SYNC, 0, 0);
        /* Each forecast follows writes of the other kind, whose rate is a hundred times higher or lower. */
        EXPECT_WITHIN(models[at].name, forecast_over_sync(disk, 8), 0.7, 1.4);
        EXPECT_WITHIN(models[at].name, forecast_over_sync(disk, 1), 0.5, 2);
        testbed_destroy(disk->bed);
    }
}

static void commits_do_not_wait_for_a_cache_full_of_a_stream(void **state)
{
    (void)state;
    const struct {
        struct store_timing model;
        uint64_t stripe_bytes, pause_ns;
    } cases[] = {{USB_STICK, 0, 0}, {SEEKING_DISK, 0, 0}, {DISTANT_DISK, 64 * KIB, 0}, {CLOUD_DISK, 0, SECOND_NS}};
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        struct disk_config config = {.stripe_bytes = cases[at].stripe_bytes};
        struct commit_result result = flood_beside_commits(cases[at].model, config, cases[at].pause_ns, 1);
        EXPECT_WITHIN(cases[at].model.name, result.longest_commit_ns, 0, 500 * MILLISECOND_NS);
        EXPECT_WITHIN(cases[at].model.name, result.share, 0.85, 1.05);
        assert_int_equal(result.burst_wait_ns, 0);
    }
}

static void commits_do_not_wait_for_a_cache_full_of_seeks(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(64 * MIB, SEEKING_DISK, (struct disk_config){0});
    forecast_over_sync(disk, 8);
    struct load committer = {disk, DISK_WRITE, PAGE, .start = 32 * GIB, .commits = true};
    struct load scatterer = {disk, DISK_WRITE, PAGE, .random_bytes = 16 * GIB};
    load_start(&committer);
    testbed_run_for(disk->bed, SECOND_NS);
    load_start(&scatterer);
    testbed_run_for(disk->bed, 5 * SECOND_NS);
    load_stop(&scatterer);
    uint64_t done_bytes = committer.done_bytes;
    while (committer.done_bytes == done_bytes)
        testbed_step(disk->bed);
    EXPECT_WITHIN("longest commit", load_wait_ns(&committer, 1), 0, 500 * MILLISECOND_NS);
    assert_in_range(scatterer.done_bytes / PAGE, 500, 700);
    load_stop(&committer);
    testbed_destroy(disk->bed);
}

static void a_file_systems_own_commits_leave_bursts_alone(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(64 * MIB, USB_STICK, (struct disk_config){0});
    for (int commits = 0; commits < 4; commits++) {
        for (int flushes = 0; flushes < 3; flushes++) {
            testbed_perform(disk, DISK_WRITE, GIB, PAGE);
            testbed_perform(disk, DISK_FLUSH, 0, 0);
        }
        for (uint64_t offset = 0; offset < 16 * MIB; offset += MIB)
            assert_int_equal(testbed_perform(disk, DISK_WRITE, offset, MIB), 0);
        testbed_run_for(disk->bed, 2 * SECOND_NS);
        testbed_perform(disk, DISK_SYNC, 0, 0);
        testbed_run_for(disk->bed, 2 * SECOND_NS);
    }
    testbed_destroy(disk->bed);
}

/* Appends for a second, with a flush after each 4 MiB. Returns the bytes a second. */
static double append_and_flush(struct bed_disk *disk, uint64_t start)
{
    uint64_t began_ns = disk->bed->world.now_ns, bytes = 0;
    while (disk->bed->world.now_ns - began_ns < SECOND_NS) {
        testbed_perform(disk, DISK_WRITE, start + bytes, 64 * KIB);
        bytes += 64 * KIB;
        if (bytes % (4 * MIB) == 0)
            testbed_perform(disk, DISK_FLUSH, 0, 0);
    }
    return (double)bytes * SECOND_NS / (double)(disk->bed->world.now_ns - began_ns);
}

#define STALL_NS (15 * SECOND_NS)

/* A store stalls once, `at_ns` into a commit of one page in every `stride`, and a client then appends. */
struct stall {
    struct store_timing model;
    uint64_t stride, at_ns, stripe_bytes;
    bool appends_elsewhere; /* and not where the store's last write ended */
    bool has_rival;         /* another client commits meanwhile */
};

static double rate_after_stall(struct stall stall)
{
    struct bed_disk *disk = one_disk(64 * MIB, stall.model, (struct disk_config){.stripe_bytes = stall.stripe_bytes});
    struct load committer = {disk, DISK_WRITE, PAGE, .start = GIB, .commits = true, .total_bytes = PAGE};
    for (uint64_t page = 0; page < 64; page++)
        testbed_perform(disk, DISK_WRITE, page * stall.stride * PAGE, PAGE);
    load_start(&committer);
    testbed_run_for(disk->bed, stall.at_ns);
    disk->stores[0].busy_until_ns = disk->bed->world.now_ns + STALL_NS;
    testbed_run_for(disk->bed, STALL_NS);
    load_stop(&committer);
    for (int flushes = 0; flushes < 10; flushes++) {
        testbed_perform(disk, DISK_FLUSH, 0, 0);
        testbed_run_for(disk->bed, 100 * MILLISECOND_NS);
    }
    struct load rival = {disk, DISK_WRITE, PAGE, .start = 2 * GIB, .commits = true, .pause_ns = 50 * MILLISECOND_NS};
    if (stall.has_rival)
        load_start(&rival);
    double rate = append_and_flush(disk, stall.appends_elsewhere ? 32 * GIB : disk->stores[0].write_end);
    if (stall.has_rival)
        load_stop(&rival);
    testbed_destroy(disk->bed);
    return rate;
}

static void one_stall_of_the_store_does_not_starve_later_writers(void **state)
{
    (void)state;
    const struct stall stalls[] = {
        {SEEKING_DISK, 1, 400 * MICROSECOND_NS, .appends_elsewhere = true},
        {SEEKING_DISK, 8, 450 * MILLISECOND_NS, .appends_elsewhere = false},
        {CLOUD_DISK, 8, 6400 * MICROSECOND_NS, .appends_elsewhere = true},
        {CLOUD_DISK, 8, 6400 * MICROSECOND_NS, 16 * KIB, .appends_elsewhere = true},
        {USB_STICK, 8, 1600 * MICROSECOND_NS, .appends_elsewhere = true, .has_rival = true},
    };
    for (size_t at = 0; at < COUNT_OF(stalls); at++) {
        double share = rate_after_stall(stalls[at]) / (double)stalls[at].model.bytes_per_second;
        EXPECT_WITHIN(stalls[at].model.name, share / (stalls[at].stripe_bytes ? TESTBED_STORES : 1), 0.7, 1.25);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stream_fills_a_volume_that_is_short_of_requests),
        cmocka_unit_test(the_model_follows_a_volume_whose_credit_runs_out),
        cmocka_unit_test(the_time_left_depends_on_how_scattered_the_data_is),
        cmocka_unit_test(commits_do_not_wait_for_a_cache_full_of_a_stream),
        cmocka_unit_test(commits_do_not_wait_for_a_cache_full_of_seeks),
        cmocka_unit_test(a_file_systems_own_commits_leave_bursts_alone),
        cmocka_unit_test(one_stall_of_the_store_does_not_starve_later_writers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
