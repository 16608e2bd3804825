/* A directed case for each rule about epochs. Every power cut and sync here is also checked as in a random run. */
#include "core/writeback/state.h"
#include "deferred.h"
#include "rig.h"

#define BLOCK JOURNAL_BLOCK_BYTES

static void start_with(struct rig *rig, uint64_t disk_bytes, uint64_t memory_bytes)
{
    rig->settings.budget_bytes = memory_bytes;
    rig->settings.disks[0].stores[0].size_bytes = disk_bytes;
    rig->settings.disks[0].stores[0].starts_blank = true;
    rig->settings.disks[0].journal.size_bytes = journal_ample_bytes(memory_bytes);
    start_deferred(rig);
    rig->machine.check_percent = 1;
}

static uint32_t open_epoch(const struct rig *rig)
{
    return cache_open_epoch(disk_cache(rig->host->disk));
}

static uint64_t journaled_bytes(struct rig *rig)
{
    return host_journal_layer(rig->host)->traffic.written_bytes;
}

static void stream(struct rig *rig, uint64_t offset, uint64_t length)
{
    for (uint64_t at = offset; at < offset + length; at += 256 * KIB)
        perform(rig, DISK_WRITE, at, 256 * KIB);
}

/* Writes one new page after another, with a flush after each. Returns how many the open epoch took. */
static uint64_t commit_until_closed(struct rig *rig, uint64_t first_page)
{
    uint64_t pages = 0;
    for (uint32_t epoch = open_epoch(rig); open_epoch(rig) == epoch; pages++) {
        assert_int_equal(perform(rig, DISK_WRITE, (first_page + pages) * PAGE, PAGE), 0);
        perform(rig, DISK_FLUSH, 0, 0);
    }
    return pages;
}

static void flush_and_fua_do_not_wait_for_dead_stores(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    hang(rig, 2 * DELAY_NS);
    host_journal_layer(rig->host)->hung_until_ns = rig->layer->hung_until_ns;
    span_a_flush(rig);
    machine_run_for(&rig->machine, DELAY_NS + MOMENT_NS);
    uint64_t began_ns = rig->world.now_ns;
    assert_int_equal(machine_perform(&rig->machine, rig->host, (struct order){DISK_WRITE, DISK_FUA, .length = PAGE}),
                     0);
    perform(rig, DISK_FLUSH, 0, 0);
    assert_int_equal(rig->world.now_ns, began_ns);
    stop(rig);
}

static void fua_is_a_write_and_then_a_flush(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    uint64_t before = journaled_bytes(rig);
    const struct order fua = {DISK_WRITE, DISK_FUA, .length = PAGE};
    perform(rig, DISK_WRITE, PAGE, PAGE);
    machine_perform(&rig->machine, rig->host, fua);
    perform(rig, DISK_SYNC, 0, 0);
    assert_int_equal(journaled_bytes(rig), before);
    machine_perform(&rig->machine, rig->host, fua);
    perform(rig, DISK_WRITE, PAGE, PAGE);
    perform(rig, DISK_SYNC, 0, 0);
    assert_true(journaled_bytes(rig) > before);
    stop(rig);
}

static void a_stream_is_written_once(void **state)
{
    struct rig *rig = *state;
    start_with(rig, 4 * MIB, MIB);
    uint64_t before = journaled_bytes(rig);
    stream(rig, 0, 4 * MIB);
    perform(rig, DISK_SYNC, 0, 0);
    assert_int_equal(journaled_bytes(rig), before);
    assert_int_equal(rig->layer->traffic.written_bytes, 4 * MIB);
    stop(rig);
}

static void a_flush_after_a_stream_closes_the_epoch(void **state)
{
    struct rig *rig = *state;
    start_with(rig, 10 * MIB, 64 * MIB);
    uint64_t before = journaled_bytes(rig);
    for (uint32_t epoch = 0; epoch < 2; epoch++) {
        stream(rig, epoch * 5 * MIB, 5 * MIB);
        assert_int_equal(open_epoch(rig), epoch);
        perform(rig, DISK_FLUSH, 0, 0);
        assert_int_equal(open_epoch(rig), epoch + 1);
    }
    perform(rig, DISK_SYNC, 0, 0);
    assert_int_equal(journaled_bytes(rig), before);
    stop(rig);
}

static void a_commit_takes_only_the_start_of_a_stream_through_the_journal(void **state)
{
    struct rig *rig = *state;
    start_with(rig, 13 * MIB, 64 * MIB);
    span_a_flush(rig);
    perform(rig, DISK_FLUSH, 0, 0);
    stream(rig, MIB, 12 * MIB);
    span_a_flush(rig);
    perform(rig, DISK_SYNC, 0, 0);
    assert_in_range(journaled_bytes(rig), 4 * MIB, 4 * MIB + 256 * KIB);
    stop(rig);
}

static void overwrites_merge(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    uint64_t before = journaled_bytes(rig);
    for (int i = 0; i < 100; i++)
        span_a_flush(rig);
    perform(rig, DISK_SYNC, 0, 0);
    assert_int_equal(rig->layer->traffic.written_bytes, 2 * PAGE);
    /* Beside the pages: the witnesses, their list, the commit and the retirement. */
    assert_int_equal(journaled_bytes(rig) - before, 2 * PAGE + 4 * BLOCK);
    stop(rig);
}

static void an_epoch_closes_by_age_also_under_a_new_worker(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    span_a_flush(rig);
    machine_run_for(&rig->machine, DELAY_NS / 2);
    machine_kill_worker(&rig->machine);
    machine_run_for(&rig->machine, DELAY_NS / 2 - MOMENT_NS);
    assert_int_equal(open_epoch(rig), 0);
    assert_in_range(stats_of(rig->host).behind_ns, DELAY_NS - 2 * MOMENT_NS, DELAY_NS);
    machine_run_for(&rig->machine, 2 * MOMENT_NS);
    assert_int_equal(stats_of(rig->host).behind_ns, 0);
    machine_cut_power(&rig->machine);
    stop(rig);
}

static void an_epoch_closes_at_a_quarter_of_the_memory(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    assert_int_equal(commit_until_closed(rig, 0) * PAGE, rig->settings.budget_bytes / 4);
    stop(rig);
}

static void shrink_journal(struct rig *rig)
{
    rig->settings.budget_bytes = 8 * MIB;
    rig->settings.disks[0].journal.size_bytes = JOURNAL_MIN_BYTES;
}

static void an_epoch_closes_at_the_capacity_of_the_journal(void **state)
{
    struct rig *rig = *state;
    shrink_journal(rig);
    start_deferred(rig);
    assert_in_range(commit_until_closed(rig, 0) * PAGE, JOURNAL_MIN_BYTES * 3 / 4, JOURNAL_MIN_BYTES);
    stop(rig);
}

static void an_epoch_closes_when_a_writer_lacks_frames(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_READ, 0, MIB);
    for (uint64_t offset = 0; offset < MIB; offset += PAGE)
        client_pin(rig->host, offset, offset ? PAGE : 0, DELAY_NS / 2);
    assert_int_equal(open_epoch(rig), 0);
    assert_in_range(perform(rig, DISK_WRITE, 2 * MIB, 8 * PAGE), 1, MOMENT_NS);
    stop(rig);
}

static void an_epoch_closes_before_its_zeroes_fill_the_range_table(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    for (uint64_t page = 0; !open_epoch(rig); page += 2) {
        assert_int_equal(perform(rig, DISK_ZERO, page * PAGE, PAGE), 0);
        perform(rig, DISK_FLUSH, 0, 0);
    }
    assert_true(cache_range_count(disk_cache(rig->host->disk)) < RANGE_SLOTS);
    run_to(rig, CUT_APPLYING);
    machine_cut_power(&rig->machine);
    assert_int_equal(rig->world.tally.replays, 1);
    stop(rig);
}

static void the_statistics_count_what_the_journal_still_lacks(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    assert_int_equal(stats_of(rig->host).unjournaled_bytes, 0);
    span_a_flush(rig);
    assert_int_equal(stats_of(rig->host).unjournaled_bytes, 2 * PAGE);
    run_to(rig, CUT_APPLYING);
    assert_int_equal(stats_of(rig->host).unjournaled_bytes, 0);
    assert_int_equal(stats_of(rig->host).dirty_bytes, 2 * PAGE);
    stop(rig);
}

static void neighbouring_zeroes_share_a_record(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    for (uint64_t page = 0; page < 16; page++) {
        perform(rig, DISK_WRITE, (page + 1) * PAGE, PAGE);
        perform(rig, DISK_FLUSH, 0, 0);
        perform(rig, DISK_ZERO, page * PAGE, PAGE);
    }
    assert_int_equal(open_epoch(rig), 0);
    assert_int_equal(cache_range_count(disk_cache(rig->host->disk)), 1);
    run_to(rig, CUT_APPLYING);
    machine_cut_power(&rig->machine);
    assert_int_equal(rig->world.tally.replays, 1);
    stop(rig);
}

static void a_zero_leaves_alone_a_neighbour_that_was_written_over(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    const uint64_t written_pages[] = {4, 11};
    for (uint64_t side = 0; side < 2; side++) {
        uint64_t start = 16 * side * PAGE;
        perform(rig, DISK_ZERO, start + 4 * PAGE, 8 * PAGE);
        perform(rig, DISK_WRITE, start + written_pages[side] * PAGE, PAGE);
        perform(rig, DISK_ZERO, start + 6 * PAGE, 2 * PAGE);
    }
    assert_int_equal(cache_range_count(disk_cache(rig->host->disk)), 4);
    machine_kill_worker(&rig->machine);
    assert_int_equal(stats_of(rig->host).dirty_bytes, 2 * PAGE);
    stop(rig);
}

static void a_writer_waits_when_no_more_epochs_can_close(void **state)
{
    struct rig *rig = *state;
    shrink_journal(rig);
    rig->settings.disks[0].journal.max_io_bytes = 2 * BLOCK;
    start_deferred(rig);
    hang(rig, SECOND_NS);
    uint64_t pages = 0;
    while (open_epoch(rig) < EPOCH_SLOTS - 1)
        pages = commit_until_closed(rig, 0);
    int outcome;
    park(rig, DISK_WRITE, 0, (pages + 1) * PAGE, &outcome);
    machine_drain(&rig->machine);
    assert_int_equal(outcome, 0);
    machine_kill_worker(&rig->machine);
    stop(rig);
}

static void a_closed_epoch_keeps_its_own_bytes(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    uint8_t closed[2 * PAGE], found[2 * PAGE];
    span_a_flush(rig);
    machine_perform(&rig->machine, rig->host, (struct order){DISK_READ, .length = sizeof closed, .copy = closed});
    run_to(rig, CUT_READ_WITNESSES);
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_ZERO, PAGE, PAGE);
    run_to(rig, CUT_WAITING);
    machine_cut_power(&rig->machine);
    machine_perform(&rig->machine, rig->host, (struct order){DISK_READ, .length = sizeof found, .copy = found});
    assert_memory_equal(found, closed, sizeof closed);
    stop(rig);
}

static void each_step_is_durable_before_the_next(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    const struct medium *journal = &host_journal(rig->host)->medium;
    span_a_flush(rig);
    run_to(rig, CUT_WRITE_COMMIT);
    assert_true(TAILQ_EMPTY(&journal->unflushed) && !deferred_is_committed(rig->host));
    run_to(rig, CUT_FLUSH_COMMIT);
    assert_int_equal(rig->layer->traffic.submitted[STORE_WRITE], 0);
    run_to(rig, CUT_APPLYING);
    assert_true(TAILQ_EMPTY(&journal->unflushed) && deferred_is_committed(rig->host));
    run_to(rig, CUT_WRITE_RETIREMENT);
    assert_true(TAILQ_EMPTY(&rig->store->medium.unflushed) && rig->layer->traffic.written_bytes == 2 * PAGE);
    run_to(rig, CUT_WAITING);
    assert_false(deferred_is_committed(rig->host));
    stop(rig);
}

static void nothing_goes_in_place_until_the_journal_is_retired(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    span_a_flush(rig);
    run_to(rig, CUT_FLUSH_RETIREMENT);
    host_journal_layer(rig->host)->hung_until_ns = rig->world.now_ns + 3 * DELAY_NS;
    perform(rig, DISK_WRITE, 0, 400 * KIB);
    machine_run_for(&rig->machine, 2 * DELAY_NS);
    assert_int_equal(rig->layer->traffic.written_bytes, 2 * PAGE);
    stop(rig);
}

static void a_replayed_zero_spares_a_member_that_had_finished(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = &rig->settings.disks[0];
    disk->stores[0].size_bytes = 16 * PAGE;
    disk->stores[1] = disk->stores[0];
    disk->store_count = 2;
    disk->stripe_bytes = PAGE;
    start_deferred(rig);
    perform(rig, DISK_ZERO, 0, 8 * PAGE);
    perform(rig, DISK_WRITE, 0, 8 * PAGE);
    break_store(rig, 1 << STORE_ZERO, DELAY_NS + 3 * MOMENT_NS);
    machine_run_for(&rig->machine, DELAY_NS + MOMENT_NS);
    assert_int_equal(stats_of(rig->host).dirty_bytes, 4 * PAGE);
    machine_kill_worker(&rig->machine);
    machine_run_for(&rig->machine, MOMENT_NS);
    assert_true(deferred_is_committed(rig->host));
    machine_cut_power(&rig->machine);
    stop(rig);
}

static void a_worker_may_die_at_any_store_of_an_epoch(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stores[0].size_bytes = 16 * PAGE;
    uint64_t stores = 0;
    for (bool died = true; died;) {
        start_deferred(rig);
        rig->machine.fence_ns = LATENCY_NS;
        rig->machine.worker.arena_writes_to_live = ++stores / 4 + 1;
        for (uint64_t round = 0; round < 2 && !rig->world.tally.deaths; round++) {
            attempt(rig, DISK_WRITE, 512, 2 * PAGE);
            attempt(rig, DISK_FLUSH, 0, 0);
            attempt(rig, DISK_ZERO, (1 + 2 * round) * PAGE, PAGE);
            client_submit(rig->host, (struct order){.op = DISK_SYNC});
        }
        while (rig->host->request_count)
            machine_step(&rig->machine, NEVER_NS);
        died = rig->world.tally.deaths;
        machine_run_for(&rig->machine, stores % 4 * 3 * LATENCY_NS);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
    assert_true(stores > 100);
}

static void a_flood_of_commits_stays_within_twice_the_delay(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = rig->settings.disks;
    disk->delay_ns = SECOND_NS;
    disk->stores[0].bytes_per_second = disk->journal.bytes_per_second = 10 * MIB;
    start_with(rig, 24 * MIB, 64 * MIB);
    uint64_t worst_ns = 0;
    for (uint64_t offset = 0; offset < 24 * MIB; offset += 64 * KIB) {
        perform(rig, DISK_WRITE, offset, 64 * KIB);
        perform(rig, DISK_FLUSH, 0, 0);
        worst_ns = MAX(worst_ns, stats_of(rig->host).behind_ns);
    }
    while (stats_of(rig->host).behind_ns) {
        worst_ns = MAX(worst_ns, stats_of(rig->host).behind_ns);
        machine_run_for(&rig->machine, MOMENT_NS);
    }
    assert_in_range(worst_ns, 1, 2 * disk->delay_ns);
    machine_destroy(&rig->machine);
}

static void the_rate_cap_does_not_stall_a_sync_between_epochs(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].max_rate = MIB;
    start_deferred(rig);
    perform(rig, DISK_WRITE, 0, 4 * PAGE);
    run_to(rig, CUT_IN_PLACE);
    perform(rig, DISK_WRITE, 8 * PAGE, PAGE);
    assert_in_range(perform(rig, DISK_SYNC, 0, 0), 1, MOMENT_NS);
    stop(rig);
}

static void a_later_zero_does_not_keep_a_store_failing(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    run_to(rig, CUT_IN_PLACE);
    break_store(rig, EVERY_STORE_OP, MOMENT_NS);
    perform(rig, DISK_ZERO, PAGE, PAGE);
    run_to(rig, CUT_WAITING);
    assert_true(stats_of(rig->host).stores[0].errors > 0);
    assert_int_equal(stats_of(rig->host).stores[0].error, 0);
    stop(rig);
}

static void a_store_that_hangs_on_a_witness_is_blamed_itself(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    span_a_flush(rig);
    hang(rig, TIMEOUT_NS + DELAY_NS);
    assert_int_equal(attempt(rig, DISK_SYNC, 0, 0), -ETIMEDOUT);
    assert_int_equal(stats_of(rig->host).stores[0].error, -ETIMEDOUT);
    assert_int_equal(stats_of(rig->host).journal.error, 0);
    run_to(rig, CUT_WAITING);
    assert_int_equal(stats_of(rig->host).stores[0].error, 0);
    stop(rig);
}

static void a_commit_waits_until_the_host_allows_it(void **state)
{
    struct rig *rig = *state;
    start_deferred(rig);
    span_a_flush(rig);
    rig->host->commit_error = -EIO;
    struct fault_layer *journal = host_journal_layer(rig->host);
    journal->trouble_began_ns = rig->world.now_ns;
    journal->trouble_ended_ns = rig->world.now_ns + 2 * TIMEOUT_NS;
    assert_int_equal(attempt(rig, DISK_SYNC, 0, 0), -EIO);
    assert_int_equal(stats_of(rig->host).journal.error, -EIO);
    assert_false(deferred_is_committed(rig->host) || rig->layer->traffic.written_bytes);
    rig->host->commit_error = 0;
    run_to(rig, CUT_WAITING);
    assert_int_equal(stats_of(rig->host).journal.error, 0);
    stop(rig);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(flush_and_fua_do_not_wait_for_dead_stores),
        CASE(fua_is_a_write_and_then_a_flush),
        CASE(a_stream_is_written_once),
        CASE(a_flush_after_a_stream_closes_the_epoch),
        CASE(a_commit_takes_only_the_start_of_a_stream_through_the_journal),
        CASE(overwrites_merge),
        CASE(an_epoch_closes_by_age_also_under_a_new_worker),
        CASE(an_epoch_closes_at_a_quarter_of_the_memory),
        CASE(an_epoch_closes_at_the_capacity_of_the_journal),
        CASE(an_epoch_closes_when_a_writer_lacks_frames),
        CASE(an_epoch_closes_before_its_zeroes_fill_the_range_table),
        CASE(the_statistics_count_what_the_journal_still_lacks),
        CASE(neighbouring_zeroes_share_a_record),
        CASE(a_zero_leaves_alone_a_neighbour_that_was_written_over),
        CASE(a_writer_waits_when_no_more_epochs_can_close),
        CASE(a_closed_epoch_keeps_its_own_bytes),
        CASE(each_step_is_durable_before_the_next),
        CASE(nothing_goes_in_place_until_the_journal_is_retired),
        CASE(a_replayed_zero_spares_a_member_that_had_finished),
        CASE(a_worker_may_die_at_any_store_of_an_epoch),
        CASE(a_flood_of_commits_stays_within_twice_the_delay),
        CASE(the_rate_cap_does_not_stall_a_sync_between_epochs),
        CASE(a_later_zero_does_not_keep_a_store_failing),
        CASE(a_store_that_hangs_on_a_witness_is_blamed_itself),
        CASE(a_commit_waits_until_the_host_allows_it),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
