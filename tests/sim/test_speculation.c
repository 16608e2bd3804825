/* What read-ahead and reads in the background gain and what they cost, on the virtual clock. */
#include "expect.h"
#include "load.h"
#include "traces.h"

static struct bed_disk *one_disk(struct store_timing model, struct disk_config config)
{
    return testbed_add_disk(testbed_create(64 * MIB, 1, 1), model, config);
}

/* The share of the stores' bandwidth that a new stream has, once it has read for half a second. */
static double stream_share(struct bed_disk *disk)
{
    struct load reader = {disk, DISK_READ, .request_bytes = 32 * KIB, .start = 32 * GIB};
    load_start(&reader);
    testbed_run_for(disk->bed, SECOND_NS / 2);
    load_begin_window(&reader);
    testbed_run_for(disk->bed, SECOND_NS / 2);
    double bytes_per_second = load_bytes_per_second(&reader);
    load_stop(&reader);
    return bytes_per_second / (double)disk->stores[0].model.bytes_per_second / testbed_stats(disk).store_count;
}

static void short_runs_are_not_read_ahead_but_a_stream_after_them_is(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(CLOUD_DISK, (struct disk_config){0});
    uint64_t asked_bytes = 0;
    for (uint64_t run = 0; run < 200; run++)
        for (uint64_t step = 0; step < 2 + run * 3 % 5; step++, asked_bytes += 32 * KIB)
            testbed_perform(disk, DISK_READ, run * 4 * MIB + step * 32 * KIB, 32 * KIB);
    assert_in_range(disk->stores[0].counts.read_bytes, asked_bytes, asked_bytes + asked_bytes / 10);
    EXPECT_WITHIN("the stream", stream_share(disk), 0.95, 1.05);
    testbed_destroy(disk->bed);
}

static void a_stream_of_reads_fills_every_kind_of_store(void **state)
{
    (void)state;
    const struct {
        struct store_timing model;
        uint64_t stripe_bytes;
    } cases[] = {
        {USB_STICK, 0}, {SEEKING_DISK, 0}, {UNSTEADY_DISK, 0}, {METERED_VOLUME(500), 0}, {CLOUD_DISK, 64 * KIB}};
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        struct bed_disk *disk = one_disk(cases[at].model, (struct disk_config){.stripe_bytes = cases[at].stripe_bytes});
        EXPECT_WITHIN(cases[at].model.name, stream_share(disk), 0.9, 1.05);
        testbed_destroy(disk->bed);
    }
}

static void random_reads_in_a_window_do_not_keep_its_stream_going(void **state)
{
    (void)state;
    double read_bytes = (double)mixed_trace_replay(PARTIAL_PAGES, (struct disk_config){0}, 1);
    EXPECT_WITHIN("over plain LRU", read_bytes / (double)mixed_trace_replay(PARTIAL_PAGES, PLAIN_LRU, 1), 0.9, 1.02);
}

static void a_mix_of_everything_reads_less_than_plain_lru(void **state)
{
    (void)state;
    double read_bytes = (double)mixed_trace_replay(ALL_AND_SCANS, (struct disk_config){0}, 1);
    EXPECT_WITHIN("over plain LRU", read_bytes / (double)mixed_trace_replay(ALL_AND_SCANS, PLAIN_LRU, 1), 0.5, 1);
}

static void loading_in_the_background_yields_to_misses(void **state)
{
    (void)state;
    struct bed_disk *disk = one_disk(CLOUD_DISK, (struct disk_config){0});
    struct load reader = {disk, DISK_READ, PAGE, .start = 32 * GIB, .random_bytes = 32 * GIB};
    struct load loader = {disk, DISK_PREFETCH, .request_bytes = 2 * MIB, .flags = DISK_BACKGROUND};
    load_start(&reader);
    testbed_run_for(disk->bed, SECOND_NS / 10);
    double idle_ns = (double)load_wait_ns(&reader, 0.99);
    load_begin_window(&reader);
    load_start(&loader);
    testbed_run_for(disk->bed, SECOND_NS / 2);
    EXPECT_WITHIN("a miss", (double)load_wait_ns(&reader, 0.99) / idle_ns, 1, 2);
    EXPECT_WITHIN("the loader", load_bytes_per_second(&loader), 20e6, 100e6);
    load_stop(&loader);
    load_stop(&reader);
    testbed_destroy(disk->bed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(short_runs_are_not_read_ahead_but_a_stream_after_them_is),
        cmocka_unit_test(a_stream_of_reads_fills_every_kind_of_store),
        cmocka_unit_test(random_reads_in_a_window_do_not_keep_its_stream_going),
        cmocka_unit_test(a_mix_of_everything_reads_less_than_plain_lru),
        cmocka_unit_test(loading_in_the_background_yields_to_misses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
