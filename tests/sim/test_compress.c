/* The compressed store alone: a kill at each step, churn, damage, a full heap and a failing spill file. */
#include "fault_layer.h"
#include "store/compress/compress.h"

#include "expect.h"

#include <lz4.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE (4 * KIB)
#define UNIT COMPRESS_UNIT_BYTES
#define MOST_BYTES (8 * UNIT)

struct rig {
    struct world world;
    struct compress_config config;
    struct compress_gauge gauge;
    uint64_t limit_bytes;
    bool spills;
    struct model_store model;
    struct fault_layer spill;

    struct store *store;
    struct loop_task *posted;
    struct event work;
    uint64_t steps_to_live; /* the worker dies just before the last of these changes to the heap; 0 spares it */
    uint64_t deaths;
    uint64_t most_held_bytes; /* the most that the gauge has shown at any of those changes */
    jmp_buf death;

    uint8_t *expected;
    uint8_t bytes[MOST_BYTES];
    struct iovec segment;
    struct store_io io;
    bool is_done;
};

static void failed(const char *text)
{
    fail_msg("%s", text);
}

/* ---- Workers ---- */

static void post(void *context, struct loop_task *task)
{
    struct rig *rig = context;
    rig->posted = task;
    world_schedule(&rig->world, &rig->work, rig->world.now_ns);
}

static void cancel(void *context, struct loop_task *task)
{
    (void)task;
    struct rig *rig = context;
    world_schedule(&rig->world, &rig->work, NEVER_NS);
}

static void run_posted(struct event *event)
{
    struct loop_task *task = CONTAINER_OF(event, struct rig, work)->posted;
    task->run(task);
}

static void before_heap_store(void *context)
{
    struct rig *rig = context;
    rig->most_held_bytes = MAX(rig->most_held_bytes, rig->gauge.held_bytes);
    if (rig->steps_to_live && !--rig->steps_to_live)
        longjmp(rig->death, 1);
}

static void start_worker(struct rig *rig)
{
    struct failure failure;
    compress_gauge_init(&rig->gauge, rig->config.heap_fd);
    rig->gauge.limit_bytes = rig->limit_bytes;
    rig->config.spill = rig->spills ? fault_layer_open(&rig->spill) : NULL;
    assert_int_equal(compress_open(&rig->config, &rig->store, &failure), 0);
}

static void end_worker(struct rig *rig)
{
    fault_layer_let_go(&rig->spill);
    model_store_orphan(&rig->model, &(struct arena){0});
    store_close(rig->store);
    model_store_land_orphans(&rig->model);
}

/* The next worker may die too, while it finishes what the last one left. */
static void replace_worker(struct rig *rig)
{
    rig->deaths++;
    rig->steps_to_live = random_below(&rig->world, 60);
    (void)setjmp(rig->death);
    end_worker(rig);
    start_worker(rig);
    rig->steps_to_live = 0;
}

/* A spill_limit_bytes of 0 means no spill file. */
static struct rig *rig_open(enum compression compression, uint64_t size_bytes, uint64_t spill_limit_bytes)
{
    struct rig *rig = allocate(sizeof *rig);
    struct failure failure;
    world_init(&rig->world, 1, failed);
    rig->spills = spill_limit_bytes > 0;
    rig->limit_bytes = rig->spills ? spill_limit_bytes : UINT64_MAX;
    const struct store_settings settings = {
        .size_bytes = rig->spills ? compress_spill_bytes(size_bytes) : PAGE,
        .block_bytes = PAGE,
        .max_io_bytes = MIB,
        .bytes_per_second = GIB,
        .latency_ns = 100 * MICROSECOND_NS,
        .starts_blank = true,
        .trim_effect = TRIM_ZEROES,
    };
    model_store_init(&rig->model, &rig->world, &settings, "spill");
    fault_layer_init(&rig->spill, &rig->world, &rig->model.store, 0);
    rig->config = (struct compress_config){
        .compression = compression,
        .heap_fd = compress_create_heap(2 * size_bytes, &failure),
        .size_bytes = size_bytes,
        .gauge = &rig->gauge,
        .post = post,
        .cancel = cancel,
        .before_heap_store = before_heap_store,
        .context = rig,
    };
    rig->work.run = run_posted;
    rig->expected = allocate(size_bytes);
    start_worker(rig);
    return rig;
}

static void rig_close(struct rig *rig)
{
    end_worker(rig);
    fault_layer_destroy(&rig->spill);
    model_store_destroy(&rig->model);
    close(rig->config.heap_fd);
    free(rig->expected);
    free(rig);
}

/* ---- Operations ---- */

static void note_done(struct store_io *io)
{
    CONTAINER_OF(io, struct rig, io)->is_done = true;
}

/* Runs one operation on `bytes`, and all that follows from it. Returns its error, or -ESRCH if the worker died. */
static int perform(struct rig *rig, enum store_op op, uint64_t offset, uint64_t length)
{
    bool has_data = op == STORE_READ || op == STORE_WRITE;
    rig->segment = (struct iovec){rig->bytes, length};
    rig->io = (struct store_io){op,
                                .offset = offset,
                                .length = length,
                                .segments = &rig->segment,
                                .segment_count = has_data,
                                .done = note_done};
    rig->is_done = false;
    if (setjmp(rig->death)) {
        replace_worker(rig);
        return rig->is_done ? rig->io.error : -ESRCH;
    }
    store_submit(rig->store, &rig->io);
    for (struct event *event; (event = world_advance(&rig->world, NEVER_NS));)
        event->run(event);
    assert_true(rig->is_done);
    return rig->io.error;
}

/* Each page of the range must be old or new. It is then expected to stay so. */
static void settle_doubt(struct rig *rig, uint64_t offset, uint64_t length)
{
    uint8_t *new_bytes = duplicate(rig->bytes, length);
    assert_int_equal(perform(rig, STORE_READ, offset, length), 0);
    for (uint64_t at = 0; at < length; at += PAGE)
        assert_true(memcmp(rig->bytes + at, new_bytes + at, PAGE) == 0 ||
                    memcmp(rig->bytes + at, rig->expected + offset + at, PAGE) == 0);
    free(new_bytes);
}

/* Writes pages that are this many percent noise, or trims them if that is 0. Returns the error of a live worker. */
static int change(struct rig *rig, uint64_t offset, uint64_t length, unsigned noise_percent)
{
    memset(rig->bytes, 0, length);
    for (uint64_t at = 0; at < length; at += PAGE)
        random_fill(&rig->world, rig->bytes + at, PAGE * noise_percent / 100);
    int error = perform(rig, noise_percent ? STORE_WRITE : STORE_TRIM, offset, length);
    if (error)
        settle_doubt(rig, offset, length);
    memcpy(rig->expected + offset, rig->bytes, length);
    return error == -ESRCH ? 0 : error;
}

static void change_at_random(struct rig *rig, uint64_t most_bytes)
{
    uint64_t offset = round_down(random_below(&rig->world, rig->config.size_bytes), PAGE);
    uint64_t length = round_up(random_scale(&rig->world, most_bytes), PAGE);
    unsigned noise_percent = (unsigned)RANDOM_PICK(&rig->world, 0, 3, 20, 30, 60, 100);
    assert_int_equal(change(rig, offset, MIN(length, rig->config.size_bytes - offset), noise_percent), 0);
}

static void fill(struct rig *rig, uint64_t start, uint64_t end, unsigned noise_percent)
{
    for (; start < end; start += UNIT)
        assert_int_equal(change(rig, start, UNIT, noise_percent), 0);
}

/* As the kernel counts it, less the header. */
static uint64_t ram_bytes(const struct rig *rig)
{
    struct stat file;
    assert_int_equal(fstat(rig->config.heap_fd, &file), 0);
    return (uint64_t)file.st_blocks * S_BLKSIZE - PAGE;
}

static void check(struct rig *rig)
{
    for (uint64_t at = 0; at < rig->config.size_bytes; at += MOST_BYTES) {
        assert_int_equal(perform(rig, STORE_READ, at, MOST_BYTES), 0);
        assert_int_equal(memcmp(rig->bytes, rig->expected + at, MOST_BYTES), 0);
    }
    assert_true(getpagesize() != PAGE || ram_bytes(rig) <= rig->gauge.held_bytes);
}

static void check_that_a_trim_frees_all(struct rig *rig)
{
    assert_int_equal(perform(rig, STORE_TRIM, 0, rig->config.size_bytes), 0);
    assert_int_equal(rig->gauge.held_bytes + rig->gauge.data_bytes + rig->gauge.spilled_bytes, 0);
    assert_true(getpagesize() != PAGE || ram_bytes(rig) == 0);
}

/* ---- The cases ---- */

/* Returns whether the worker died. Without a spill file, the units that do not compress fill more than one slab. */
static bool run_until_step(bool spills, uint64_t step)
{
    struct rig *rig = rig_open(COMPRESSION_LZ4, spills ? 2 * MOST_BYTES : 5 * MOST_BYTES, spills ? 4 * UNIT : 0);
    fill(rig, 0, rig->config.size_bytes - 7 * UNIT, 100);
    fill(rig, rig->config.size_bytes - 7 * UNIT, rig->config.size_bytes, 30);
    rig->steps_to_live = step;
    for (int changes = 0; changes < 14; changes++)
        change_at_random(rig, 3 * UNIT);
    rig->steps_to_live = 0;
    check(rig);
    check_that_a_trim_frees_all(rig);
    bool has_died = rig->deaths > 0;
    rig_close(rig);
    return has_died;
}

static void a_kill_at_any_step_loses_nothing_and_leaks_nothing(void **state)
{
    (void)state;
    for (int spills = 0; spills < 2; spills++) {
        uint64_t step = 1;
        while (run_until_step(spills, step))
            step++;
        assert_true(step > 50);
    }
}

/* Clients write while a new worker opens the store, and the cache refuses them if the gauge says that it is full. */
static void a_new_worker_never_counts_the_heap_twice(void **state)
{
    (void)state;
    struct rig *rig = rig_open(COMPRESSION_LZ4, MOST_BYTES, 0);
    fill(rig, 0, MOST_BYTES, 100);
    uint64_t held_bytes = rig->gauge.held_bytes, inherited_bytes = ram_bytes(rig) + PAGE;
    end_worker(rig);
    rig->most_held_bytes = 0;
    start_worker(rig);
    assert_int_equal(rig->most_held_bytes, inherited_bytes);
    assert_int_equal(rig->gauge.held_bytes, held_bytes);
    assert_int_equal(rig->gauge.data_bytes, MOST_BYTES);
    rig_close(rig);
}

/* What the data comes to if each unit's pages are compressed together, and nothing is wasted. */
static uint64_t live_compressed_bytes(const struct rig *rig)
{
    static const char zeroes[PAGE];
    static char gathered[UNIT], compressed[2 * UNIT];
    uint64_t bytes = 0;
    for (uint64_t unit = 0; unit < rig->config.size_bytes; unit += UNIT) {
        int length = 0;
        for (const uint8_t *page = rig->expected + unit; page < rig->expected + unit + UNIT; page += PAGE)
            if (memcmp(page, zeroes, PAGE) != 0)
                length = (int)((char *)mempcpy(gathered + length, page, PAGE) - gathered);
        int compressed_length = LZ4_compress_default(gathered, compressed, length, sizeof compressed);
        bytes += (uint64_t)MIN(length, compressed_length);
    }
    return bytes;
}

/* There is one change a second, and a worker dies every few minutes. The last hour mostly deletes. */
static void hours_of_churn_leave_no_holes(void **state)
{
    (void)state;
    struct rig *rig = rig_open(COMPRESSION_LZ4, 16 * MIB, 0);
    fill(rig, 0, 16 * MIB, 40);
    for (int hour = 0; hour < 3; hour++) {
        for (int second = 0; second < 3600; second++) {
            rig->world.now_ns += SECOND_NS;
            if (second % 200 == 0)
                rig->steps_to_live = random_scale(&rig->world, 20);
            if (hour < 2 || second % 2)
                change_at_random(rig, 4 * UNIT);
            else
                assert_int_equal(change(rig, random_below(&rig->world, 16 * MIB / PAGE) * PAGE, PAGE, 0), 0);
        }
        check(rig);
        EXPECT_WITHIN("churn", (double)ram_bytes(rig) / (double)live_compressed_bytes(rig), 1, 1.15);
    }
    assert_true(rig->deaths > 40);
    check_that_a_trim_frees_all(rig);
    rig_close(rig);
}

static void flip_heap_byte(const struct rig *rig, off_t offset)
{
    uint8_t byte;
    assert_int_equal(pread(rig->config.heap_fd, &byte, 1, offset), 1);
    byte ^= 0x10;
    assert_int_equal(pwrite(rig->config.heap_fd, &byte, 1, offset), 1);
}

/* The first unit is damaged. Its pages fail until each is written or trimmed, and never read as anything else. */
static void expect_damage(struct rig *rig)
{
    assert_int_equal(perform(rig, STORE_READ, 0, UNIT), -EIO);
    assert_false(store_peek(rig->store, 3 * PAGE, PAGE, rig->bytes));
    assert_true(rig->gauge.checksum_errors > 0);
    assert_int_equal(change(rig, 0, PAGE, 0), 0);
    assert_int_equal(change(rig, PAGE, PAGE, 30), 0);
    replace_worker(rig);
    assert_int_equal(perform(rig, STORE_READ, 0, 2 * PAGE), 0);
    assert_memory_equal(rig->bytes, rig->expected, 2 * PAGE);
    assert_int_equal(perform(rig, STORE_READ, 2 * PAGE, PAGE), -EIO);
    assert_false(store_peek(rig->store, 5 * PAGE, PAGE, rig->bytes));
    assert_int_equal(perform(rig, STORE_EXTENT, 2 * PAGE, PAGE), 0);
    assert_int_equal(rig->io.extent.flags, 0);
    assert_int_equal(change(rig, 2 * PAGE, 6 * PAGE, 30), 0);
    check(rig);
}

static void a_damaged_record_is_an_error(void **state)
{
    (void)state;
    /* Each byte of the header, and then the payload. The first slab follows the heap's own header. */
    for (off_t at = 0; at < 40; at++) {
        struct rig *rig = rig_open(at % 2 ? COMPRESSION_LZ4 : COMPRESSION_ZSTD, MOST_BYTES, 0);
        fill(rig, 0, 2 * UNIT, at % 3 ? 30 : 100);
        flip_heap_byte(rig, (off_t)MIB + (at < 16 ? at : 100 * at));
        expect_damage(rig);
        rig_close(rig);
    }
}

static void another_units_record_in_the_spill_file_is_an_error(void **state)
{
    (void)state;
    struct rig *rig = rig_open(COMPRESSION_ZSTD, MOST_BYTES, 2 * UNIT);
    fill(rig, 0, MOST_BYTES, 100);
    uint64_t place_bytes = compress_spill_bytes(UNIT);
    memcpy(rig->model.medium.visible, rig->model.medium.visible + place_bytes, place_bytes);
    expect_damage(rig);
    rig_close(rig);
}

static void a_full_heap_refuses_only_what_would_grow_it(void **state)
{
    (void)state;
    struct rig *rig = rig_open(COMPRESSION_LZ4, MOST_BYTES, 0);
    fill(rig, 0, 4 * UNIT, 60);
    rig->gauge.limit_bytes = UNIT;
    assert_int_equal(change(rig, 5 * UNIT, PAGE, 3), -ENOSPC);
    assert_int_equal(change(rig, 0, UNIT, 100), -ENOSPC);
    uint64_t held_bytes = rig->gauge.held_bytes;
    assert_int_equal(change(rig, 3 * UNIT + PAGE, 6 * PAGE, 0), 0);
    assert_true(rig->gauge.held_bytes < held_bytes);
    assert_int_equal(change(rig, PAGE, 4 * PAGE, 3), 0);
    check(rig);
    rig_close(rig);
}

static void a_failing_spill_file_loses_nothing(void **state)
{
    (void)state;
    const enum store_op ops[] = {STORE_WRITE, STORE_FLUSH};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        struct rig *rig = rig_open(COMPRESSION_LZ4, 2 * MOST_BYTES, 4 * UNIT);
        rig->spill.fault = (struct store_fault){1U << ops[i], 100, -ENOSPC, .until_ns = NEVER_NS};
        fill(rig, 0, 4 * UNIT, 100);
        assert_int_equal(change(rig, 4 * UNIT, UNIT, 100), -ENOSPC);
        assert_int_equal(change(rig, PAGE, PAGE, 0), 0);
        check(rig);

        rig->spill.fault = (struct store_fault){0};
        fill(rig, 4 * UNIT, 2 * MOST_BYTES, 100);
        assert_true(rig->gauge.held_bytes <= 4 * UNIT);
        check(rig);
        check_that_a_trim_frees_all(rig);
        bool is_zero;
        uint64_t size_bytes = rig->model.medium.size_bytes;
        assert_true(medium_run(&rig->model.medium, 0, size_bytes, &is_zero) == size_bytes && is_zero);
        rig_close(rig);
    }
}

static void only_a_page_that_is_read_alone_and_once_is_peeked_at(void **state)
{
    (void)state;
    struct rig *rig = rig_open(COMPRESSION_LZ4, MOST_BYTES, 0);
    fill(rig, 0, UNIT, 30);
    assert_true(store_peek(rig->store, 5 * PAGE + 7, 100, rig->bytes));
    assert_memory_equal(rig->bytes, rig->expected + 5 * PAGE + 7, 100);
    assert_false(store_peek(rig->store, 6 * PAGE, PAGE, rig->bytes));
    assert_false(store_peek(rig->store, 5 * PAGE, PAGE, rig->bytes));
    rig_close(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_damaged_record_is_an_error),
        cmocka_unit_test(another_units_record_in_the_spill_file_is_an_error),
        cmocka_unit_test(a_full_heap_refuses_only_what_would_grow_it),
        cmocka_unit_test(a_failing_spill_file_loses_nothing),
        cmocka_unit_test(only_a_page_that_is_read_alone_and_once_is_peeked_at),
        cmocka_unit_test(a_kill_at_any_step_loses_nothing_and_leaks_nothing),
        cmocka_unit_test(a_new_worker_never_counts_the_heap_twice),
        cmocka_unit_test(hours_of_churn_leave_no_holes),
    };
    return cmocka_run_group_tests_name("compress", tests, NULL, NULL);
}
