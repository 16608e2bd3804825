/* What journal_recover replays, drops and refuses. */
#include "core/journal/journal.h"
#include "deferred.h"
#include "rig.h"

#include <string.h>

/* The pending epoch's segments: the witnesses, a zero, the list of two pages, and the pages. */
#define SEGMENTS_END (JOURNAL_SEGMENTS_AT + 5 * JOURNAL_BLOCK_BYTES)

static const struct recovery_config usual = {.identity = "a", .adopt = true};

static void start_small(struct rig *rig, uint64_t disk_bytes)
{
    rig->settings.disks[0].stores[0].size_bytes = disk_bytes;
    rig->settings.disks[0].journal.size_bytes = JOURNAL_MIN_BYTES;
    start_deferred(rig);
}

/* Leaves the stores as a power cut at this point does, with the disk closed. */
static void run_and_cut(struct rig *rig, enum cut_point point)
{
    run_to(rig, point);
    rig->host->safe_before_ns = deferred_safe_before_ns(rig->host);
    host_close(rig->host);
    host_end_io(rig->host, true);
}

static void cut_at(struct rig *rig, enum cut_point point)
{
    start_small(rig, 32 * PAGE);
    span_a_flush(rig);
    perform(rig, DISK_ZERO, 4 * PAGE, PAGE);
    run_and_cut(rig, point);
}

static void reboot_and_stop(struct rig *rig)
{
    host_reboot(rig->host);
    host_open(rig->host, rig->machine.budget, 0);
    stop(rig);
}

static void flip(struct model_store *store, uint64_t offset, uint8_t bits)
{
    store->medium.durable[offset] = store->medium.visible[offset] ^= bits;
}

static uint64_t changes(const struct host *host)
{
    uint64_t count = 0;
    for (const struct fault_layer *layer = host->layers; layer < host->layers + host_model_count(host); layer++)
        count += layer->traffic.submitted[STORE_WRITE] + layer->traffic.submitted[STORE_ZERO] +
                 layer->traffic.submitted[STORE_TRIM];
    return count;
}

static void assert_refused(struct rig *rig, struct recovery_config config, int error)
{
    struct recovery_report report;
    uint64_t before = changes(rig->host);
    assert_int_equal(deferred_try_recovery(rig->host, config, &report), error);
    assert_false(report.replayed);
    assert_int_equal(changes(rig->host), before);
}

static void assert_refused_if_flipped(struct rig *rig, struct model_store *store, uint64_t offset, int error)
{
    flip(store, offset, 2);
    assert_refused(rig, usual, error);
    flip(store, offset, 2);
}

static struct recovery_report recover(struct rig *rig, struct recovery_config config)
{
    struct recovery_report report;
    assert_int_equal(deferred_try_recovery(rig->host, config, &report), 0);
    return report;
}

static void a_committed_epoch_is_replayed_once(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    struct recovery_report report = recover(rig, (struct recovery_config){.identity = "a"});
    assert_true(report.replayed);
    assert_int_equal(report.data_bytes, 2 * PAGE);
    assert_int_equal(report.zeroed_bytes, PAGE);
    deferred_check_image(rig->host, NEVER_NS);
    assert_false(recover(rig, usual).replayed);
    reboot_and_stop(rig);
}

static void segments_without_a_commit_are_dropped(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_FLUSH_SEGMENTS);
    assert_false(recover(rig, usual).replayed);
    assert_int_equal(rig->layer->traffic.written_bytes, 0);
    reboot_and_stop(rig);
}

static void overwrite(struct model_store *store, uint64_t offset, uint64_t length, const void *bytes)
{
    medium_write(&store->medium, offset, length, bytes);
    medium_flush(&store->medium, NO_FLUSH);
}

/* No store that keeps its contract tears a sector, but one that does leaves part of the retirement that was there. */
static void a_torn_commit_is_dropped(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_WRITE_COMMIT);
    char commit[JOURNAL_BLOCK_BYTES];
    journal_encode_state(commit, NULL);
    overwrite(host_journal(rig->host), JOURNAL_STATE_AT, SECTOR_BYTES, commit);
    journal_encode_state(commit, &(struct journal_commit){.end_bytes = SEGMENTS_END});
    for (uint64_t tear = 8; tear < SECTOR_BYTES; tear += 8) {
        overwrite(host_journal(rig->host), JOURNAL_STATE_AT, tear, commit);
        assert_false(recover(rig, usual).replayed);
        overwrite(host_journal(rig->host), JOURNAL_STATE_AT + tear, SECTOR_BYTES - tear, commit + tear);
        assert_false(recover(rig, usual).replayed);
    }
    assert_int_equal(rig->layer->traffic.written_bytes, 0);
    reboot_and_stop(rig);
}

static void a_damaged_or_wiped_commit_is_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    struct model_store *journal = host_journal(rig->host);
    for (uint64_t at = 0; at < SECTOR_BYTES; at++)
        assert_refused_if_flipped(rig, journal, JOURNAL_STATE_AT + at, -EBADMSG);
    uint8_t commit[SECTOR_BYTES];
    memcpy(commit, journal->medium.durable + JOURNAL_STATE_AT, sizeof commit);
    overwrite(journal, JOURNAL_STATE_AT, SECTOR_BYTES, NULL);
    assert_refused(rig, usual, -EBADMSG);
    overwrite(journal, JOURNAL_STATE_AT, SECTOR_BYTES, commit);
    reboot_and_stop(rig);
}

static void segments_of_another_attempt_are_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    struct model_store *journal = host_journal(rig->host);
    struct journal_commit ours;
    journal_decode_state(journal->medium.durable + JOURNAL_STATE_AT, &ours);
    struct journal_commit commits[] = {ours, ours, ours, ours};
    commits[0].id.run_id++;
    commits[1].id.epoch++;
    commits[2].id.attempt++;
    for (size_t at = 0; at < COUNT_OF(commits); at++) {
        char block[JOURNAL_BLOCK_BYTES];
        journal_encode_state(block, &commits[at]);
        overwrite(journal, JOURNAL_STATE_AT, sizeof block, block);
        if (at + 1 < COUNT_OF(commits))
            assert_refused(rig, usual, -EBADMSG);
    }
    reboot_and_stop(rig);
}

static void a_damaged_retirement_hides_no_commit(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_WAITING);
    for (uint64_t at = 0; at < SECTOR_BYTES; at++) {
        flip(host_journal(rig->host), JOURNAL_STATE_AT + at, 2);
        assert_false(recover(rig, usual).replayed);
    }
    reboot_and_stop(rig);
}

/* Puts other bytes in a range of the crashed store, as restoring a backup does, and then takes them out again. */
static void assert_refused_if_restored(struct rig *rig, struct model_store *store, uint64_t offset, uint64_t length)
{
    uint8_t *crashed = duplicate(store->medium.durable + offset, length), *backup = allocate(length);
    random_fill(&rig->world, backup, length);
    overwrite(store, offset, length, backup);
    assert_refused(rig, usual, -ESTALE);
    overwrite(store, offset, length, crashed);
    free(crashed);
    free(backup);
}

static void erase_all_twice(struct rig *rig, enum disk_op op)
{
    perform(rig, op, 0, rig->host->size_bytes);
    perform(rig, DISK_FLUSH, 0, 0);
    perform(rig, op, 0, rig->host->size_bytes);
}

static void an_epoch_of_zeroes_does_not_erase_a_backup(void **state)
{
    struct rig *rig = *state;
    start_small(rig, 32 * PAGE);
    erase_all_twice(rig, DISK_ZERO);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, rig->store, 0, 32 * PAGE);
    assert_refused_if_restored(rig, rig->store, 17 * PAGE, 15 * PAGE);
    reboot_and_stop(rig);
}

static void writes_over_a_trim_of_everything_do_not_spoil_a_backup(void **state)
{
    struct rig *rig = *state;
    rig->settings.disks[0].stores[0].zeroes_cheaply = false;
    rig->settings.disks[0].stores[0].trim_effect = TRIM_SCRAMBLES;
    start_small(rig, 32 * PAGE);
    erase_all_twice(rig, DISK_TRIM);
    span_a_flush(rig);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, rig->store, 0, 32 * PAGE);
    reboot_and_stop(rig);
}

static void an_inherited_epoch_does_not_spoil_a_backup(void **state)
{
    struct rig *rig = *state;
    start_small(rig, 2 * PAGE);
    span_a_flush(rig);
    machine_kill_worker(&rig->machine);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, rig->store, 0, 2 * PAGE);
    reboot_and_stop(rig);
}

static void a_disk_of_less_than_a_page_has_a_witness(void **state)
{
    struct rig *rig = *state;
    start_small(rig, 1000);
    erase_all_twice(rig, DISK_WRITE);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, rig->store, 0, 1000);
    reboot_and_stop(rig);
}

static void each_written_member_of_a_stripe_has_a_witness(void **state)
{
    struct rig *rig = *state;
    struct disk_settings *disk = &rig->settings.disks[0];
    disk->store_count = 2;
    disk->stripe_bytes = 32 * PAGE;
    disk->stores[1] = disk->stores[0];
    start_small(rig, 32 * PAGE);
    perform(rig, DISK_WRITE, 0, 16 * PAGE);
    perform(rig, DISK_FLUSH, 0, 0);
    perform(rig, DISK_WRITE, 32 * PAGE, PAGE);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, &rig->host->stores[1], 0, 32 * PAGE);
    reboot_and_stop(rig);
}

static void no_commit_is_sent_until_a_witness_has_been_read(void **state)
{
    struct rig *rig = *state;
    start_small(rig, 32 * PAGE);
    span_a_flush(rig);
    break_store(rig, 1U << STORE_READ, 2 * DELAY_NS);
    machine_run_for(&rig->machine, 2 * DELAY_NS - MOMENT_NS);
    assert_int_equal(deferred_cut_point(rig->host), CUT_READ_WITNESSES);
    assert_int_equal(stats_of(rig->host).stores[0].error, -ENOTCONN);
    run_and_cut(rig, CUT_APPLYING);
    assert_refused_if_restored(rig, rig->store, 0, 32 * PAGE);
    reboot_and_stop(rig);
}

/* The first release wrote such epochs. */
static void an_epoch_without_witnesses_is_refused_unless_forced(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    struct model_store *journal = host_journal(rig->host);
    struct journal_commit commit;
    journal_decode_state(journal->medium.durable + JOURNAL_STATE_AT, &commit);
    char block[JOURNAL_BLOCK_BYTES];
    journal_encode_segment(block, &(struct journal_segment){.kind = SEGMENT_WITNESSES}, &commit.id,
                           JOURNAL_SEGMENTS_AT);
    overwrite(journal, JOURNAL_SEGMENTS_AT, sizeof block, block);
    assert_refused(rig, usual, -ESTALE);
    assert_true(recover(rig, (struct recovery_config){.identity = "a", .force = true}).replayed);
    reboot_and_stop(rig);
}

static void a_store_that_has_grown_is_replayed_at_its_old_size(void **state)
{
    struct rig *rig = *state;
    const uint64_t old_bytes = 16 * PAGE + 1000, added_bytes = 8 * PAGE;
    const enum disk_op last_ops[] = {DISK_WRITE, DISK_ZERO};
    for (size_t at = 0; at < COUNT_OF(last_ops); at++) {
        start_small(rig, old_bytes);
        span_a_flush(rig);
        perform(rig, last_ops[at], 8 * PAGE, old_bytes - 8 * PAGE);
        run_and_cut(rig, CUT_APPLYING);
        model_store_grow(rig->store, added_bytes);
        uint8_t *added = duplicate(rig->store->medium.durable + old_bytes, added_bytes);
        assert_true(recover(rig, usual).replayed);
        deferred_check_image(rig->host, NEVER_NS);
        assert_memory_equal(rig->store->medium.durable + old_bytes, added, added_bytes);
        free(added);
        machine_destroy(&rig->machine);
    }
}

static void the_journal_of_another_disk_is_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    assert_refused(rig, (struct recovery_config){.identity = "b", .adopt = true}, -EMEDIUMTYPE);
    rig->store->store.size_bytes -= PAGE;
    assert_refused(rig, usual, -EMEDIUMTYPE);
    rig->store->store.size_bytes += PAGE;
    assert_true(recover(rig, (struct recovery_config){.identity = "b", .may_have_moved = true}).replayed);
    reboot_and_stop(rig);
}

static void foreign_newer_and_damaged_headers_are_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    assert_refused_if_flipped(rig, host_journal(rig->host), 0, -EMEDIUMTYPE);
    assert_refused_if_flipped(rig, host_journal(rig->host), 9, -EPROTO);
    assert_refused_if_flipped(rig, host_journal(rig->host), 100, -EBADMSG);
    reboot_and_stop(rig);
}

static void damage_anywhere_in_a_committed_epoch_is_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    struct model_store *journal = host_journal(rig->host);
    for (uint64_t block = JOURNAL_SEGMENTS_AT; block < SEGMENTS_END; block += JOURNAL_BLOCK_BYTES)
        for (uint64_t at = 0; at < JOURNAL_BLOCK_BYTES; at += at < 40 ? 1 : 507)
            assert_refused_if_flipped(rig, journal, block + at, -EBADMSG);
    journal->store.size_bytes = SEGMENTS_END - JOURNAL_BLOCK_BYTES;
    assert_refused(rig, usual, -EBADMSG);
    journal->store.size_bytes = JOURNAL_MIN_BYTES;
    reboot_and_stop(rig);
}

static void a_store_that_has_moved_on_is_refused_unless_forced(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    assert_refused_if_flipped(rig, rig->store, 16 * PAGE, -ESTALE);
    flip(rig->store, 100, 1);
    assert_refused(rig, usual, -ESTALE);
    assert_true(recover(rig, (struct recovery_config){.identity = "a", .force = true}).replayed);
    reboot_and_stop(rig);
}

static void a_pending_journal_is_refused_read_only(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_APPLYING);
    assert_refused(rig, (struct recovery_config){.identity = "a", .read_only = true}, -EROFS);
    reboot_and_stop(rig);
}

static void a_journal_that_is_too_small_is_refused(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_WAITING);
    struct model_store *journal = host_journal(rig->host);
    medium_erase(&journal->medium);
    for (uint64_t bytes = 0; bytes < JOURNAL_MIN_BYTES; bytes = 4 * bytes + SECTOR_BYTES) {
        journal->store.size_bytes = bytes;
        assert_refused(rig, usual, -ENOSPC);
    }
    journal->store.size_bytes = JOURNAL_MIN_BYTES;
    reboot_and_stop(rig);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(a_committed_epoch_is_replayed_once),
        CASE(segments_without_a_commit_are_dropped),
        CASE(a_torn_commit_is_dropped),
        CASE(a_damaged_or_wiped_commit_is_refused),
        CASE(segments_of_another_attempt_are_refused),
        CASE(a_damaged_retirement_hides_no_commit),
        CASE(an_epoch_of_zeroes_does_not_erase_a_backup),
        CASE(writes_over_a_trim_of_everything_do_not_spoil_a_backup),
        CASE(an_inherited_epoch_does_not_spoil_a_backup),
        CASE(a_disk_of_less_than_a_page_has_a_witness),
        CASE(each_written_member_of_a_stripe_has_a_witness),
        CASE(no_commit_is_sent_until_a_witness_has_been_read),
        CASE(an_epoch_without_witnesses_is_refused_unless_forced),
        CASE(a_store_that_has_grown_is_replayed_at_its_old_size),
        CASE(the_journal_of_another_disk_is_refused),
        CASE(foreign_newer_and_damaged_headers_are_refused),
        CASE(damage_anywhere_in_a_committed_epoch_is_refused),
        CASE(a_store_that_has_moved_on_is_refused_unless_forced),
        CASE(a_pending_journal_is_refused_read_only),
        CASE(a_journal_that_is_too_small_is_refused),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
