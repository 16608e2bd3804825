/* The flusher, the window, the throttle and the budget, on the virtual clock. No case sets anything for its store. */
#include "expect.h"
#include "flood.h"

#define MOMENT_NS (500 * MILLISECOND_NS) /* long for the stores, and short for the delay */

static struct bed_disk *one_disk(uint64_t memory_bytes, struct store_timing model, struct disk_config config)
{
    return testbed_add_disk(testbed_create(memory_bytes, 1, 1), model, config);
}

static void write_pages(struct bed_disk *disk, uint64_t offset, uint64_t length)
{
    for (uint64_t at = offset; at < offset + length; at += PAGE)
        testbed_perform(disk, DISK_WRITE, at, PAGE);
}

static void wakes_at_the_high_mark_and_drains_to_the_low_one(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(16 * MIB, CLOUD_DISK, (struct disk_config){0});
    struct disk_stats marks = testbed_stats(disk);
    for (uint64_t start = 0; start < 2 * GIB; start += GIB) {
        disk->stores[0].counts.writes = 0;
        write_pages(disk, start + PAGE, marks.dirty_high_bytes - testbed_stats(disk).dirty_bytes - PAGE);
        testbed_run_for(disk->bed, MOMENT_NS);
        assert_int_equal(disk->stores[0].counts.writes, 0);
        write_pages(disk, start, PAGE);
        testbed_run_for(disk->bed, MOMENT_NS);
        assert_in_range(testbed_stats(disk).dirty_bytes, marks.dirty_low_bytes - 256 * KIB, marks.dirty_low_bytes);
    }
    testbed_destroy(disk->bed);
}

static void writes_at_the_delay_only_what_is_left(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(16 * MIB, CLOUD_DISK, (struct disk_config){0});
    write_pages(disk, GIB, MIB);
    testbed_perform(disk, DISK_TRIM, GIB, MIB);
    for (uint64_t waited_ns = MOMENT_NS; waited_ns < TESTBED_DELAY_NS; waited_ns += MOMENT_NS) {
        write_pages(disk, 0, 64 * KIB);
        testbed_run_for(disk->bed, MOMENT_NS);
    }
    assert_int_equal(disk->stores[0].counts.writes, 0);
    testbed_run_for(disk->bed, 2 * MOMENT_NS);
    assert_int_equal(disk->stores[0].counts.written_bytes, 64 * KIB);
    assert_int_equal(testbed_stats(disk).dirty_bytes, 0);
    testbed_destroy(disk->bed);
}

static void old_data_does_not_starve_behind_a_flood(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(16 * MIB, USB_STICK, (struct disk_config){0});
    struct load stream = {disk, DISK_WRITE, .request_bytes = 64 * KIB, .start = GIB};
    struct load below = {disk, DISK_WRITE, PAGE, .random_bytes = GIB, .pause_ns = 20 * MILLISECOND_NS};
    struct load above = {disk, DISK_WRITE, PAGE, .start = 32 * GIB, .pause_ns = 50 * MILLISECOND_NS};
    struct load *loads[] = {&stream, &below, &above};
    for (size_t at = 0; at < COUNT_OF(loads); at++)
        load_start(loads[at]);
    for (int moments = 0; moments < 30; moments++) {
        testbed_run_for(disk->bed, MOMENT_NS);
        assert_in_range(testbed_stats(disk).oldest_dirty_ns, 1, TESTBED_DELAY_NS);
    }
    for (size_t at = 0; at < COUNT_OF(loads); at++)
        load_stop(loads[at]);
    testbed_destroy(disk->bed);
}

static void shuffled_pages_merge_in_offset_order_across_stripe_pieces(void **state)
{
    (void)state;
    enum { PAGES = 1024, COPRIME = 389 };
    for (uint64_t stripe_bytes = 0; stripe_bytes <= 8 * KIB; stripe_bytes += 8 * KIB) {
        struct bed_disk *disk = one_disk(64 * MIB, SEEKING_DISK, (struct disk_config){.stripe_bytes = stripe_bytes});
        for (uint64_t step = 0; step < PAGES; step++)
            write_pages(disk, step * COPRIME % PAGES * PAGE, PAGE);
        testbed_perform(disk, DISK_FLUSH, 0, 0);
        unsigned members = testbed_stats(disk).store_count;
        for (unsigned member = 0; member < members; member++) {
            struct store_counts counts = disk->stores[member].counts;
            assert_int_equal(counts.written_bytes, PAGES * PAGE / members);
            /* The first two writes are probes, and the third ends where a long one would have. */
            assert_in_range(counts.written_bytes / (counts.writes - 2), 64 * KIB, MIB);
            assert_int_equal(counts.backward_writes, 0);
        }
        testbed_destroy(disk->bed);
    }
}

static void every_device_is_kept_busy_and_reads_get_through(void **state)
{
    (void)state;
    /* A read waits behind two writes at least, which is long on a USB stick; on a seeking disk it costs two seeks. */
    const struct {
        struct store_timing model;
        double read_slowdown, share_with_reads;
    } cases[] = {{USB_STICK, 12, 0.88},   {DISTANT_DISK, 2, 0.95}, {CLOUD_DISK, 2, 0.95},
                 {UNSTEADY_DISK, 2, 0.9}, {SEEKING_DISK, 4, 0.25}, {NVME_DISK, 4, 0.95}};
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        const char *name = cases[at].model.name;
        struct flood_result result = flood_measure(cases[at].model, 1);
        EXPECT_WITHIN(name, result.share, 0.95, 1.01);
        EXPECT_WITHIN(name, result.longest_write_ns, 0, 30 * MILLISECOND_NS);
        EXPECT_WITHIN(name, result.share_with_reads, cases[at].share_with_reads, 1.01);
        EXPECT_WITHIN(name, (double)result.busy_read_ns / result.idle_read_ns, 1, cases[at].read_slowdown);
    }
}

static void the_window_follows_a_device_that_changes(void **state)
{
    (void)state;
    const struct store_timing changes[] = {
        {"as it starts", 100000000, .latency_ns = 2 * MILLISECOND_NS},
        {"less bandwidth", 20000000, .latency_ns = 2 * MILLISECOND_NS},
        {"more bandwidth", 100000000, .latency_ns = 2 * MILLISECOND_NS},
        {"more latency", 100000000, .latency_ns = 10 * MILLISECOND_NS},
    };
    struct bed_disk *disk = one_disk(64 * MIB, changes[0], (struct disk_config){0});
    struct load writer = {disk, DISK_WRITE, .request_bytes = 128 * KIB};
    struct load reader = {disk, DISK_READ, PAGE, .start = 32 * GIB, .random_bytes = GIB, .pause_ns = MILLISECOND_NS};
    load_start(&writer);
    load_start(&reader);
    for (const struct store_timing *model = changes; model < changes + COUNT_OF(changes); model++) {
        disk->stores[0].model = *model;
        load_begin_window(&writer);
        testbed_run_for(disk->bed, SECOND_NS);
        load_begin_window(&reader);
        EXPECT_WITHIN(model->name, flood_share_over(disk, SECOND_NS), 0.93, 1.01);
        uint64_t write_ns = 64 * KIB * SECOND_NS / model->bytes_per_second;
        EXPECT_WITHIN(model->name, load_wait_ns(&reader, 0.99), 0, 2 * (model->latency_ns + write_ns));
        EXPECT_WITHIN(model->name, load_wait_ns(&writer, 1), 0, 100 * MILLISECOND_NS);
    }
    load_stop(&reader);
    load_stop(&writer);
    testbed_destroy(disk->bed);
}

static void max_rate_caps_background_writing_but_not_a_flush(void **state)
{
    (void)state;
    const double cap = 0.02; /* of the store's bandwidth */
    struct bed_disk *disk = one_disk(64 * MIB, CLOUD_DISK, (struct disk_config){.max_rate = 2000000});
    /* Time without writes earns no credit, and time without clients lifts no cap. */
    testbed_run_for(disk->bed, 60 * SECOND_NS);
    write_pages(disk, 0, 8 * MIB);
    testbed_run_for(disk->bed, TESTBED_DELAY_NS);
    for (int moments = 0; moments < 4; moments++)
        EXPECT_WITHIN("idle", flood_share_over(disk, MOMENT_NS), 0.95 * cap, 1.05 * cap);

    struct load writer = {disk, DISK_WRITE, .request_bytes = 32 * KIB};
    load_start(&writer);
    for (int moments = 0; moments < 8; moments++)
        EXPECT_WITHIN("flooded", flood_share_over(disk, MOMENT_NS), 0.95 * cap, 1.05 * cap);
    load_stop(&writer);
    double dirty_bytes = (double)testbed_stats(disk).dirty_bytes;
    EXPECT_WITHIN("flush", dirty_bytes / testbed_perform(disk, DISK_FLUSH, 0, 0) * SECOND_NS, 80e6, 105e6);
    testbed_destroy(disk->bed);
}

static void settle(struct store_timing model, unsigned count)
{
    struct bed_disk *disk = one_disk(32 * MIB, model, (struct disk_config){0});
    uint64_t phase_ns = 64 * MIB * SECOND_NS / model.bytes_per_second;
    uint64_t turn_ns = 32 * KIB * SECOND_NS * count / model.bytes_per_second;
    struct load writers[16];
    for (unsigned at = 0; at < count; at++) {
        writers[at] = (struct load){disk, DISK_WRITE, .request_bytes = 32 * KIB, .start = at * GIB};
        load_start(&writers[at]);
    }
    testbed_run_for(disk->bed, phase_ns);
    for (unsigned at = 0; at < count; at++) {
        EXPECT_WITHIN(model.name, load_wait_ns(&writers[at], 1), 0, 3 * turn_ns + 5 * MILLISECOND_NS);
        load_begin_window(&writers[at]);
    }
    testbed_run_for(disk->bed, phase_ns);
    struct disk_stats stats = testbed_stats(disk);
    assert_in_range(stats.dirty_bytes, stats.dirty_throttle_bytes + MIB, stats.dirty_limit_bytes - MIB);
    for (unsigned at = 0; at < count; at++) {
        EXPECT_WITHIN(model.name, load_bytes_per_second(&writers[at]) * count / model.bytes_per_second, 0.9, 1.05);
        EXPECT_WITHIN(model.name, load_wait_ns(&writers[at], 1), 0, 2 * turn_ns + MILLISECOND_NS);
    }
    for (unsigned at = 0; at < count; at++)
        load_stop(&writers[at]);
    testbed_destroy(disk->bed);
}

static void writers_settle_at_the_speed_of_the_store(void **state)
{
    (void)state;
    const struct store_timing models[] = {USB_STICK, CLOUD_DISK, NVME_DISK};
    for (size_t at = 0; at < COUNT_OF(models); at++) {
        settle(models[at], 1);
        settle(models[at], 16);
    }
}

static void a_throttled_writer_is_woken_once_for_many_pages(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(32 * MIB, CLOUD_DISK, (struct disk_config){0});
    struct load writer = {disk, DISK_WRITE, .request_bytes = PAGE};
    load_start(&writer);
    testbed_run_for(disk->bed, MOMENT_NS);
    load_begin_window(&writer);
    testbed_run_for(disk->bed, MOMENT_NS);
    assert_int_equal(load_wait_ns(&writer, 0.85), 0);
    EXPECT_WITHIN("longest write", load_wait_ns(&writer, 1), 1, 2 * MILLISECOND_NS);
    load_stop(&writer);
    testbed_destroy(disk->bed);
}

static void writes_make_way_for_a_flush_that_they_hold_up(void **state)
{
    (void)state;
    struct flood_result result = flood_measure(ELEVATOR_DISK, 1);
    EXPECT_WITHIN("longest write", result.longest_write_ns, 0, 2 * MILLISECOND_NS);
    EXPECT_WITHIN("share", result.share, 0.95, 1.01);
}

static void many_streams_cost_a_seeking_disk_few_seeks(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(64 * MIB, SEEKING_DISK, (struct disk_config){0});
    struct load writers[4];
    for (size_t at = 0; at < COUNT_OF(writers); at++) {
        writers[at] = (struct load){disk, DISK_WRITE, .request_bytes = 32 * KIB, .start = at * GIB};
        load_start(&writers[at]);
    }
    testbed_run_for(disk->bed, MOMENT_NS);
    EXPECT_WITHIN("four streams", flood_share_over(disk, 2 * SECOND_NS), 0.75, 1);
    for (size_t at = 0; at < COUNT_OF(writers); at++)
        load_stop(&writers[at]);
    testbed_destroy(disk->bed);
}

static void a_slow_disk_delays_only_itself(void **state)
{
    (void)state;
    EXPECT_WITHIN("its own window", flood_fast_share(0, 1), 0.97, 1.01);
    EXPECT_WITHIN("one window for both", flood_fast_share(MIB, 1), 0, 0.5);
}

static void dirty_memory_follows_the_drain_rate(void **state)
{
    (void)state;
    struct testbed *bed = testbed_create(32 * MIB, 2, 1);
    struct load slow = {testbed_add_disk(bed, USB_STICK, (struct disk_config){0}), DISK_WRITE, .request_bytes = PAGE};
    struct load fast = {testbed_add_disk(bed, CLOUD_DISK, (struct disk_config){0}), DISK_WRITE, .request_bytes = PAGE};
    load_start(&slow);
    testbed_run_for(bed, 2 * SECOND_NS);
    uint64_t alone_bytes = testbed_stats(slow.disk).dirty_bytes;
    assert_in_range(testbed_stats(slow.disk).resident_bytes, 28 * MIB, 32 * MIB);

    load_start(&fast);
    load_begin_window(&slow);
    testbed_run_for(bed, 4 * SECOND_NS);
    struct disk_stats slow_stats = testbed_stats(slow.disk), fast_stats = testbed_stats(fast.disk);
    assert_in_range(fast_stats.resident_bytes, 15 * MIB, 32 * MIB - slow_stats.resident_bytes);
    EXPECT_WITHIN("shares", (double)fast_stats.dirty_bytes / slow_stats.dirty_bytes, 4, 12);
    EXPECT_WITHIN("while it gives way", load_wait_ns(&slow, 1), 0, 20 * MILLISECOND_NS);

    load_stop(&fast);
    testbed_perform(fast.disk, DISK_FLUSH, 0, 0);
    testbed_run_for(bed, 2 * SECOND_NS);
    assert_in_range(testbed_stats(slow.disk).dirty_bytes, alone_bytes / 3, alone_bytes);
    load_stop(&slow);
    testbed_destroy(bed);
}

static void read_streams(unsigned count)
{
    struct bed_disk *disk = one_disk(64 * MIB, CLOUD_DISK, (struct disk_config){0});
    struct load readers[16];
    for (unsigned at = 0; at < count; at++) {
        readers[at] = (struct load){disk, DISK_READ, .request_bytes = PAGE, .start = at * GIB};
        load_start(&readers[at]);
    }
    testbed_run_for(disk->bed, 2 * SECOND_NS);
    uint64_t used_bytes = 0;
    for (unsigned at = 0; at < count; at++) {
        EXPECT_WITHIN("a stream", load_bytes_per_second(&readers[at]) * count, 85e6, 110e6);
        used_bytes += readers[at].done_bytes;
    }
    assert_in_range(disk->stores[0].counts.read_bytes, used_bytes, used_bytes + 5 * MIB);
    for (unsigned at = 0; at < count; at++)
        load_stop(&readers[at]);
    testbed_destroy(disk->bed);
}

static void reads_ahead_for_each_stream(void **state)
{
    (void)state;
    for (unsigned count = 1; count <= 16; count *= 4)
        read_streams(count);
}

static void reads_nothing_ahead_of_random_reads(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(16 * MIB, CLOUD_DISK, (struct disk_config){0});
    struct load reader = {disk, DISK_READ, .request_bytes = 16 * KIB, .random_bytes = 64 * GIB};
    load_start(&reader);
    testbed_run_for(disk->bed, 4 * SECOND_NS);
    load_stop(&reader);
    assert_in_range(disk->stores[0].counts.read_bytes, 16 * MIB, reader.done_bytes);
    testbed_destroy(disk->bed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wakes_at_the_high_mark_and_drains_to_the_low_one),
        cmocka_unit_test(writes_at_the_delay_only_what_is_left),
        cmocka_unit_test(old_data_does_not_starve_behind_a_flood),
        cmocka_unit_test(shuffled_pages_merge_in_offset_order_across_stripe_pieces),
        cmocka_unit_test(every_device_is_kept_busy_and_reads_get_through),
        cmocka_unit_test(the_window_follows_a_device_that_changes),
        cmocka_unit_test(max_rate_caps_background_writing_but_not_a_flush),
        cmocka_unit_test(writers_settle_at_the_speed_of_the_store),
        cmocka_unit_test(a_throttled_writer_is_woken_once_for_many_pages),
        cmocka_unit_test(writes_make_way_for_a_flush_that_they_hold_up),
        cmocka_unit_test(many_streams_cost_a_seeking_disk_few_seeks),
        cmocka_unit_test(a_slow_disk_delays_only_itself),
        cmocka_unit_test(dirty_memory_follows_the_drain_rate),
        cmocka_unit_test(reads_ahead_for_each_stream),
        cmocka_unit_test(reads_nothing_ahead_of_random_reads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
