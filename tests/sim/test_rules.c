/*
 * A directed case for each rule about frames and write-back. The oracle and the store check every request as they do
 * in a random run, so a request that returns 0 here has also returned the right bytes, or made them durable.
 */
#include "rig.h"

/* Prepares the disk and kills the worker in the request, once for each arena write that the request makes. */
static void die_at_every_store(struct rig *rig, void (*prepare)(struct rig *rig), struct order order)
{
    uint64_t deaths = 0;
    rig->settings.disks[0].stores[0].size_bytes = 16 * PAGE;
    for (bool died = true; died; deaths += died) {
        start(rig);
        rig->machine.fence_ns = MOMENT_NS;
        prepare(rig);
        rig->machine.worker.arena_writes_to_live = deaths + 1;
        int outcome = machine_perform(&rig->machine, rig->host, order);
        rig->machine.worker.arena_writes_to_live = 0;
        died = rig->world.tally.deaths;
        assert_true(outcome == 0 || (died && outcome == OUTCOME_DIED));
        perform(rig, DISK_READ, 0, 8 * PAGE);
        stop(rig);
    }
    assert_true(deaths > 0);
}

static void write_pages(struct rig *rig)
{
    perform(rig, DISK_WRITE, 0, 4 * PAGE);
}

static void write_one_sector(struct rig *rig)
{
    perform(rig, DISK_WRITE, 512, 512);
}

static void pin_pages(struct rig *rig)
{
    write_pages(rig);
    assert_int_equal(client_pin(rig->host, 0, 4 * PAGE, SECOND_NS), 4 * PAGE);
}

static void send_pages(struct rig *rig)
{
    write_pages(rig);
    run_until_sent(rig, STORE_WRITE);
    hang(rig, SECOND_NS);
}

static void descriptors_outlive_the_worker_and_pins_do_not(void **state)
{
    struct rig *rig = *state;
    start(rig);
    pin_pages(rig);
    perform(rig, DISK_WRITE, 8 * PAGE + 1024, 512);
    machine_kill_worker(&rig->machine);
    assert_int_equal(disk_pinned_frames(rig->host->disk), 0);
    assert_int_equal(perform(rig, DISK_READ, 0, 4 * PAGE), 0);
    assert_int_equal(perform(rig, DISK_READ, 8 * PAGE + 1024, 512), 0);
    assert_int_equal(rig->layer->traffic.submitted[STORE_READ], 0);
    stop(rig);
}

static void an_interrupted_write_stays_within_its_range(void **state)
{
    die_at_every_store(*state, write_one_sector, (struct order){DISK_WRITE, .offset = 1024, .length = PAGE});
    die_at_every_store(*state, write_one_sector, (struct order){DISK_WRITE, .offset = 700, .length = PAGE});
}

static void a_pinned_frame_is_copied_before_a_write(void **state)
{
    die_at_every_store(*state, pin_pages, (struct order){DISK_WRITE, .offset = 100, .length = PAGE});
}

static void a_frame_in_flight_is_copied_before_a_write(void **state)
{
    struct rig *rig = *state;
    start(rig);
    send_pages(rig);
    assert_int_equal(perform(rig, DISK_WRITE, 512, 512), 0);
    stop(rig);
    die_at_every_store(rig, send_pages, (struct order){DISK_WRITE, .offset = 512, .length = PAGE});
}

static void a_late_write_cannot_carry_another_page(void **state)
{
    struct rig *rig = *state;
    start(rig);
    send_pages(rig);
    rig->machine.fence_ns = SECOND_NS;
    machine_kill_worker(&rig->machine);
    assert_int_equal(perform(rig, DISK_ZERO, 0, 4 * PAGE), 0);
    assert_int_equal(perform(rig, DISK_WRITE, 16 * PAGE, 8 * PAGE), 0);
    while (rig->host->fenced)
        machine_step(&rig->machine, NEVER_NS);
    assert_true(rig->world.tally.late_operations > 0);
    stop(rig);
}

static void a_pin_takes_only_what_is_cached_and_waits_for_nothing(void **state)
{
    struct rig *rig = *state;
    start(rig);
    write_pages(rig);
    assert_int_equal(client_pin(rig->host, PAGE + 1, 16 * PAGE, 0), 3 * PAGE - 1);
    assert_int_equal(client_pin(rig->host, 32 * PAGE, PAGE, 0), 0);
    assert_int_equal(disk_pinned_frames(rig->host->disk), 3);
    machine_drain(&rig->machine);
    assert_int_equal(disk_pinned_frames(rig->host->disk), 0);
    assert_int_equal(rig->layer->traffic.submitted[STORE_READ], 0);
    stop(rig);
}

/* Changes a page while a read of it is at the store. */
static void overtake_a_fill(struct rig *rig, enum disk_op op, uint64_t offset, uint64_t length)
{
    int outcome;
    start(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_SYNC, 0, 0);
    machine_cut_power(&rig->machine);
    park(rig, DISK_READ, 0, PAGE, &outcome);
    run_until_sent(rig, STORE_READ);
    assert_int_equal(perform(rig, op, offset, length), 0);
    machine_drain(&rig->machine);
    assert_int_equal(outcome, 0);
    perform(rig, DISK_READ, 0, PAGE);
    stop(rig);
}

static void a_fill_changes_only_invalid_sectors(void **state)
{
    overtake_a_fill(*state, DISK_WRITE, 1024, 512);
}

static void a_zero_cancels_a_fill(void **state)
{
    overtake_a_fill(*state, DISK_ZERO, 0, PAGE);
}

static void a_zero_is_recorded_before_frames_are_dropped(void **state)
{
    die_at_every_store(*state, write_pages, (struct order){DISK_ZERO, .offset = PAGE, .length = 2 * PAGE});
}

static void a_pending_zero_answers_reads_and_extents(void **state)
{
    struct rig *rig = *state;
    start(rig);
    hang(rig, SECOND_NS);
    assert_int_equal(perform(rig, DISK_ZERO, 0, 2 * MIB), 0);
    assert_int_equal(perform(rig, DISK_WRITE, PAGE + 3, 7), 0);
    machine_kill_worker(&rig->machine);
    assert_int_equal(perform(rig, DISK_READ, 0, 2 * MIB), 0);
    assert_int_equal(perform(rig, DISK_EXTENTS, 0, 2 * MIB), 0);
    assert_true(stats_of(rig->host).zeroing_bytes > 0);
    stop(rig);
}

static void the_range_table_is_bounded(void **state)
{
    struct rig *rig = *state;
    int outcome = 0;
    start(rig);
    hang(rig, SECOND_NS);
    for (uint64_t offset = 0; !outcome && offset < DISK_BYTES; offset += 2 * PAGE)
        client_submit(rig->host, (struct order){DISK_ZERO, .offset = offset, .length = PAGE, .outcome = &outcome});
    assert_int_equal(outcome, OUTCOME_PENDING);
    machine_drain(&rig->machine);
    assert_int_equal(outcome, 0);
    stop(rig);
}

static void unsent_data_that_is_replaced_is_never_written(void **state)
{
    struct rig *rig = *state;
    start(rig);
    for (int i = 0; i < 10; i++)
        write_pages(rig);
    perform(rig, DISK_TRIM, PAGE, 3 * PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    assert_int_equal(rig->layer->traffic.written_bytes, PAGE);
    stop(rig);
}

static void a_replacement_inherits_the_age(void **state)
{
    struct rig *rig = *state;
    const enum disk_op ops[] = {DISK_WRITE, DISK_ZERO};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        start(rig);
        write_pages(rig);
        machine_run_for(&rig->machine, DELAY_NS - SECOND_NS);
        client_pin(rig->host, 0, PAGE, 0);
        perform(rig, ops[i], 0, 4 * PAGE);
        machine_run_for(&rig->machine, 2 * SECOND_NS);
        assert_memory_equal(rig->store->medium.durable, rig->host->oracle.latest, 4 * PAGE);
        stop(rig);
    }
}

static void a_replacement_inherits_the_flush_that_waits(void **state)
{
    struct rig *rig = *state;
    const enum disk_op ops[] = {DISK_WRITE, DISK_ZERO, DISK_TRIM};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        int outcome;
        start(rig);
        pin_pages(rig);
        park(rig, DISK_FLUSH, 0, 0, &outcome);
        client_submit(rig->host, (struct order){ops[i], .length = 4 * PAGE});
        machine_run_for(&rig->machine, MOMENT_NS);
        assert_int_equal(outcome, 0);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
}

static void the_flusher_sends_its_own_flushes(void **state)
{
    struct rig *rig = *state;
    start(rig);
    assert_true(perform(rig, DISK_WRITE, 0, DISK_BYTES) < DELAY_NS);
    assert_true(rig->layer->traffic.submitted[STORE_FLUSH] > 0);
    machine_settle(&rig->machine, false);
    stop(rig);
}

static void a_store_flush_covers_only_writes_that_had_completed(void **state)
{
    struct rig *rig = *state;
    int first, second;
    start(rig);
    write_pages(rig);
    park(rig, DISK_FLUSH, 0, 0, &first);
    run_until_sent(rig, STORE_FLUSH);
    perform(rig, DISK_WRITE, 16 * PAGE, PAGE);
    park(rig, DISK_FLUSH, 0, 0, &second);
    machine_drain(&rig->machine);
    assert_int_equal(first, 0);
    assert_int_equal(second, 0);
    assert_int_equal(rig->layer->traffic.submitted[STORE_FLUSH], 2);
    stop(rig);
}

static void a_failed_flush_has_everything_written_again(void **state)
{
    struct rig *rig = *state;
    start(rig);
    write_pages(rig);
    perform(rig, DISK_ZERO, 16 * PAGE, 16 * PAGE);
    break_store(rig, 1U << STORE_FLUSH, MOMENT_NS);
    perform(rig, DISK_FLUSH, 0, 0);
    assert_true(rig->layer->traffic.written_bytes >= 2 * (4 * PAGE));
    assert_true(rig->layer->traffic.submitted[STORE_ZERO] >= 2);
    stop(rig);
}

static void a_dead_store_fails_requests_at_the_timeout_and_loses_nothing(void **state)
{
    struct rig *rig = *state;
    int outcomes[3];
    start(rig);
    write_pages(rig);
    break_store(rig, EVERY_STORE_OP, 2 * TIMEOUT_NS);
    park(rig, DISK_FLUSH, 0, 0, &outcomes[0]);
    park(rig, DISK_READ, 3 * MIB, PAGE, &outcomes[1]);
    park(rig, DISK_WRITE, MIB, 2 * MIB, &outcomes[2]);
    machine_run_for(&rig->machine, TIMEOUT_NS + TROUBLE_GAP_NS);
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        assert_int_equal(outcomes[i], -ENOTCONN);
    assert_int_equal(stats_of(rig->host).stores[0].error, -ENOTCONN);
    machine_run_for(&rig->machine, TIMEOUT_NS);
    machine_settle(&rig->machine, false);
    assert_int_equal(stats_of(rig->host).stores[0].error, 0);
    stop(rig);
}

static void a_hung_store_fails_requests_at_the_timeout(void **state)
{
    struct rig *rig = *state;
    start(rig);
    write_pages(rig);
    hang(rig, 2 * TIMEOUT_NS);
    assert_true(attempt(rig, DISK_FLUSH, 0, 0) < 0);
    assert_true(rig->world.now_ns < rig->layer->hung_until_ns);
    machine_run_for(&rig->machine, 2 * TIMEOUT_NS);
    stop(rig);
}

static void waiting_for_the_first_poll_is_not_a_store_timeout(void **state)
{
    struct rig *rig = *state;
    start(rig);
    machine_kill_worker(&rig->machine);
    world_schedule(&rig->world, &rig->host->poll, rig->world.now_ns + 2 * TIMEOUT_NS);
    assert_true(perform(rig, DISK_READ, 0, PAGE) > 2 * TIMEOUT_NS);
    stop(rig);
}

static void a_parked_request_holds_no_pin(void **state)
{
    struct rig *rig = *state;
    int outcomes[2];
    start(rig);
    write_pages(rig);
    machine_kill_worker(&rig->machine); /* so that nothing is sent until the next step */
    park(rig, DISK_READ, 0, 4 * PAGE + 1, &outcomes[0]);
    park(rig, DISK_WRITE, MIB, 2 * MIB, &outcomes[1]);
    assert_int_equal(client_pin(rig->host, 0, 4 * PAGE, 0), 4 * PAGE);
    /* Those four, and at most the placeholder of the miss. */
    assert_in_range(disk_pinned_frames(rig->host->disk), 4, 5);
    stop(rig);
}

static void a_disk_keeps_its_floor_beside_a_hung_one(void **state)
{
    struct rig *rig = *state;
    int outcome;
    rig->settings.disk_count = 2;
    start(rig);
    hang(rig, TIMEOUT_NS / 2);
    park(rig, DISK_WRITE, 0, DISK_BYTES, &outcome);
    machine_run_for(&rig->machine, SECOND_NS);
    rig->host = &rig->machine.hosts[1];
    perform(rig, DISK_WRITE, 0, 2 * MIB);
    perform(rig, DISK_READ, MIB, 3 * MIB);
    perform(rig, DISK_FLUSH, 0, 0);
    assert_int_equal(outcome, OUTCOME_PENDING);
    stop(rig);
}

static void a_full_cache_can_still_read_modify_and_write(void **state)
{
    struct rig *rig = *state;
    rig->settings.budget_bytes = DISK_MIN_MEMORY_BYTES;
    rig->settings.disks[0].stores[0].block_bytes = 4096;
    start(rig);
    for (uint64_t page = 0; page < 64; page++)
        client_submit(rig->host, (struct order){DISK_WRITE, .offset = page * PAGE + 512, .length = 512 + page % 2});
    machine_run_for(&rig->machine, DELAY_NS / 2);
    assert_int_equal(rig->host->request_count, 0);
    stop(rig);
}

static void a_full_memory_disk_takes_overwrites_and_is_freed_by_a_trim(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0] = (struct disk_settings){.size_bytes = DISK_BYTES};
    start(rig);
    perform(rig, DISK_WRITE, 0, MIB);
    assert_int_equal(attempt(rig, DISK_WRITE, MIB, PAGE), -ENOSPC);
    pin_pages(rig);
    write_pages(rig);
    machine_drain(&rig->machine);
    perform(rig, DISK_TRIM, 0, MIB);
    perform(rig, DISK_WRITE, 2 * MIB, MIB);
    stop(rig);
}

static void an_unpin_resumes_a_writer_that_used_up_the_reserve(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0] = (struct disk_settings){.size_bytes = MIB};
    start(rig);
    perform(rig, DISK_WRITE, 0, MIB);
    assert_int_equal(client_pin(rig->host, 0, MIB, SECOND_NS), MIB);
    assert_int_equal(perform(rig, DISK_WRITE, 0, MIB), SECOND_NS);
    stop(rig);
}

static void expect_only_one_page_held_back(struct rig *rig, enum store_op op, uint64_t bad_offset)
{
    break_store(rig, 1 << op, 3 * TIMEOUT_NS);
    rig->layer->fault.bad_offset = bad_offset;
    rig->layer->fault.bad_bytes = 512;
    assert_int_equal(attempt(rig, DISK_SYNC, 0, 0), -ENOTCONN);
    machine_run_for(&rig->machine, TIMEOUT_NS);
    struct disk_stats stats = stats_of(rig->host);
    assert_int_equal(stats.dirty_bytes, PAGE);
    assert_int_equal(stats.stores[0].error, -ENOTCONN);
    machine_run_for(&rig->machine, 2 * TIMEOUT_NS);
    stop(rig);
}

static void an_unwritable_sector_holds_back_only_its_page(void **state)
{
    struct rig *rig = *state;
    rig->settings.budget_bytes = DISK_BYTES;
    start(rig);
    perform(rig, DISK_WRITE, 0, 128 * PAGE);
    expect_only_one_page_held_back(rig, STORE_WRITE, 5 * PAGE);
}

static void an_unreadable_sector_holds_back_only_its_page(void **state)
{
    struct rig *rig = *state;
    rig->settings.budget_bytes = DISK_BYTES;
    start(rig);
    perform(rig, DISK_WRITE, 0, 512);
    perform(rig, DISK_WRITE, PAGE - 512, 128 * PAGE + 512);
    expect_only_one_page_held_back(rig, STORE_READ, 1024);
}

static void a_write_that_needs_a_read_is_not_starved_by_a_flood(void **state)
{
    struct rig *rig = *state;
    rig->settings.budget_bytes = 256 * KIB;
    start(rig);
    int floods[8] = {0}, outcome = 0;
    for (int round = 0; round < 300; round++) {
        for (size_t at = 0; at < COUNT_OF(floods); at++)
            if (floods[at] != OUTCOME_PENDING)
                client_submit(rig->host, (struct order){DISK_WRITE, .offset = (at + 1) * 384 * KIB, .length = 384 * KIB,
                                                        .outcome = &floods[at]});
        if (round == 10)
            park(rig, DISK_WRITE, 7, 100, &outcome);
        machine_run_for(&rig->machine, MILLISECOND_NS);
    }
    assert_int_equal(outcome, 0);
    stop(rig);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(descriptors_outlive_the_worker_and_pins_do_not),
        CASE(an_interrupted_write_stays_within_its_range),
        CASE(a_pinned_frame_is_copied_before_a_write),
        CASE(a_frame_in_flight_is_copied_before_a_write),
        CASE(a_late_write_cannot_carry_another_page),
        CASE(a_pin_takes_only_what_is_cached_and_waits_for_nothing),
        CASE(a_fill_changes_only_invalid_sectors),
        CASE(a_zero_cancels_a_fill),
        CASE(a_zero_is_recorded_before_frames_are_dropped),
        CASE(a_pending_zero_answers_reads_and_extents),
        CASE(the_range_table_is_bounded),
        CASE(unsent_data_that_is_replaced_is_never_written),
        CASE(a_replacement_inherits_the_age),
        CASE(a_replacement_inherits_the_flush_that_waits),
        CASE(the_flusher_sends_its_own_flushes),
        CASE(a_store_flush_covers_only_writes_that_had_completed),
        CASE(a_failed_flush_has_everything_written_again),
        CASE(a_dead_store_fails_requests_at_the_timeout_and_loses_nothing),
        CASE(a_hung_store_fails_requests_at_the_timeout),
        CASE(waiting_for_the_first_poll_is_not_a_store_timeout),
        CASE(a_parked_request_holds_no_pin),
        CASE(a_disk_keeps_its_floor_beside_a_hung_one),
        CASE(a_full_cache_can_still_read_modify_and_write),
        CASE(a_full_memory_disk_takes_overwrites_and_is_freed_by_a_trim),
        CASE(an_unpin_resumes_a_writer_that_used_up_the_reserve),
        CASE(an_unwritable_sector_holds_back_only_its_page),
        CASE(an_unreadable_sector_holds_back_only_its_page),
        CASE(a_write_that_needs_a_read_is_not_starved_by_a_flood),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
