/* A directed case for each rule of store/read_cache/read_cache.h, and for the cache's policy. The rig checks reads. */
#include "read_cache_rig.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { SEGMENT_PAGES = 4, CACHED_PAGES = 64, STORE_PAGES = 1024 };

#define STORE_LATENCY_NS (2 * MILLISECOND_NS)
#define TIMEOUT_NS SECOND_NS
#define MOMENT_NS (50 * MILLISECOND_NS)
#define LONG_NS (60 * SECOND_NS)

/* With these sizes, the header and the saved index take the first segment's room. */
#define DATA_OFFSET (SEGMENT_PAGES * PAGE)

static void failed(const char *text)
{
    fail_msg("%s", text);
}

static int set_up(void **state)
{
    struct cache_rig *rig = *state = allocate(sizeof *rig);
    const struct store_settings store = {.size_bytes = STORE_PAGES * PAGE,
                                         .block_bytes = 512,
                                         .max_io_bytes = MIB,
                                         .bytes_per_second = GIB,
                                         .latency_ns = STORE_LATENCY_NS};
    *rig =
        (struct cache_rig){store, store, .member_count = 1, .segment_pages = SEGMENT_PAGES, .timeout_ns = TIMEOUT_NS};
    rig->ssd_settings.size_bytes = DATA_OFFSET + CACHED_PAGES * PAGE;
    rig->ssd_settings.latency_ns = 100 * MICROSECOND_NS;
    world_init(&rig->world, 1, failed);
    cache_rig_init(rig);
    rig_store_scribble(&rig->members[0], 0, STORE_PAGES * PAGE);
    assert_int_equal(cache_rig_load(rig), READ_CACHE_NEW);
    cache_rig_open(rig);
    return 0;
}

static int tear_down(void **state)
{
    cache_rig_destroy(*state);
    free(*state);
    return 0;
}

static int perform(struct cache_rig *rig, enum store_op op, uint64_t offset, uint64_t length)
{
    const struct rig_request *request = cache_rig_submit(rig, 0, op, offset, length);
    cache_rig_finish_requests(rig);
    return request->io.error;
}

/* Reads the pages one by one, and returns how many the cache answered. */
static uint64_t count_hits(struct cache_rig *rig, uint64_t first_page, uint64_t count)
{
    uint64_t before_bytes = cache_rig_status(rig).hit_bytes;
    for (uint64_t page = first_page; page < first_page + count; page++)
        assert_int_equal(perform(rig, STORE_READ, page * PAGE, PAGE), 0);
    cache_rig_run_for(rig, MOMENT_NS);
    return (cache_rig_status(rig).hit_bytes - before_bytes) / PAGE;
}

static void stop(struct cache_rig *rig)
{
    cache_rig_close(rig);
    assert_int_equal(cache_rig_save(rig), 0);
    cache_rig_cut_power(rig);
}

static void start(struct cache_rig *rig, enum read_cache_finding expected)
{
    assert_int_equal(cache_rig_load(rig), expected);
    cache_rig_open(rig);
}

static void make_fail(struct rig_store *store, unsigned ops, int error)
{
    store->faults.fault = (struct store_fault){.ops = ops, .percent = 100, .error = error, .until_ns = NEVER_NS};
}

/* ---- Never stale ---- */

static void misses_and_flushed_writes_fill_it(void **state)
{
    struct cache_rig *rig = *state;
    assert_int_equal(count_hits(rig, 0, 10), 0);
    perform(rig, STORE_WRITE, 10 * PAGE, 10 * PAGE);
    perform(rig, STORE_FLUSH, 0, 0);
    uint64_t store_reads = rig->members[0].model.traffic.submitted[STORE_READ];
    assert_int_equal(count_hits(rig, 0, 20), 20);
    assert_int_equal(rig->members[0].model.traffic.submitted[STORE_READ], store_reads);
}

static void every_kind_of_change_drops_its_pages(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 20);
    perform(rig, STORE_WRITE, PAGE - 512, 1024);
    perform(rig, STORE_ZERO, 4 * PAGE, PAGE);
    perform(rig, STORE_TRIM, 16 * PAGE, 1000 * PAGE);
    make_fail(&rig->members[0], 1U << STORE_WRITE, -EIO);
    assert_int_equal(perform(rig, STORE_WRITE, 8 * PAGE, 2 * PAGE), -EIO);
    assert_int_equal(count_hits(rig, 0, 20), 20 - 2 - 1 - 4 - 2);
}

static void a_fill_that_a_write_overlapped_is_dropped(void **state)
{
    struct cache_rig *rig = *state;
    cache_rig_submit(rig, 0, STORE_READ, 0, PAGE);
    cache_rig_submit(rig, 0, STORE_WRITE, 0, 512);
    cache_rig_submit(rig, 0, STORE_WRITE, PAGE, 512);
    cache_rig_submit(rig, 0, STORE_READ, PAGE, PAGE);
    cache_rig_finish_requests(rig);
    assert_int_equal(count_hits(rig, 0, 2), 0);
}

static void a_failed_flush_drops_only_what_is_unconfirmed(void **state)
{
    struct cache_rig *rig = *state;
    perform(rig, STORE_WRITE, 0, 6 * PAGE);
    perform(rig, STORE_FLUSH, 0, 0);
    perform(rig, STORE_WRITE, 6 * PAGE, 6 * PAGE);
    make_fail(&rig->members[0], 1U << STORE_FLUSH, -EIO);
    assert_int_equal(perform(rig, STORE_FLUSH, 0, 0), -EIO);
    assert_int_equal(count_hits(rig, 0, 6), 6);
    assert_int_equal(count_hits(rig, 6, 6), 0);
}

static void a_flush_that_overtakes_another_confirms_nothing_yet(void **state)
{
    struct cache_rig *rig = *state;
    perform(rig, STORE_WRITE, 0, 6 * PAGE);
    rig->members[0].model.settings.latency_ns = SECOND_NS;
    cache_rig_submit(rig, 0, STORE_FLUSH, 0, 0);
    cache_rig_run_for(rig, 0);
    rig->members[0].model.settings.latency_ns = STORE_LATENCY_NS;
    cache_rig_submit(rig, 0, STORE_FLUSH, 0, 0);
    cache_rig_run_for(rig, MOMENT_NS);
    cache_rig_close(rig);
    cache_rig_open(rig);
    assert_int_equal(count_hits(rig, 0, 6), 0);
}

static void what_is_not_durable_is_not_saved(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 1, 3);
    perform(rig, STORE_WRITE, 4 * PAGE, 4 * PAGE);
    perform(rig, STORE_ZERO, 8 * PAGE, 4 * PAGE);
    count_hits(rig, 8, 4);
    stop(rig);
    start(rig, READ_CACHE_WARM);
    assert_int_equal(count_hits(rig, 1, 11), 3);
}

static void what_a_crash_left_unflushed_is_made_durable_first(void **state)
{
    struct cache_rig *rig = *state;
    perform(rig, STORE_WRITE, 4 * PAGE, 8 * PAGE);
    cache_rig_close(rig);
    cache_rig_end(rig);
    start(rig, READ_CACHE_UNSAVED);
    assert_true(TAILQ_EMPTY(&rig->members[0].model.medium.unflushed));
}

static void a_refused_trim_needs_no_flush(void **state)
{
    struct cache_rig *rig = *state;
    rig->members[0].model.settings.refused_ops = 1U << STORE_TRIM;
    assert_int_equal(perform(rig, STORE_TRIM, 0, PAGE), -EOPNOTSUPP);
    count_hits(rig, 0, 10);
    stop(rig);
    start(rig, READ_CACHE_WARM);
    assert_int_equal(count_hits(rig, 0, 10), 10);
}

static void the_flag_is_durably_cleared_before_the_first_write(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 10);
    stop(rig);
    start(rig, READ_CACHE_WARM);
    assert_true(TAILQ_EMPTY(&rig->ssd.model.medium.unflushed));
    perform(rig, STORE_WRITE, 5 * PAGE, PAGE);
    perform(rig, STORE_FLUSH, 0, 0);
    cache_rig_cut_power(rig);
    start(rig, READ_CACHE_UNSAVED);
    assert_int_equal(count_hits(rig, 0, 10), 0);
}

static void another_stamp_head_or_sample_makes_it_cold(void **state)
{
    struct cache_rig *rig = *state;
    for (int change = 0; change < 3; change++) {
        assert_int_equal(count_hits(rig, 10, 20), 0);
        stop(rig);
        rig->stamp += change == 0;
        rig->sync.sample_pages = change == 2 ? 4 : 0;
        rig_store_scribble(&rig->members[0], change == 1 ? 0 : 10 * PAGE, 20 * PAGE);
        start(rig, READ_CACHE_OUTDATED);
    }
    assert_int_equal(count_hits(rig, 10, 20), 0);
}

static void it_outlasts_a_worker_but_its_save_does_not(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 10);
    cache_rig_close(rig);
    cache_rig_open(rig);
    assert_int_equal(count_hits(rig, 0, 10), 10);
    cache_rig_close(rig);
    cache_rig_scramble_index(rig);
    cache_rig_open(rig);
    assert_int_equal(count_hits(rig, 0, 10), 2 * SEGMENT_PAGES);
    cache_rig_close(rig);
    assert_int_equal(cache_rig_save(rig), 0);
    assert_true(read_cache_is_saved(rig->index_fd));
    cache_rig_open(rig);
    assert_false(read_cache_is_saved(rig->index_fd));
}

/* ---- A bad SSD costs only time ---- */

static void damaged_and_misplaced_blocks_are_misses(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 8);
    uint8_t *slots = rig->ssd.model.medium.visible + DATA_OFFSET;
    slots[PAGE + 4000] ^= 1;
    memcpy(slots + 2 * PAGE, slots + 3 * PAGE, PAGE);
    assert_int_equal(count_hits(rig, 0, 8), 6);
    assert_int_equal(cache_rig_status(rig).errors, 2);
    assert_int_equal(count_hits(rig, 0, 8), 8);
}

/* The saved index has the checksums, so a page can be passed off as another only by rewriting that. */
static void a_checksum_covers_the_page_and_the_generation(void **state)
{
    struct cache_rig *rig = *state;
    enum { RECORDS_AT = PAGE + 8, RECORD_BYTES = 12 + 12 * SEGMENT_PAGES, FIRST_CHECKSUM_AT = 12 + 8 };
    perform(rig, STORE_ZERO, 0, 8 * PAGE);
    perform(rig, STORE_FLUSH, 0, 0);
    uint32_t checksums[3];
    for (int round = 0; round < 2; round++) {
        count_hits(rig, 0, SEGMENT_PAGES);
        stop(rig);
        const uint8_t *record = rig->ssd.model.medium.visible + RECORDS_AT + round * RECORD_BYTES;
        memcpy(&checksums[round], record + FIRST_CHECKSUM_AT, sizeof *checksums);
        memcpy(&checksums[2], record + FIRST_CHECKSUM_AT + 12, sizeof *checksums);
        assert_int_not_equal(checksums[round], checksums[2]);
        start(rig, READ_CACHE_WARM);
        perform(rig, STORE_ZERO, 0, 8 * PAGE);
        perform(rig, STORE_FLUSH, 0, 0);
    }
    assert_int_not_equal(checksums[0], checksums[1]);
}

static void a_damaged_index_is_not_believed(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 8);
    stop(rig);
    rig_store_scribble(&rig->ssd, PAGE + 2000, 8);
    start(rig, READ_CACHE_WARM);
    assert_int_equal(count_hits(rig, 0, 8), 0);
    stop(rig);
    rig_store_scribble(&rig->ssd, 100, 8);
    start(rig, READ_CACHE_NEW);
}

static void a_hung_ssd_delays_one_read_and_is_used_again(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 40);
    uint64_t began_ns = rig->world.now_ns;
    rig->ssd.faults.hung_until_ns = began_ns + LONG_NS;
    assert_int_equal(count_hits(rig, 0, 50), 0);
    perform(rig, STORE_WRITE, 0, 8 * PAGE);
    perform(rig, STORE_FLUSH, 0, 0);
    assert_in_range(rig->world.now_ns - began_ns, TIMEOUT_NS, TIMEOUT_NS + 4 * MOMENT_NS);
    assert_int_equal(rig->ssd_error, -ETIMEDOUT);
    cache_rig_run_for(rig, LONG_NS);
    assert_int_equal(count_hits(rig, 0, 50), 50);
    count_hits(rig, 50, SEGMENT_PAGES);
    assert_int_equal(rig->ssd_error, 0);
}

static void a_vanished_ssd_is_seldom_tried(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 40);
    make_fail(&rig->ssd, EVERY_STORE_OP, -ENODEV);
    for (int pass = 0; pass < 20; pass++)
        count_hits(rig, 0, 30);
    assert_int_equal(rig->ssd_error, -ENODEV);
    assert_in_range(cache_rig_status(rig).errors, 1, 12);
}

static void a_full_ssd_still_serves_what_it_has(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 20);
    make_fail(&rig->ssd, 1U << STORE_WRITE, -ENOSPC);
    count_hits(rig, 100, 200);
    assert_int_equal(rig->ssd_error, -ENOSPC);
    assert_int_equal(count_hits(rig, 0, 20), 20);
}

/* ---- The policy ---- */

static void a_scan_neither_wipes_nor_wears_it(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 40);
    count_hits(rig, 100, 450);
    for (uint64_t page = 550; page < 1000; page += 10)
        perform(rig, STORE_WRITE, page * PAGE, 10 * PAGE);
    assert_int_equal(cache_rig_status(rig).written_bytes, CACHED_PAGES * PAGE);
    assert_int_equal(count_hits(rig, 0, 40), 40);
}

static void a_new_working_set_replaces_the_coldest(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, CACHED_PAGES);
    for (int pass = 0; pass < 2; pass++)
        for (uint64_t page = 0; page < 24; page++) {
            count_hits(rig, 500 + page, 1);
            assert_int_equal(count_hits(rig, 0, 16), 16);
        }
    assert_int_equal(count_hits(rig, 500, 24), 24);
}

static void rewritten_pages_stay_and_their_room_is_reused(void **state)
{
    struct cache_rig *rig = *state;
    count_hits(rig, 0, 40);
    for (int round = 0; round < 50; round++)
        perform(rig, STORE_WRITE, 0, 8 * PAGE);
    assert_int_equal(count_hits(rig, 0, 40), 40);
}

static void the_ssd_is_written_in_whole_segments(void **state)
{
    struct cache_rig *rig = *state;
    const struct traffic before = rig->ssd.model.traffic, *after = &rig->ssd.model.traffic;
    for (uint64_t page = 0; page < 42; page++)
        count_hits(rig, page * 7, 1);
    assert_int_equal(after->submitted[STORE_WRITE] - before.submitted[STORE_WRITE], 42 / SEGMENT_PAGES);
    assert_int_equal(after->written_bytes - before.written_bytes, 40 * PAGE);
    assert_int_equal(after->submitted[STORE_FLUSH], before.submitted[STORE_FLUSH]);
}

static void the_index_takes_under_half_a_percent(void **state)
{
    (void)state;
    for (uint64_t bytes = READ_CACHE_LEAST_BYTES; bytes <= READ_CACHE_MOST_BYTES; bytes *= 2)
        assert_in_range(read_cache_memory_bytes(bytes), 16 * MIB, 16 * MIB + PAGE + bytes / 200);
}

/* With segments of one page, the saved index has several chunks, and a read needs more transfers than there are. */
static void a_large_index_loses_only_its_damaged_chunk(void **state)
{
    struct cache_rig *rig = *state;
    enum { PAGES = 400, RECORDS_PER_CHUNK = (PAGE - 8) / 24 };
    cache_rig_destroy(rig);
    rig->segment_pages = 1;
    rig->ssd_settings.size_bytes = 2 * MIB;
    cache_rig_init(rig);
    start(rig, READ_CACHE_NEW);
    count_hits(rig, 0, PAGES);
    assert_int_equal(perform(rig, STORE_READ, 0, MIB), 0);
    assert_int_equal(cache_rig_status(rig).hit_bytes, MIB);
    stop(rig);
    rig_store_scribble(&rig->ssd, 2 * PAGE + 100, 8);
    start(rig, READ_CACHE_WARM);
    assert_int_equal(count_hits(rig, 0, PAGES), PAGES - RECORDS_PER_CHUNK);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(misses_and_flushed_writes_fill_it),
        CASE(every_kind_of_change_drops_its_pages),
        CASE(a_fill_that_a_write_overlapped_is_dropped),
        CASE(a_failed_flush_drops_only_what_is_unconfirmed),
        CASE(a_flush_that_overtakes_another_confirms_nothing_yet),
        CASE(what_is_not_durable_is_not_saved),
        CASE(what_a_crash_left_unflushed_is_made_durable_first),
        CASE(a_refused_trim_needs_no_flush),
        CASE(the_flag_is_durably_cleared_before_the_first_write),
        CASE(another_stamp_head_or_sample_makes_it_cold),
        CASE(it_outlasts_a_worker_but_its_save_does_not),
        CASE(damaged_and_misplaced_blocks_are_misses),
        CASE(a_checksum_covers_the_page_and_the_generation),
        CASE(a_damaged_index_is_not_believed),
        CASE(a_hung_ssd_delays_one_read_and_is_used_again),
        CASE(a_vanished_ssd_is_seldom_tried),
        CASE(a_full_ssd_still_serves_what_it_has),
        CASE(a_scan_neither_wipes_nor_wears_it),
        CASE(a_new_working_set_replaces_the_coldest),
        CASE(rewritten_pages_stay_and_their_room_is_reused),
        CASE(the_ssd_is_written_in_whole_segments),
        CASE(the_index_takes_under_half_a_percent),
        CASE(a_large_index_loses_only_its_damaged_chunk),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
