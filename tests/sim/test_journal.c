/* Failures at each step of the journal. What a failed flush or a power cut spares is random, so each has many tries. */
#include "core/journal/journal.h"
#include "rig.h"

enum { TRIES = 12 };

static void start_try(struct rig *rig, uint64_t seed)
{
    rig->settings.disks[0].stores[0].size_bytes = 32 * PAGE;
    rig->settings.disks[0].journal.size_bytes = JOURNAL_MIN_BYTES;
    start_deferred(rig);
    rig->world.random_state = seed;
}

/* Fails what the journal has in flight, and nothing after. */
static void fail_journal_once(struct rig *rig)
{
    struct fault_layer *journal = host_journal_layer(rig->host);
    journal->fault = (struct store_fault){EVERY_STORE_OP, 100, -EIO, .until_ns = rig->world.now_ns + 2 * LATENCY_NS};
    machine_run_for(&rig->machine, 2 * LATENCY_NS);
    assert_true(stats_of(rig->host).journal.error);
}

static void a_failed_step_starts_again_from_the_last_flush(void **state)
{
    struct rig *rig = *state;
    const enum cut_point steps[] = {CUT_WRITE_SEGMENTS, CUT_FLUSH_SEGMENTS,   CUT_WRITE_COMMIT,
                                    CUT_FLUSH_COMMIT,   CUT_WRITE_RETIREMENT, CUT_FLUSH_RETIREMENT};
    for (uint64_t seed = 0; seed < TRIES * COUNT_OF(steps); seed++) {
        enum cut_point step = steps[seed / TRIES];
        start_try(rig, seed);
        /* A lost zero shows only where the store holds data, and only if later writes are there without it. */
        perform(rig, DISK_WRITE, 4 * PAGE, 8 * PAGE);
        perform(rig, DISK_SYNC, 0, 0);
        perform(rig, DISK_ZERO, 4 * PAGE, 8 * PAGE);
        span_a_flush(rig);
        run_to(rig, step);
        fail_journal_once(rig);
        run_to(rig, step < CUT_APPLYING ? CUT_APPLYING : CUT_WAITING);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
}

static void a_dead_workers_unflushed_writes_do_not_mislead_the_witnesses(void **state)
{
    struct rig *rig = *state;
    for (uint64_t seed = 0; seed < TRIES; seed++) {
        start_try(rig, seed);
        perform(rig, DISK_WRITE, 0, 2 * PAGE);
        run_until_sent(rig, STORE_FLUSH);
        machine_kill_worker(&rig->machine);
        run_to(rig, CUT_APPLYING);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
}

static void a_zero_with_a_write_over_it_may_be_cut_anywhere(void **state)
{
    struct rig *rig = *state;
    for (uint64_t seed = 0; seed < TRIES; seed++) {
        start_try(rig, seed);
        perform(rig, DISK_ZERO, 0, 32 * PAGE);
        span_a_flush(rig);
        run_to(rig, CUT_APPLYING);
        machine_run_for(&rig->machine, seed * LATENCY_NS / 4);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
}

static void a_commit_that_is_not_yet_flushed_is_flushed_before_its_replay(void **state)
{
    struct rig *rig = *state;
    start_try(rig, 1);
    span_a_flush(rig);
    run_to(rig, CUT_FLUSH_COMMIT);
    machine_kill_server(&rig->machine);
    assert_int_equal(rig->world.tally.replays, 1);
    stop(rig);
}

static void mere_overwrites_after_a_flush_go_through_the_journal(void **state)
{
    struct rig *rig = *state;
    start_try(rig, 1);
    perform(rig, DISK_WRITE, 0, 2 * PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    perform(rig, DISK_WRITE, 0, PAGE);
    run_to(rig, CUT_APPLYING);
    stop(rig);
}

static void a_new_worker_does_not_take_up_an_epoch_that_was_retired_long_ago(void **state)
{
    struct rig *rig = *state;
    for (unsigned later_epochs = 0; later_epochs <= EPOCH_SLOTS; later_epochs++) {
        start_try(rig, 1);
        span_a_flush(rig);
        perform(rig, DISK_SYNC, 0, 0);
        for (unsigned epoch = 0; epoch < later_epochs; epoch++) {
            perform(rig, DISK_WRITE, 0, PAGE);
            perform(rig, DISK_SYNC, 0, 0);
        }
        span_a_flush(rig);
        machine_kill_worker(&rig->machine);
        stop(rig);
    }
}

static void the_largest_epoch_fits_a_journal_that_takes_only_small_writes(void **state)
{
    struct rig *rig = *state;
    rig->settings.budget_bytes = 4 * MIB;
    rig->settings.disks[0].journal.size_bytes = JOURNAL_MIN_BYTES;
    rig->settings.disks[0].journal.max_io_bytes = 2 * PAGE;
    start_deferred(rig);
    span_a_flush(rig);
    perform(rig, DISK_WRITE, 0, 2 * JOURNAL_MIN_BYTES);
    stop(rig);
}

/* Which member is flushed last, how zeroes are made and how far they reach all differ. */
static void every_kind_of_zero_is_replayed_on_every_member(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = &rig->settings.disks[0];
    disk->store_count = 3;
    disk->stripe_bytes = PAGE;
    disk->stores[0].size_bytes = 32 * PAGE;
    disk->stores[2] = disk->stores[1] = disk->stores[0];
    disk->stores[1].refused_ops = 1U << STORE_ZERO;
    for (uint64_t seed = 0; seed < TRIES; seed++) {
        start_try(rig, seed);
        span_a_flush(rig);
        struct order zero = {DISK_ZERO, seed % 2 ? DISK_NO_HOLE : 0, .offset = 2 * PAGE, .length = 64 * PAGE};
        assert_int_equal(machine_perform(&rig->machine, rig->host, zero), 0);
        perform(rig, DISK_WRITE, 70 * PAGE, SECTOR_BYTES);
        run_to(rig, CUT_APPLYING);
        machine_cut_power(&rig->machine);
        stop(rig);
    }
}

static void a_zero_of_terabytes_is_replayed_to_its_end(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = &rig->settings.disks[0];
    disk->islands = disk->stores[0].islands = (struct islands){16 * PAGE, 2048 * GIB};
    start_try(rig, 1);
    perform(rig, DISK_ZERO, 8 * PAGE, 24 * PAGE);
    span_a_flush(rig);
    run_to(rig, CUT_APPLYING);
    machine_cut_power(&rig->machine);
    assert_int_equal(rig->world.tally.replays, 1);
    stop(rig);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(a_failed_step_starts_again_from_the_last_flush),
        CASE(a_dead_workers_unflushed_writes_do_not_mislead_the_witnesses),
        CASE(a_zero_with_a_write_over_it_may_be_cut_anywhere),
        CASE(a_commit_that_is_not_yet_flushed_is_flushed_before_its_replay),
        CASE(mere_overwrites_after_a_flush_go_through_the_journal),
        CASE(a_new_worker_does_not_take_up_an_epoch_that_was_retired_long_ago),
        CASE(the_largest_epoch_fits_a_journal_that_takes_only_small_writes),
        CASE(every_kind_of_zero_is_replayed_on_every_member),
        CASE(a_zero_of_terabytes_is_replayed_to_its_end),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
