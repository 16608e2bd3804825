/* The numbered rules of store/store.h, checked against every kind of store in subject.c. */
#include "subject.h"

#include "../sim/fault_layer.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void scribble(unsigned char *bytes, size_t length, unsigned short *seed)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = (unsigned char)nrand48(seed);
}

static void write_page(struct subject *subject, size_t page, int value)
{
    memset(subject->expected + page * PAGE_BYTES, value, PAGE_BYTES);
    subject_transfer_scattered(subject, STORE_WRITE, page * PAGE_BYTES, PAGE_BYTES);
}

static int read_page(struct subject *subject)
{
    return rig_do(&subject->rig, STORE_READ, 0, PAGE_BYTES, subject->buffer);
}

static int flush(struct subject *subject, bool drain)
{
    struct rig_io io;
    rig_prepare(&subject->rig, &io, STORE_FLUSH, 0, 0, NULL);
    io.io.drain = drain;
    rig_submit(&io);
    return rig_await(&io);
}

/* ---- Rule 1: many operations at once ---- */

/* Writes that cover the disk between them, as many at once as a store must take. */
static void write_all_at_once(struct subject *subject, unsigned short *seed)
{
    struct rig_io *writes = calloc(STORE_MAX_IN_FLIGHT, sizeof *writes);
    size_t block = subject->store->block_bytes;
    size_t part = round_up(divide_up(subject->bytes, STORE_MAX_IN_FLIGHT), block);
    size_t count = divide_up(subject->bytes, part);
    scribble(subject->expected, subject->bytes, seed);
    for (size_t i = 0; i < count; i++) {
        size_t at = i * part;
        rig_prepare(&subject->rig, &writes[i], STORE_WRITE, at, MIN(part, subject->bytes - at), subject->expected + at);
        rig_submit(&writes[i]);
    }
    for (size_t i = 0; i < count; i++)
        assert_int_equal(rig_await(&writes[i]), 0);
    free(writes);
}

static void takes_a_full_queue(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    unsigned short seed[3] = {1};
    for (int round = 0; round < 3; round++)
        write_all_at_once(&subject, seed);
    subject_check(&subject);
    subject_close(&subject);
}

/* ---- Rule 2: one completion, and whole transfers. The rig checks each operation of every case for the first. ---- */

struct chain {
    struct rig_io io;
    pthread_t thread;
    unsigned left;
    bool is_submitting;
};

static void submit_again(struct store_io *io)
{
    struct chain *chain = CONTAINER_OF(io, struct chain, io.io);
    assert_true(pthread_equal(pthread_self(), chain->thread));
    assert_false(chain->is_submitting);
    assert_int_equal(io->error, 0);
    if (--chain->left == 0) {
        loop_stop(chain->io.rig->loop);
        return;
    }
    io->offset += PAGE_BYTES;
    chain->is_submitting = true;
    store_submit(chain->io.rig->store, io);
    chain->is_submitting = false;
}

/* The chain is longer than the queue, so it also shows that a store does not leak its places for operations. */
static void done_runs_on_the_loops_thread_and_may_submit(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    struct chain chain = {.thread = pthread_self(), .left = STORE_MAX_IN_FLIGHT + 2};
    memset(subject.expected, 7, chain.left * PAGE_BYTES);
    rig_prepare(&subject.rig, &chain.io, STORE_WRITE, 0, PAGE_BYTES, subject.expected);
    chain.io.io.done = submit_again;
    rig_submit(&chain.io);
    while (chain.left)
        loop_run(subject.rig.loop);
    subject_check(&subject);
    subject_close(&subject);
}

static void random_operation(struct subject *subject, unsigned short *seed)
{
    size_t block = subject->store->block_bytes;
    size_t offset = round_down(nrand48(seed) % subject->bytes, block);
    size_t wanted = block * (1 + nrand48(seed) % STORE_MAX_SEGMENTS);
    size_t length = MIN(wanted, subject->bytes - offset);
    long choice = nrand48(seed) % 6;
    if (choice == 0) {
        int error = rig_do(&subject->rig, STORE_TRIM, offset, length, NULL);
        assert_true(error == 0 || error == -EOPNOTSUPP);
    }
    if (choice <= 1) {
        scribble(subject->expected + offset, length, seed);
        subject_transfer_scattered(subject, STORE_WRITE, offset, length);
    } else if (choice <= 3) {
        subject_zero(subject, offset, length, choice == 3);
    } else if (choice == 4) {
        subject_transfer_scattered(subject, STORE_READ, offset, length);
    } else {
        subject_extent(subject, offset + length / 3, length - length / 3);
    }
}

static void matches_a_byte_array(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    unsigned short seed[3] = {2};
    subject_transfer_scattered(&subject, STORE_WRITE, 0, STORE_MAX_SEGMENTS * (size_t)subject.store->block_bytes);
    for (int step = 0; step < 80; step++)
        random_operation(&subject, seed);
    subject_check(&subject);
    subject_close(&subject);
}

static void serves_any_length_to_the_last_byte(void **state)
{
    const struct subject_kind *kind = *state;
    const size_t lengths[] = {1, 511, 513, 4095, 4096 + 512, 3 * 4096 + 3000, 100001};
    unsigned short seed[3] = {3};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        struct subject subject;
        subject_open(&subject, kind, lengths[i], false);
        subject_check(&subject);
        for (int step = 0; step < 12; step++)
            random_operation(&subject, seed);
        subject_check(&subject);
        write_all_at_once(&subject, seed);
        subject_check(&subject);
        subject_close(&subject);
    }
}

/* First before the loop has turned, then once the first has ended. */
static void closes_with_reads_in_flight(void **state)
{
    const struct subject_kind *kind = *state;
    for (int begun = 0; begun < 2; begun++) {
        struct subject subject;
        subject_open(&subject, kind, SUBJECT_BYTES, false);
        struct rig_io reads[64];
        size_t part = SUBJECT_BYTES / COUNT_OF(reads);
        for (size_t i = 0; i < COUNT_OF(reads); i++) {
            rig_prepare(&subject.rig, &reads[i], STORE_READ, i * part, part, subject.buffer + i * part);
            rig_submit(&reads[i]);
        }
        if (begun)
            loop_run(subject.rig.loop);
        subject_close_store(&subject);
        unsigned abandoned = subject.rig.in_flight;

        memset(subject.buffer, 1, SUBJECT_BYTES);
        usleep(5000);
        for (size_t turn = 0; turn < 4 * COUNT_OF(reads); turn++)
            subject_turn(&subject);
        assert_null(memchr(subject.buffer, FILL, SUBJECT_BYTES));
        assert_int_equal(subject.rig.in_flight, abandoned);
        subject_close(&subject);
    }
}

/* ---- Rule 3: no order. A store may choose any, but operations of different kinds must not disturb each other. ---- */

static void takes_every_kind_of_operation_together(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    static const enum store_op ops[] = {STORE_WRITE, STORE_FLUSH, STORE_READ, STORE_ZERO, STORE_EXTENT};
    struct rig_io ios[8 * COUNT_OF(ops)];
    const size_t part = 32 * KIB;
    for (size_t i = 0; i < COUNT_OF(ios); i++) {
        enum store_op op = ops[i % COUNT_OF(ops)];
        size_t length = op == STORE_FLUSH ? 0 : part;
        unsigned char *data = op == STORE_READ || op == STORE_WRITE ? subject.buffer + i * part : NULL;
        memset(subject.buffer + i * part, (int)i + 1, part);
        rig_prepare(&subject.rig, &ios[i], op, i * length, length, data);
        rig_submit(&ios[i]);
    }
    for (size_t i = 0; i < COUNT_OF(ios); i++) {
        enum store_op op = ios[i].io.op;
        if (rig_await(&ios[i]) == -EOPNOTSUPP && (op == STORE_ZERO || op == STORE_EXTENT))
            continue;
        assert_int_equal(ios[i].io.error, 0);
        if (store_op_changes(op))
            memset(subject.expected + i * part, op == STORE_WRITE ? (int)i + 1 : 0, part);
        if (op == STORE_READ)
            assert_memory_equal(subject.buffer + i * part, subject.expected + i * part, part);
    }
    subject_check(&subject);
    subject_close(&subject);
}

/* ---- Rule 4: flushes. subject_check tests the first half, and test_file_faults.c a file that loses writes. ---- */

static void come_back(struct subject *subject)
{
    subject_come_back(subject);
    uint64_t deadline_ns = clock_now_ns() + 30 * SECOND_NS;
    while (read_page(subject)) {
        assert_true(clock_now_ns() < deadline_ns);
        usleep(1000);
    }
}

static void fails_the_flush_after_a_reconnection(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    write_page(&subject, 1, 1);
    assert_int_equal(flush(&subject, false), 0);
    write_page(&subject, 100, 2);
    subject_go_away(&subject);
    assert_true(read_page(&subject) < 0);
    come_back(&subject);
    assert_true(flush(&subject, false) < 0);

    /* The failure is told once, and only the write that it covered needs to be made again. */
    write_page(&subject, 100, 2);
    subject_check(&subject);
    subject_close(&subject);
}

/* ---- Rule 5: no retries ---- */

static void fails_while_it_is_away_and_retries_nothing(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    assert_int_equal(read_page(&subject), 0);
    subject_go_away(&subject);
    memset(subject.buffer, 1, PAGE_BYTES);
    assert_true(rig_do(&subject.rig, STORE_WRITE, 0, PAGE_BYTES, subject.buffer) < 0);
    assert_true(read_page(&subject) < 0);
    assert_true(flush(&subject, false) < 0);
    assert_true(flush(&subject, true) < 0);
    assert_int_equal(store_pressure(subject.store), STORE_PRESSURE_NONE);
    assert_int_equal(store_permanent_error(subject.store), 0);

    come_back(&subject);
    (void)flush(&subject, false); /* it may still be owed an error */
    write_page(&subject, 0, 2);
    subject_check(&subject);
    subject_close(&subject);
}

/* ---- Rule 6: drains ---- */

static uint64_t undrained_bytes(const struct store *store)
{
    uint64_t bytes = 0;
    for (struct store_status status = store_get_status(store);; status = store_get_status(status.below[0])) {
        bytes += status.undrained_bytes;
        if (!status.below_count)
            return bytes;
    }
}

static void a_drain_reaches_the_leaf(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    bool has_log = subject.kind->log_bytes || subject.kind->has_write_log;
    assert_int_equal(subject.store->needs_drain, has_log);
    write_page(&subject, 1, 1);
    assert_int_equal(flush(&subject, false), 0);
    assert_int_equal(subject_leaf_is_expected(&subject), !has_log);
    assert_int_equal(undrained_bytes(subject.store), has_log ? PAGE_BYTES : 0);

    /* It covers what an earlier flush covered, although nothing has changed since. */
    assert_int_equal(flush(&subject, true), 0);
    assert_true(subject_leaf_is_expected(&subject));
    assert_int_equal(undrained_bytes(subject.store), 0);

    write_page(&subject, 2, 2);
    assert_int_equal(flush(&subject, true), 0);
    assert_true(subject_leaf_is_expected(&subject));
    subject_close(&subject);
}

/* ---- Rule 7: pressure ---- */

/* Writes a page, which must succeed, and returns the most pressure that the top store showed meanwhile. */
static enum store_pressure pressure_during_write(struct subject *subject, size_t page)
{
    struct rig_io io;
    unsigned char *data = memset(subject->expected + page * PAGE_BYTES, 3, PAGE_BYTES);
    rig_prepare(&subject->rig, &io, STORE_WRITE, page * PAGE_BYTES, PAGE_BYTES, data);
    rig_submit(&io);
    enum store_pressure most = STORE_PRESSURE_NONE;
    for (; !io.completions; subject_turn(subject)) {
        enum store_pressure now = store_pressure(subject->store);
        assert_int_equal(store_get_status(subject->store).pressure, now);
        most = MAX(most, now);
    }
    assert_int_equal(io.io.error, 0);
    return most;
}

static void shows_no_pressure_when_it_holds_nothing_back(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    assert_int_equal(pressure_during_write(&subject, 0), STORE_PRESSURE_NONE);
    subject_close(&subject);
}

static void slow_on_purpose_shows_at_the_top_but_a_hang_does_not(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    struct fault_layer *layer = subject_fault_layer(&subject);
    layer->slow_until_ns = layer->world->now_ns + 100 * SECOND_NS;
    assert_int_equal(pressure_during_write(&subject, 0), STORE_PRESSURE_SLOW);
    assert_int_equal(store_pressure(subject.store), STORE_PRESSURE_NONE);
    layer->hung_until_ns = layer->world->now_ns + 100 * SECOND_NS;
    assert_int_equal(pressure_during_write(&subject, 1), STORE_PRESSURE_NONE);
    subject_check(&subject);
    subject_close(&subject);
}

static void a_full_layer_makes_room_and_fails_nothing(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    size_t pages = subject.kind->log_bytes / PAGE_BYTES;
    for (size_t page = 0; page < pages; page++)
        assert_int_equal(pressure_during_write(&subject, page), STORE_PRESSURE_NONE);
    assert_int_equal(pressure_during_write(&subject, pages), STORE_PRESSURE_FULL);
    assert_int_equal(store_pressure(subject.store), STORE_PRESSURE_NONE);
    subject_check(&subject);
    subject_close(&subject);
}

/* ---- Rule 8: nested status ---- */

static void its_status_leads_down_to_the_leaf(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    struct store_status status = store_get_status(subject.store);
    assert_string_equal(status.name, subject.store->name);
    assert_string_equal(status.method, subject.store->method);
    char stack[80] = "";
    for (;; status = store_get_status(status.below[0])) {
        snprintf(stack + strlen(stack), sizeof stack - strlen(stack), "%s%s", *stack ? "/" : "", status.kind);
        bool is_spill_file = subject.kind->spills && !status.below_count;
        assert_int_equal(status.size_bytes, is_spill_file ? compress_spill_bytes(SUBJECT_BYTES) : SUBJECT_BYTES);
        assert_int_equal(status.permanent_error, 0);
        if (!status.below_count)
            break;
        assert_int_equal(status.below_count, 1);
    }
    assert_string_equal(stack, subject.kind->stack);
    subject_close(&subject);
}

/* ---- Which kinds a case applies to ---- */

static bool is_durable(const struct subject_kind *kind)
{
    return kind->leaf != LEAF_COMPRESSED;
}

static bool has_any_length(const struct subject_kind *kind)
{
    return !kind->sector_bytes;
}

static bool is_remote(const struct subject_kind *kind)
{
    return kind->leaf == LEAF_NBD || kind->leaf == LEAF_RBD;
}

static bool has_fault_layer(const struct subject_kind *kind)
{
    return kind->fault_layers > 0;
}

static bool can_go_away(const struct subject_kind *kind)
{
    return is_remote(kind) || has_fault_layer(kind);
}

static bool keeps_a_log(const struct subject_kind *kind)
{
    return kind->log_bytes > 0;
}

int main(void)
{
    static const struct subject_case cases[] = {
        SUBJECT_CASE(takes_a_full_queue, NULL),
        SUBJECT_CASE(done_runs_on_the_loops_thread_and_may_submit, NULL),
        SUBJECT_CASE(matches_a_byte_array, NULL),
        SUBJECT_CASE(serves_any_length_to_the_last_byte, has_any_length),
        SUBJECT_CASE(closes_with_reads_in_flight, NULL),
        SUBJECT_CASE(takes_every_kind_of_operation_together, NULL),
        SUBJECT_CASE(fails_the_flush_after_a_reconnection, is_remote),
        SUBJECT_CASE(fails_while_it_is_away_and_retries_nothing, can_go_away),
        SUBJECT_CASE(a_drain_reaches_the_leaf, is_durable),
        SUBJECT_CASE(shows_no_pressure_when_it_holds_nothing_back, NULL),
        SUBJECT_CASE(slow_on_purpose_shows_at_the_top_but_a_hang_does_not, has_fault_layer),
        SUBJECT_CASE(a_full_layer_makes_room_and_fails_nothing, keeps_a_log),
        SUBJECT_CASE(its_status_leads_down_to_the_leaf, NULL),
    };
    return subject_run_cases("store_contract", cases, COUNT_OF(cases));
}
