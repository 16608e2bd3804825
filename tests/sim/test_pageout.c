/* What page-out keeps, and what a spilling disk writes. */
#include "expect.h"
#include "traces.h"

#define MEMORY_BYTES (8 * MIB)
#define HOT_BYTES (3 * MIB)

static struct bed_disk *one_disk(uint64_t memory_bytes, struct disk_config config)
{
    return testbed_add_disk(testbed_create(memory_bytes, 1, 1), CLOUD_DISK, config);
}

static void pass_over(struct bed_disk *disk, enum disk_op op, uint64_t offset, uint64_t length, uint64_t request_bytes)
{
    for (uint64_t at = offset; at < offset + length; at += request_bytes)
        testbed_perform(disk, op, at, request_bytes);
}

static void heat(struct bed_disk *disk)
{
    pass_over(disk, DISK_WRITE, 0, HOT_BYTES, 64 * KIB);
    testbed_perform(disk, DISK_FLUSH, 0, 0);
    pass_over(disk, DISK_READ, 0, HOT_BYTES, 64 * KIB);
}

static double hot_share_lost(struct bed_disk *disk)
{
    uint64_t before_bytes = disk->stores[0].counts.read_bytes;
    /* Backwards, so that read-ahead hides no miss. */
    for (uint64_t end = HOT_BYTES; end; end -= PAGE)
        testbed_perform(disk, DISK_READ, end - PAGE, PAGE);
    return (double)(disk->stores[0].counts.read_bytes - before_bytes) / HOT_BYTES;
}

static void a_scan_leaves_the_working_set(void **state)
{
    (void)state;
    const struct {
        enum disk_op op;
        uint64_t offset, request_bytes;
    } scans[] = {
        {DISK_READ, GIB, 64 * KIB}, {DISK_READ, GIB, KIB}, {DISK_READ, GIB + 512, PAGE}, {DISK_WRITE, GIB, MIB}};
    for (enum pageout_policy policy = 0; policy < PAGEOUT_POLICIES; policy++) {
        for (size_t at = 0; at < COUNT_OF(scans); at++) {
            struct bed_disk *disk = one_disk(MEMORY_BYTES, (struct disk_config){.pageout = policy});
            heat(disk);
            pass_over(disk, scans[at].op, scans[at].offset, 4 * MEMORY_BYTES, scans[at].request_bytes);
            double expected = policy == PAGEOUT_LRU;
            EXPECT_WITHIN(pageout_policy_name(policy), hot_share_lost(disk), expected, expected + 0.01);
            testbed_destroy(disk->bed);
        }
    }
}

static void the_default_misses_no_more_than_one_pass(void **state)
{
    (void)state;
    for (enum trace trace = 0; trace < TRACES; trace++) {
        double ours = (double)trace_replay(trace, (struct disk_config){0}, 1).reads;
        double theirs = (double)trace_replay(trace, (struct disk_config){.pageout = PAGEOUT_ONE_PASS}, 1).reads;
        EXPECT_WITHIN(trace_name(trace), ours / theirs, 0, trace == LOOP ? 0.6 : 1.01);
    }
}

static void a_miss_gets_past_more_dirty_frames_than_one_scan_sees(void **state)
{
    (void)state;
    for (enum pageout_policy policy = 0; policy < PAGEOUT_POLICIES; policy++) {
        struct bed_disk *disk = one_disk(64 * MIB, (struct disk_config){.pageout = policy, .max_rate = 4 * KIB});
        pass_over(disk, DISK_WRITE, 0, 20 * MIB, MIB);
        for (uint64_t offset = GIB; offset < GIB + 48 * MIB; offset += MIB)
            EXPECT_WITHIN(pageout_policy_name(policy), testbed_perform(disk, DISK_READ, offset, MIB), 0, 50e6);
        testbed_destroy(disk->bed);
    }
}

static void a_spill_writes_only_under_pressure(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(MEMORY_BYTES, (struct disk_config){.policy = testbed_policy(true)});
    pass_over(disk, DISK_WRITE, 0, MEMORY_BYTES * 3 / 4, 64 * KIB);
    testbed_perform(disk, DISK_SYNC, 0, 0);
    testbed_run_for(disk->bed, 100 * TESTBED_DELAY_NS);
    assert_int_equal(disk->stores[0].counts.writes, 0);
    pass_over(disk, DISK_WRITE, GIB, MEMORY_BYTES / 2, 64 * KIB);
    testbed_run_for(disk->bed, 100 * TESTBED_DELAY_NS);
    assert_in_range(disk->stores[0].counts.written_bytes, MEMORY_BYTES / 4, MEMORY_BYTES / 2);
    testbed_destroy(disk->bed);
}

static void a_spill_keeps_its_hot_pages_through_a_flood(void **state)
{
    (void)state;
    for (enum pageout_policy policy = 0; policy <= PAGEOUT_SECOND_LAP; policy++) {
        struct bed_disk *disk =
            one_disk(MEMORY_BYTES, (struct disk_config){.policy = testbed_policy(true), .pageout = policy});
        heat(disk);
        uint64_t began_ns = disk->bed->world.now_ns;
        pass_over(disk, DISK_WRITE, GIB, 8 * MEMORY_BYTES, 64 * KIB);
        double rate =
            (double)disk->stores[0].counts.written_bytes * SECOND_NS / (double)(disk->bed->world.now_ns - began_ns);
        EXPECT_WITHIN(pageout_policy_name(policy), rate, 80e6, 102e6);
        EXPECT_WITHIN(pageout_policy_name(policy), hot_share_lost(disk), 0, 0.01);
        testbed_destroy(disk->bed);
    }
}

static void a_spill_does_not_write_what_keeps_changing(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(MEMORY_BYTES, (struct disk_config){.policy = testbed_policy(true)});
    for (uint64_t cold = 0; cold < 4 * MEMORY_BYTES; cold += MIB) {
        pass_over(disk, DISK_WRITE, 0, HOT_BYTES, 64 * KIB);
        pass_over(disk, DISK_WRITE, GIB + cold, MIB, 64 * KIB);
    }
    assert_in_range(disk->stores[0].counts.written_bytes, 3 * MEMORY_BYTES, 4 * MEMORY_BYTES);
    testbed_destroy(disk->bed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_scan_leaves_the_working_set),
        cmocka_unit_test(the_default_misses_no_more_than_one_pass),
        cmocka_unit_test(a_miss_gets_past_more_dirty_frames_than_one_scan_sees),
        cmocka_unit_test(a_spill_writes_only_under_pressure),
        cmocka_unit_test(a_spill_keeps_its_hot_pages_through_a_flood),
        cmocka_unit_test(a_spill_does_not_write_what_keeps_changing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
