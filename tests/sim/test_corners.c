/* Corners of the invariants that the random runs reach too seldom to be relied on. */
#include "changes.h"
#include "core/cache/state.h"
#include "rig.h"

static void use_real_trims(struct rig *rig)
{
    rig->settings.disks[0].stores[0].zeroes_cheaply = false;
    rig->settings.disks[0].stores[0].trim_effect = TRIM_SCRAMBLES;
}

static void a_write_waits_for_a_trim_in_flight(void **state)
{
    struct rig *rig = *state;
    use_real_trims(rig);
    start(rig);
    perform(rig, DISK_TRIM, 0, 4 * PAGE);
    run_until_sent(rig, STORE_TRIM);
    hang(rig, MOMENT_NS);
    perform(rig, DISK_ZERO, 0, PAGE);
    perform(rig, DISK_WRITE, PAGE, PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    stop(rig);
}

static void write_through_waits_for_zeroes_and_trims(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].durability = DURABILITY_THROUGH;
    start(rig);
    assert_true(perform(rig, DISK_ZERO, 0, 64 * PAGE) >= 2 * LATENCY_NS);
    assert_true(perform(rig, DISK_TRIM, 64 * PAGE, 64 * PAGE) >= 2 * LATENCY_NS);
    stop(rig);
}

static void reads_from_a_hung_store_leave_frames_for_writers(void **state)
{
    struct rig *rig = *state;
    start(rig);
    hang(rig, SECOND_NS);
    int outcome;
    park(rig, DISK_READ, 0, 2 * rig->settings.budget_bytes, &outcome);
    assert_int_equal(perform(rig, DISK_WRITE, DISK_BYTES - 16 * PAGE, 16 * PAGE), 0);
    stop(rig);
}

static void an_idle_disk_gives_memory_to_a_busy_one(void **state)
{
    struct rig *rig = *state;
    rig->settings.disk_count = 2;
    start(rig);
    struct host *busy = &rig->machine.hosts[1];
    perform(rig, DISK_READ, 0, DISK_BYTES);
    machine_run_for(&rig->machine, 2 * DELAY_NS);
    assert_true(stats_of(rig->host).resident_bytes > rig->settings.budget_bytes * 3 / 4);
    assert_int_equal(machine_perform(&rig->machine, busy, (struct order){DISK_READ, .length = DISK_BYTES}), 0);
    assert_true(stats_of(busy).resident_bytes >= rig->settings.budget_bytes * 7 / 16);
    stop(rig);
}

static void extents_see_data_under_a_zero_that_only_some_members_have_retired(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = &rig->settings.disks[0];
    disk->store_count = 2;
    disk->stripe_bytes = PAGE;
    disk->stores[1] = disk->stores[0];
    start(rig);
    /* The first member cannot make a zero durable, but it still answers everything else. */
    break_store(rig, 1U << STORE_FLUSH, 4 * DELAY_NS);
    perform(rig, DISK_ZERO, 0, 16 * PAGE);
    perform(rig, DISK_WRITE, PAGE, PAGE);
    machine_run_for(&rig->machine, 2 * DELAY_NS);
    assert_int_equal(stats_of(rig->host).dirty_bytes, 0);
    assert_true(stats_of(rig->host).zeroing_bytes > 0);
    perform(rig, DISK_EXTENTS, 0, 16 * PAGE);
    machine_run_for(&rig->machine, 3 * DELAY_NS);
    stop(rig);
}

static void a_flush_may_end_in_a_log_but_a_sync_reaches_the_bottom(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stores[0].log_room_bytes = MIB;
    start(rig);
    perform(rig, DISK_WRITE, 0, 4 * PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    assert_int_equal(host_undrained_bytes(rig->host), 4 * PAGE);
    perform(rig, DISK_SYNC, 0, 0);
    assert_int_equal(host_undrained_bytes(rig->host), 0);
    assert_true(TAILQ_EMPTY(&rig->store->medium.unflushed));
    stop(rig);
}

static void a_store_that_is_slow_on_purpose_fails_no_request(void **state)
{
    struct rig *rig = *state;
    start(rig);
    rig->layer->slow_until_ns = rig->world.now_ns + 3 * TIMEOUT_NS;
    int read, write;
    park(rig, DISK_READ, DISK_BYTES - PAGE, PAGE, &read);
    park(rig, DISK_WRITE, 0, 2 * rig->settings.budget_bytes, &write);
    assert_true(perform(rig, DISK_FLUSH, 0, 0) >= 3 * TIMEOUT_NS);
    machine_drain(&rig->machine);
    assert_int_equal(read, 0);
    assert_int_equal(write, 0);
    stop(rig);
}

static void a_store_that_is_making_room_fails_no_request(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stores[0].log_room_bytes = PAGE;
    start(rig);
    perform(rig, DISK_WRITE, 0, PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    rig->layer->slow_until_ns = rig->world.now_ns + 3 * TIMEOUT_NS;
    perform(rig, DISK_WRITE, PAGE, PAGE);
    int flush;
    park(rig, DISK_FLUSH, 0, 0, &flush);
    machine_run_for(&rig->machine, 2 * TIMEOUT_NS);
    assert_int_equal(store_get_status(&rig->layer->store).pressure, STORE_PRESSURE_FULL);
    machine_drain(&rig->machine);
    assert_int_equal(flush, 0);
    stop(rig);
}

static void ignore_wake(void *context)
{
    (void)context;
}

static void memory_that_was_given_back_waits_for_the_disk_that_is_short(void **state)
{
    (void)state;
    enum { FRAMES = 1024 };
    struct budget *budget = budget_create(FRAMES * PAGE, 2);
    struct account greedy = {.most_frames = FRAMES, .wake = ignore_wake}, late = greedy;
    budget_join(budget, &greedy, 0);
    budget_join(budget, &late, 0);
    assert_true(budget_take(&greedy, FRAMES, SECOND_NS));
    assert_false(budget_take(&late, FRAMES, SECOND_NS));
    budget_keep(&greedy, FRAMES / 2);
    assert_false(budget_take(&greedy, FRAMES, SECOND_NS));
    assert_true(budget_take(&late, FRAMES, SECOND_NS));
    assert_int_equal(late.granted, FRAMES / 2);
    budget_leave(&greedy);
    budget_leave(&late);
    budget_destroy(budget);
}

static void an_overlay_whose_changes_exceed_a_new_budget_can_still_be_read(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stack.is_overlay = true;
    start(rig);
    perform(rig, DISK_WRITE, 0, 3 * MIB / 4);
    change_budget(&rig->machine, MIB / 2);
    machine_run_for(&rig->machine, MOMENT_NS);
    perform(rig, DISK_READ, MIB, MIB);
    machine_kill_worker(&rig->machine);
    perform(rig, DISK_READ, 0, DISK_BYTES);
    assert_int_equal(
        machine_perform(&rig->machine, rig->host, (struct order){DISK_WRITE, .offset = MIB, .length = PAGE}), -ENOSPC);
    perform(rig, DISK_TRIM, 0, MIB);
    machine_run_for(&rig->machine, DELAY_NS);
    assert_true(stats_of(rig->host).resident_bytes <= MIB / 2);
    stop(rig);
}

static void an_overlay_can_use_a_larger_budget_before_its_next_poll(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stack.is_overlay = true;
    start(rig);
    change_budget(&rig->machine, MIB / 2);
    machine_run_for(&rig->machine, MOMENT_NS);
    change_budget(&rig->machine, MIB);
    int outcome;
    client_submit(rig->host, (struct order){DISK_WRITE, .length = 3 * MIB / 4, .outcome = &outcome});
    machine_drain(&rig->machine);
    assert_int_equal(outcome, 0);
    stop(rig);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(a_write_waits_for_a_trim_in_flight),
        CASE(write_through_waits_for_zeroes_and_trims),
        CASE(reads_from_a_hung_store_leave_frames_for_writers),
        CASE(an_idle_disk_gives_memory_to_a_busy_one),
        CASE(extents_see_data_under_a_zero_that_only_some_members_have_retired),
        CASE(a_flush_may_end_in_a_log_but_a_sync_reaches_the_bottom),
        CASE(a_store_that_is_slow_on_purpose_fails_no_request),
        CASE(a_store_that_is_making_room_fails_no_request),
        CASE(memory_that_was_given_back_waits_for_the_disk_that_is_short),
        CASE(an_overlay_whose_changes_exceed_a_new_budget_can_still_be_read),
        CASE(an_overlay_can_use_a_larger_budget_before_its_next_poll),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
