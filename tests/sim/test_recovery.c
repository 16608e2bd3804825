/* What journal_recover replays, drops and refuses. */
#include "deferred.h"
#include "rig.h"
#include "writeback/journal_format.h"

#include <string.h>

/* The pending epoch's segments: the witnesses, a zero, the list of two pages, and the pages. */
#define SEGMENTS_END (JOURNAL_SEGMENTS_AT + 5 * JOURNAL_BLOCK_BYTES)

static const struct recovery_config usual = {.identity = "a", .adopt = true};

/* Leaves the stores as a power cut at this point does, with the disk closed. */
static void cut_at(struct rig *rig, enum cut_point point)
{
    rig->settings.disks[0].stores[0].size_bytes = 32 * PAGE;
    rig->settings.disks[0].journal.size_bytes = JOURNAL_MIN_BYTES;
    start_deferred(rig);
    span_a_flush(rig);
    perform(rig, DISK_ZERO, 4 * PAGE, PAGE);
    run_to(rig, point);
    rig->host->safe_before_ns = deferred_safe_before_ns(rig->host);
    host_close(rig->host);
    host_end_io(rig->host, true);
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
    for (const struct model_store *store = host->stores; store < host->stores + host_model_count(host); store++)
        count += store->submitted[STORE_WRITE] + store->submitted[STORE_ZERO] + store->submitted[STORE_TRIM];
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
    assert_int_equal(rig->store->written_bytes, 0);
    reboot_and_stop(rig);
}

static void a_torn_commit_is_dropped(void **state)
{
    struct rig *rig = *state;
    cut_at(rig, CUT_WRITE_COMMIT);
    struct medium *journal = &host_journal(rig->host)->medium;
    char commit[JOURNAL_BLOCK_BYTES];
    journal_encode_state(commit, &(struct journal_commit){.end_bytes = SEGMENTS_END});
    medium_write(journal, JOURNAL_STATE_AT, SECTOR_BYTES, NULL);
    medium_write(journal, JOURNAL_STATE_AT, SECTOR_BYTES / 2, (const uint8_t *)commit);
    medium_flush(journal, NO_FLUSH);
    assert_false(recover(rig, usual).replayed);
    assert_int_equal(rig->store->written_bytes, 0);
    reboot_and_stop(rig);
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
        CASE(the_journal_of_another_disk_is_refused),
        CASE(foreign_newer_and_damaged_headers_are_refused),
        CASE(damage_anywhere_in_a_committed_epoch_is_refused),
        CASE(a_store_that_has_moved_on_is_refused_unless_forced),
        CASE(a_pending_journal_is_refused_read_only),
        CASE(a_journal_that_is_too_small_is_refused),
    };
    return cmocka_run_group_tests(cases, NULL, NULL);
}
