/* A directed case for each rule of docs/internals/write-log.md, and for each refusal of a replay. */
#include "write_log_rig.h"

#include "expect.h"

#include <stdlib.h>

#define SLOW_NS (2 * MILLISECOND_NS)
#define FAST_NS (100 * MICROSECOND_NS)
#define TIMEOUT_NS (30 * SECOND_NS)
#define RECORDS_AT (2 * LOG_PAGE_BYTES)

enum { PAGES = 90, BUFFER_BLOCKS = 64, PLAIN_PAGE = 20 /* it is no witness */ };

static void failed(const char *text)
{
    fail_msg("%s", text);
}

static struct log_rig_settings usual_settings(void)
{
    const struct store_settings slow = {PAGES * LOG_PAGE_BYTES, .block_bytes = 512, .max_io_bytes = MIB,
                                        .bytes_per_second = 100000000, .latency_ns = SLOW_NS};
    return (struct log_rig_settings){
        .member_count = 1,
        .members = {slow, slow},
        .ssd = {MIB, .block_bytes = 4096, .max_io_bytes = MIB, .bytes_per_second = GIB, .latency_ns = FAST_NS},
        .buffer_bytes = BUFFER_BLOCKS * LOG_PAGE_BYTES,
        .tuning = {.delay_ns = 5 * SECOND_NS, .store_timeout_ns = TIMEOUT_NS},
    };
}

static struct log_rig *start_with(void **state, struct log_rig_settings settings)
{
    struct log_rig *rig = *state = allocate(sizeof *rig);
    world_init(&rig->world, 1, failed);
    rig->world.tracing = getenv("TRACE") != NULL;
    log_rig_init(rig, &settings);
    log_rig_start(rig);
    return rig;
}

static struct log_rig *start(void **state)
{
    return start_with(state, usual_settings());
}

static int destroy(void **state)
{
    log_rig_destroy(*state);
    free(*state);
    return 0;
}

static int perform(struct log_rig *rig, struct store_io io, uint64_t first_page, uint64_t page_count)
{
    log_rig_submit(rig, 0, io, first_page, page_count);
    return log_rig_settle(rig);
}

#define WRITE ((struct store_io){.op = STORE_WRITE})
#define BACKGROUND_WRITE ((struct store_io){.op = STORE_WRITE, .is_background = true})
#define READ ((struct store_io){.op = STORE_READ})
#define FLUSH ((struct store_io){.op = STORE_FLUSH})
#define DRAIN ((struct store_io){.op = STORE_FLUSH, .drain = true})

static void commit(struct log_rig *rig, uint64_t page)
{
    assert_int_equal(perform(rig, WRITE, page, 1), 0);
    assert_int_equal(perform(rig, FLUSH, 0, 0), 0);
}

static void make_fail(struct fault_layer *layer, unsigned ops, int error)
{
    layer->fault = (struct store_fault){.ops = ops, .percent = 100, .error = error, .until_ns = NEVER_NS};
}

static uint64_t sent(const struct fault_layer *layer, enum store_op op)
{
    return layer->traffic.submitted[op];
}

static void cut_and_start(struct log_rig *rig)
{
    log_rig_cut_power(rig);
    log_rig_start(rig);
}

/* Changes a byte of a stopped store. */
static void flip(struct fault_layer *layer, uint64_t offset)
{
    layer->model->medium.visible[offset] ^= 1;
    layer->model->medium.durable[offset] ^= 1;
}

static struct write_log_permission as_marked(const struct log_rig *rig)
{
    return (struct write_log_permission){.needed_run = rig->marked_run};
}

static void expect_refusal(struct log_rig *rig, struct write_log_permission permission, int error, const char *words)
{
    uint64_t writes = sent(rig->ssd, STORE_WRITE) + sent(rig->faults, STORE_WRITE);
    assert_int_equal(log_rig_replay(rig, permission), error);
    assert_non_null(strstr(rig->failure.text, words));
    assert_int_equal(sent(rig->ssd, STORE_WRITE) + sent(rig->faults, STORE_WRITE), writes);
}

/* ---- Rule 1: flushes ---- */

static void a_flush_waits_only_for_the_log(void **state)
{
    struct log_rig *rig = start(state);
    uint64_t began_ns = rig->world.now_ns, reads = sent(rig->ssd, STORE_READ);
    commit(rig, PLAIN_PAGE);
    EXPECT_WITHIN("a commit", (double)(rig->world.now_ns - began_ns), 2 * FAST_NS, 2.2 * FAST_NS);
    assert_int_equal(perform(rig, READ, PLAIN_PAGE - 1, 3), 0);
    assert_false(log_rig_is_stored(rig, 0, PLAIN_PAGE));
    assert_int_equal(sent(rig->ssd, STORE_READ), reads);
    cut_and_start(rig);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
}

static void the_flushes_of_all_members_share_one(void **state)
{
    struct log_rig_settings settings = usual_settings();
    settings.member_count = 2;
    struct log_rig *rig = start_with(state, settings);
    uint64_t writes = sent(rig->ssd, STORE_WRITE), flushes = sent(rig->ssd, STORE_FLUSH);
    for (unsigned at = 0; at < 6; at++)
        log_rig_submit(rig, at % 2, WRITE, 3 * at, 1);
    log_rig_settle(rig);
    log_rig_submit(rig, 1, FLUSH, 0, 0);
    assert_int_equal(perform(rig, FLUSH, 0, 0), 0);
    assert_int_equal(sent(rig->ssd, STORE_WRITE), writes + 1);
    assert_int_equal(sent(rig->ssd, STORE_FLUSH), flushes + 1);
    cut_and_start(rig);
}

/* ---- Rules 2 and 3: checkpoints ---- */

static void the_member_is_written_later_and_merged(void **state)
{
    struct log_rig *rig = start(state);
    static const uint64_t pages[] = {23, 27, 21, 25, 22, 20, 22, 26, 21, 24};
    for (size_t at = 0; at < COUNT_OF(pages); at++)
        assert_int_equal(perform(rig, WRITE, pages[at], 1), 0);
    commit(rig, 28);
    log_rig_run_for(rig, 4 * SECOND_NS);
    assert_int_equal(sent(rig->faults, STORE_WRITE), 0);
    log_rig_run_for(rig, 2 * SECOND_NS);
    /* The pacer's first two writes are probes of one page. */
    assert_in_range(sent(rig->faults, STORE_WRITE), 1, 3);
    assert_int_equal(rig->faults->traffic.written_bytes, 9 * LOG_PAGE_BYTES);
    assert_false(write_log_is_needed(rig->buffer_fd));
}

static void the_tail_moves_only_after_the_members_flush(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    rig->may_lose_unflushed = true;
    make_fail(rig->faults, 1U << STORE_FLUSH, -EIO);
    assert_int_equal(perform(rig, DRAIN, 0, 0), -EIO);
    log_rig_run_for(rig, 3 * SECOND_NS);
    assert_true(write_log_is_needed(rig->buffer_fd));
    assert_int_equal(rig->member_error, -EIO);
    assert_int_equal(store_get_status(rig->stores[0]).passed_writes.error, -EIO);
    commit(rig, PLAIN_PAGE + 1);
    cut_and_start(rig);
}

static void a_drain_is_not_satisfied_by_a_later_write(void **state)
{
    struct log_rig_settings settings = usual_settings();
    settings.member_count = 2;
    struct log_rig *rig = start_with(state, settings);
    rig->faults[0].hung_until_ns = rig->world.now_ns + 50 * MILLISECOND_NS;
    for (uint64_t page = 30; page < 42; page++)
        commit(rig, page);
    log_rig_submit(rig, 0, DRAIN, 0, 0);
    log_rig_submit(rig, 0, WRITE, 41, 1);
    log_rig_run_for(rig, MILLISECOND_NS);
    log_rig_submit(rig, 1, FLUSH, 0, 0);
    assert_int_equal(log_rig_settle(rig), 0);
}

static void a_slow_read_sees_what_a_checkpoint_wrote_meanwhile(void **state)
{
    struct log_rig *rig = start(state);
    for (uint64_t page = 20; page < 80; page += 2) {
        commit(rig, page);
        rig->models[0].settings.latency_ns = 8 * SLOW_NS;
        log_rig_submit(rig, 0, READ, page, 2);
        log_rig_run_for(rig, FAST_NS);
        rig->models[0].settings.latency_ns = SLOW_NS;
        assert_int_equal(perform(rig, DRAIN, 0, 0), 0);
    }
}

static void a_full_log_slows_writers_and_fails_none(void **state)
{
    struct log_rig_settings settings = usual_settings();
    settings.members[0].limits.seek_ns = 10 * MILLISECOND_NS;
    struct log_rig *rig = start_with(state, settings);
    uint64_t longest_ns = 0, began_ns = rig->world.now_ns;
    for (uint64_t count = 0; count < 400; count++) {
        uint64_t before_ns = rig->world.now_ns;
        commit(rig, count * 2 % PAGES);
        longest_ns = MAX(longest_ns, count < 100 ? 0 : rig->world.now_ns - before_ns);
    }
    /* A checkpoint of eight pages takes over 80 ms, so a writer that ran into the limit would wait about as long. */
    EXPECT_WITHIN("the longest commit", (double)longest_ns / MILLISECOND_NS, 10, 40);
    EXPECT_WITHIN("the mean commit", (double)(rig->world.now_ns - began_ns) / 400 / MILLISECOND_NS, 9, 12);
}

static void waiting_for_a_hung_member_is_no_wait_on_purpose(void **state)
{
    struct log_rig *rig = start(state);
    rig->faults->hung_until_ns = rig->world.now_ns + TIMEOUT_NS;
    log_rig_submit(rig, 0, WRITE, 0, PAGES);
    log_rig_run_for(rig, 2 * SECOND_NS);
    assert_int_equal(store_pressure(rig->stores[0]), STORE_PRESSURE_FULL);
    log_rig_run_for(rig, TIMEOUT_NS / 2);
    assert_int_equal(store_pressure(rig->stores[0]), STORE_PRESSURE_NONE);
    assert_int_equal(log_rig_settle(rig), 0);
}

/* ---- Rules 4 and 5: skipping the log ---- */

static void a_stream_skips_the_log_and_its_flush_reaches_the_member(void **state)
{
    struct log_rig *rig = start(state);
    uint64_t writes = sent(rig->ssd, STORE_WRITE);
    for (uint64_t page = 20; page < 80; page += 10)
        assert_int_equal(perform(rig, BACKGROUND_WRITE, page, 10), 0);
    assert_int_equal(sent(rig->ssd, STORE_WRITE), writes);
    commit(rig, 2);
    for (uint64_t page = 20; page < 80; page++)
        assert_true(log_rig_is_stored(rig, 0, page));
}

static void a_change_over_a_record_does_not_skip_the_log(void **state)
{
    struct log_rig *rig = start(state);
    static const enum store_op ops[] = {STORE_WRITE, STORE_ZERO};
    for (size_t at = 0; at < COUNT_OF(ops); at++) {
        commit(rig, PLAIN_PAGE);
        log_rig_run_for(rig, 2 * SECOND_NS);
        assert_int_equal(perform(rig, (struct store_io){.op = ops[at], .is_background = true}, PLAIN_PAGE - 1, 3), 0);
        assert_int_equal(perform(rig, FLUSH, 0, 0), 0);
        cut_and_start(rig);
        assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
    }
}

static void a_long_zero_waits_for_the_records_and_witnesses_under_it(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, 0);
    commit(rig, PLAIN_PAGE);
    assert_int_equal(perform(rig, (struct store_io){.op = STORE_ZERO}, 0, 80), 0);
    commit(rig, 85);
    cut_and_start(rig);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE) && log_rig_is_stored(rig, 0, 85));
}

static void a_checkpoints_failed_flush_fails_the_flush_of_what_skipped_the_log(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    log_rig_run_for(rig, 2 * SECOND_NS);
    assert_int_equal(perform(rig, BACKGROUND_WRITE, 40, 10), 0);
    rig->may_lose_unflushed = true;
    make_fail(rig->faults, 1U << STORE_FLUSH, -EIO);
    log_rig_run_for(rig, 4 * SECOND_NS);
    rig->faults->fault.until_ns = 0;
    log_rig_run_for(rig, 4 * SECOND_NS);
    assert_int_equal(perform(rig, FLUSH, 0, 0), -EIO);
    assert_int_equal(perform(rig, FLUSH, 0, 0), 0);
}

/* ---- Rule 6: a log that fails ---- */

static void a_dead_ssd_takes_nothing_with_it(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    make_fail(rig->ssd, ~0U, -EIO);
    commit(rig, PLAIN_PAGE + 1);
    assert_int_equal(rig->marked_run, 0);
    assert_int_equal(store_get_status(rig->stores[0]).tier.error, -EIO);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE) && log_rig_is_stored(rig, 0, PLAIN_PAGE + 1));

    /* It comes back at the next boot, with a record that would undo this. */
    commit(rig, PLAIN_PAGE);
    log_rig_cut_power(rig);
    rig->ssd->fault.until_ns = 0;
    expect_refusal(rig, as_marked(rig), -ESTALE, "has gone on without it");
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
}

static void a_hung_ssd_is_given_up_before_the_timeout(void **state)
{
    struct log_rig *rig = start(state);
    uint64_t began_ns = rig->world.now_ns;
    rig->ssd->hung_until_ns = began_ns + 2 * TIMEOUT_NS;
    commit(rig, PLAIN_PAGE);
    assert_int_equal(rig->log_error, -ETIMEDOUT);
    assert_true(rig->world.now_ns - began_ns < TIMEOUT_NS && log_rig_is_stored(rig, 0, PLAIN_PAGE));

    /* Once it answers again it is emptied, so the next start has nothing to refuse. */
    log_rig_run_for(rig, 2 * TIMEOUT_NS);
    log_rig_cut_power(rig);
    assert_int_equal(log_rig_replay(rig, as_marked(rig)), 0);
}

static void nothing_passes_until_the_marks_are_cleared(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    rig->mark_error = -EROFS;
    rig->is_ssd_gone = true;
    log_rig_kill_worker(rig);
    assert_int_equal(perform(rig, WRITE, PLAIN_PAGE, 1), -EROFS);
    assert_false(log_rig_is_stored(rig, 0, PLAIN_PAGE));
    rig->mark_error = 0;
    commit(rig, PLAIN_PAGE);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
}

/* A replay would take such a write to a witness for another program's, and advise going on without the log. */
static void what_the_log_never_got_is_not_written_while_it_is_needed(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    rig->mark_error = -EROFS;
    make_fail(rig->ssd, ~0U, -EIO);
    assert_int_equal(perform(rig, WRITE, 0, 1), 0);
    assert_int_equal(perform(rig, FLUSH, 0, 0), -EROFS);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
    log_rig_cut_power(rig);
    rig->ssd->fault.until_ns = 0;
    assert_int_equal(log_rig_replay(rig, as_marked(rig)), 0);
}

/* ---- Rule 7: a worker's death ---- */

static void a_new_worker_fills_the_hole_that_the_last_one_left(void **state)
{
    struct log_rig *rig = start(state);
    for (uint64_t page = 20; page < 80; page += 3) {
        commit(rig, page);
        assert_int_equal(perform(rig, WRITE, page + 1, 1), 0);
        log_rig_submit(rig, 0, FLUSH, 0, 0);
        log_rig_run_for(rig, 1);
        log_rig_kill_worker(rig);
        assert_int_equal(perform(rig, READ, page, 1), 0);
        commit(rig, page + 2);
        cut_and_start(rig);
    }
}

/* ---- Rule 8, and the other checks of a replay ---- */

static void a_good_record_after_a_hole_is_normal(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, 2);
    assert_int_equal(perform(rig, WRITE, PLAIN_PAGE, 12), 0);
    log_rig_submit(rig, 0, FLUSH, 0, 0);
    log_rig_run_for(rig, FAST_NS * 3 / 2);
    log_rig_kill_server(rig);
    medium_flush(&rig->ssd->model->medium, NO_FLUSH);
    flip(rig->ssd, RECORDS_AT + 3 * LOG_PAGE_BYTES);
    assert_int_equal(log_rig_replay(rig, as_marked(rig)), 0);
    assert_int_equal(rig->report.data_bytes, LOG_PAGE_BYTES);
}

static void a_hole_that_a_later_record_vouches_for_is_damage(void **state)
{
    struct log_rig *rig = start(state);
    for (uint64_t page = 20; page < 23; page++)
        commit(rig, page);
    log_rig_cut_power(rig);
    for (uint64_t block = 0; block < 4; block++) {
        flip(rig->ssd, RECORDS_AT + block * LOG_PAGE_BYTES + 50);
        expect_refusal(rig, as_marked(rig), -EBADMSG, "it is damaged at byte");
        flip(rig->ssd, RECORDS_AT + block * LOG_PAGE_BYTES + 50);
    }
    flip(rig->ssd, RECORDS_AT + 3 * LOG_PAGE_BYTES);
    assert_int_equal(log_rig_replay(rig, (struct write_log_permission){rig->marked_run, .force = true}), 0);
    assert_true(log_rig_is_stored(rig, 0, 20) && !log_rig_is_stored(rig, 0, 21) && log_rig_is_stored(rig, 0, 22));
}

static void either_copy_of_the_header_is_enough(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    assert_int_equal(perform(rig, DRAIN, 0, 0), 0);
    commit(rig, PLAIN_PAGE + 1);
    log_rig_cut_power(rig);
    flip(rig->ssd, 30);
    flip(rig->ssd, LOG_PAGE_BYTES + 30);
    expect_refusal(rig, as_marked(rig), -EBADMSG, "its header is damaged");
    flip(rig->ssd, LOG_PAGE_BYTES + 30);
    assert_int_equal(log_rig_replay(rig, as_marked(rig)), 0);
    assert_int_equal(rig->report.data_bytes, LOG_PAGE_BYTES);
    log_rig_check_members(rig);
}

static void only_the_marked_run_is_replayed(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    log_rig_cut_power(rig);
    expect_refusal(rig, (struct write_log_permission){.needed_run = 99}, -ESTALE, "has since run with another");
    expect_refusal(rig, (struct write_log_permission){.may_take_over = true}, -ESTALE, "has gone on without it");
    rig->identity = "another disk";
    expect_refusal(rig, (struct write_log_permission){.may_take_over = true}, -EMEDIUMTYPE, "another disk, the disk;");
    assert_int_equal(log_rig_replay(rig, (struct write_log_permission){.force = true}), 0);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE));
}

static void a_blank_log_is_refused_where_one_is_needed(void **state)
{
    struct log_rig *rig = start(state);
    log_rig_cut_power(rig);
    medium_erase(&rig->ssd->model->medium);
    expect_refusal(rig, as_marked(rig), -ENOMEDIUM, "it holds no log");
}

static void another_disks_empty_log_may_be_taken_over(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    log_rig_stop(rig);
    rig->identity = "another disk";
    expect_refusal(rig, as_marked(rig), -EMEDIUMTYPE, "add --force");
    assert_int_equal(log_rig_replay(rig, (struct write_log_permission){.may_take_over = true}), 0);
}

static void a_log_whose_first_record_is_damaged_is_not_taken_for_empty(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, PLAIN_PAGE);
    commit(rig, PLAIN_PAGE + 1);
    log_rig_cut_power(rig);
    flip(rig->ssd, RECORDS_AT + 50);
    expect_refusal(rig, (struct write_log_permission){0}, -ESTALE, "has gone on without it");
    rig->identity = "another disk";
    expect_refusal(rig, (struct write_log_permission){.may_take_over = true}, -EMEDIUMTYPE, "give this disk's own");
}

static void a_member_that_was_written_to_since_is_refused(void **state)
{
    struct log_rig *rig = start(state);
    commit(rig, 0);
    assert_int_equal(perform(rig, DRAIN, 0, 0), 0);
    commit(rig, 0);
    log_rig_cut_power(rig);
    flip(rig->faults, 1100);
    expect_refusal(rig, as_marked(rig), -ESTALE, "has been written to since");
    flip(rig->faults, 1100);
    log_rig_start(rig);
}

static struct log_rig *commit_a_short_last_page(void **state)
{
    struct log_rig_settings settings = usual_settings();
    settings.members[0].size_bytes = PLAIN_PAGE * LOG_PAGE_BYTES + 512;
    settings.members[0].block_bytes = 4096;
    struct log_rig *rig = start_with(state, settings);
    commit(rig, PLAIN_PAGE);
    return rig;
}

static void a_member_may_grow_while_the_buffer_has_its_last_page(void **state)
{
    struct log_rig *rig = commit_a_short_last_page(state);
    log_rig_grow(rig, 0, 16 * KIB);
    assert_int_equal(perform(rig, READ, PLAIN_PAGE, 2), 0);
    commit(rig, PLAIN_PAGE + 2);
    log_rig_stop(rig);
    assert_true(log_rig_is_stored(rig, 0, PLAIN_PAGE) && log_rig_is_stored(rig, 0, PLAIN_PAGE + 2));
}

static void a_member_may_have_grown(void **state)
{
    struct log_rig *rig = commit_a_short_last_page(state);
    uint64_t old_bytes = rig->settings.members[0].size_bytes;
    log_rig_cut_power(rig);
    model_store_grow(rig->models, 16 * KIB);
    uint8_t *added = duplicate(rig->models->medium.durable + old_bytes, 16 * KIB);
    log_rig_start(rig);
    assert_memory_equal(rig->models->medium.durable + old_bytes, added, 16 * KIB);
    free(added);
}

#define CASE(name) cmocka_unit_test_teardown(name, destroy)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_flush_waits_only_for_the_log),
        CASE(the_flushes_of_all_members_share_one),
        CASE(the_member_is_written_later_and_merged),
        CASE(the_tail_moves_only_after_the_members_flush),
        CASE(a_drain_is_not_satisfied_by_a_later_write),
        CASE(a_slow_read_sees_what_a_checkpoint_wrote_meanwhile),
        CASE(a_full_log_slows_writers_and_fails_none),
        CASE(waiting_for_a_hung_member_is_no_wait_on_purpose),
        CASE(a_stream_skips_the_log_and_its_flush_reaches_the_member),
        CASE(a_change_over_a_record_does_not_skip_the_log),
        CASE(a_long_zero_waits_for_the_records_and_witnesses_under_it),
        CASE(a_checkpoints_failed_flush_fails_the_flush_of_what_skipped_the_log),
        CASE(a_dead_ssd_takes_nothing_with_it),
        CASE(a_hung_ssd_is_given_up_before_the_timeout),
        CASE(nothing_passes_until_the_marks_are_cleared),
        CASE(what_the_log_never_got_is_not_written_while_it_is_needed),
        CASE(a_new_worker_fills_the_hole_that_the_last_one_left),
        CASE(a_good_record_after_a_hole_is_normal),
        CASE(a_hole_that_a_later_record_vouches_for_is_damage),
        CASE(either_copy_of_the_header_is_enough),
        CASE(only_the_marked_run_is_replayed),
        CASE(a_blank_log_is_refused_where_one_is_needed),
        CASE(another_disks_empty_log_may_be_taken_over),
        CASE(a_log_whose_first_record_is_damaged_is_not_taken_for_empty),
        CASE(a_member_that_was_written_to_since_is_refused),
        CASE(a_member_may_grow_while_the_buffer_has_its_last_page),
        CASE(a_member_may_have_grown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
