/*
 * Real threads on one disk: reads without the lock and pinned reads race with writes, zeroes, write-back and eviction.
 *
 * Each page has one writer, which numbers its changes. A page's bytes follow from its own number and that generation,
 * so a reader can tell whether they are whole, and whether they were the page's contents at any time during the read.
 * In the last cases, all writers overwrite the same few pages instead.
 */
#include "base/base.h"
#include "core/cache/cache.h"
#include "core/disk/disk.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* cmocka has a `fail` of its own, so it comes after base/failure.h. */
#include <cmocka.h>

enum {
    PAGE_BYTES = 4096,
    RUN_PAGES = 4, /* the longest request; writers own runs of this length in turn */
    HOT_PAGES = 16,
    PAGES = 1024, /* enough for a memory disk's index to grow */
    WRITERS = 2,
    READERS = 3,
    CHANGES_PER_WRITER = 2000,
    RIVALS = 4,
    WRITES_PER_RIVAL = 1000,
    SEED = 20481,
};

#define DISK_BYTES ((uint64_t)PAGES * PAGE_BYTES)

struct page {
    uint64_t generation; /* 0 in a page of zeroes */
    uint64_t words[PAGE_BYTES / sizeof(uint64_t) - 1];
};

struct history {
    _Atomic uint64_t begun, acknowledged, last_zero; /* generations; last_zero counts from when it is begun */
};

struct rig {
    struct disk_host host;
    struct budget *budget;
    int arena_fd;
    struct disk *disk;
    struct loop *loop;
    struct loop_task poll_task, store_task;
    struct loop_timer poll_timer;
    pthread_t disk_thread;

    struct store store;
    struct store_io_queue in_flight;
    unsigned store_seed;
    struct page stored[PAGES];

    struct history histories[PAGES];
    atomic_uint writers_left, faults;
};

struct client {
    struct rig *rig;
    unsigned number, seed;
    pthread_t thread;
    struct disk_request request;
    sem_t ended;
    struct page pages[RUN_PAGES];
};

static unsigned pick(unsigned *seed, unsigned limit)
{
    return (unsigned)rand_r(seed) % limit;
}

/* Lets the other threads run, however few cores there are. */
static void pause_sometimes(unsigned *seed)
{
    if (!pick(seed, 32))
        nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND_NS}, NULL);
}

void *real_memcpy(void *to, const void *from, size_t length) __asm__("__real_memcpy");
void *halting_memcpy(void *to, const void *from, size_t length) __asm__("__wrap_memcpy");

/* The linker sends every memcpy here. Left to chance, a thread would hardly ever be overtaken inside a page. */
void *halting_memcpy(void *to, const void *from, size_t length)
{
    if (length < PAGE_BYTES)
        return real_memcpy(to, from, length);
    static _Thread_local unsigned seed = SEED;
    size_t half = PAGE_BYTES / 2;
    real_memcpy(to, from, half);
    pause_sometimes(&seed);
    real_memcpy((char *)to + half, (const char *)from + half, length - half);
    return to;
}

void real_copy_run(struct cache *cache, struct cache_run run) __asm__("__real_cache_copy_run");
void halting_copy_run(struct cache *cache, struct cache_run run) __asm__("__wrap_cache_copy_run");

/* The same for a writer's copy outside the lock. */
void halting_copy_run(struct cache *cache, struct cache_run run)
{
    static _Thread_local unsigned seed = SEED;
    uint32_t half = MIN(run.length, PAGE_BYTES) / 2;
    real_copy_run(cache, (struct cache_run){run.at, run.bytes, half});
    pause_sometimes(&seed);
    real_copy_run(cache, (struct cache_run){run.at + half, run.bytes + half, run.length - half});
}

/* cmocka's assertions work only on the main thread. */
static void report(struct rig *rig, const char *fault, uint64_t page)
{
    if (!atomic_fetch_add(&rig->faults, 1))
        (void)fprintf(stderr, "seed %d, page %ju: %s\n", SEED, (uintmax_t)page, fault);
}

static void describe(struct page *bytes, uint64_t page, uint64_t generation)
{
    bytes->generation = generation;
    for (size_t at = 0; at < COUNT_OF(bytes->words); at++)
        bytes->words[at] = generation ? generation << 32 | page << 16 | at : 0;
}

/* `oldest` is the generation that had been acknowledged when the read began. */
static void judge(struct rig *rig, const struct page *bytes, uint64_t page, uint64_t oldest)
{
    struct history *history = &rig->histories[page];
    struct page whole;
    describe(&whole, page, bytes->generation);
    if (memcmp(bytes, &whole, sizeof whole) != 0)
        report(rig, "it is torn, or another page's", page);
    else if ((whole.generation ? whole.generation : atomic_load(&history->last_zero)) < oldest)
        report(rig, "it is stale", page);
    else if (whole.generation > atomic_load(&history->begun))
        report(rig, "it was never written", page);
}

static void perform(struct rig *rig, struct store_io *io)
{
    char *stored = (char *)rig->stored + io->offset;
    if (io->op == STORE_ZERO)
        memset(stored, 0, io->length);
    for (int at = 0; at < io->segment_count; stored += io->segments[at++].iov_len) {
        if (io->op == STORE_READ)
            memcpy(io->segments[at].iov_base, stored, io->segments[at].iov_len);
        else
            memcpy(stored, io->segments[at].iov_base, io->segments[at].iov_len);
    }
    io->error = 0;
}

/* One operation for each turn of the loop, so that others stay in flight across polls. */
static void complete_one(struct loop_task *task)
{
    struct rig *rig = CONTAINER_OF(task, struct rig, store_task);
    struct store_io *io = TAILQ_FIRST(&rig->in_flight);
    TAILQ_REMOVE(&rig->in_flight, io, link);
    if (!TAILQ_EMPTY(&rig->in_flight))
        loop_post(rig->loop, task);
    /* A read is done early and a write late: the worst times for a stale fill, and for a frame changed in flight. */
    if (io->op != STORE_READ)
        perform(rig, io);
    io->done(io);
}

static void submit_to_store(struct store *store, struct store_io *io)
{
    struct rig *rig = CONTAINER_OF(store, struct rig, store);
    if (io->op == STORE_READ)
        perform(rig, io);
    if (pick(&rig->store_seed, 4))
        TAILQ_INSERT_TAIL(&rig->in_flight, io, link);
    else
        TAILQ_INSERT_HEAD(&rig->in_flight, io, link);
    loop_post(rig->loop, &rig->store_task);
}

static uint64_t now_ns(struct disk_host *host)
{
    (void)host;
    return clock_now_ns();
}

static void wake(struct disk_host *host)
{
    struct rig *rig = CONTAINER_OF(host, struct rig, host);
    loop_post(rig->loop, &rig->poll_task);
}

static void poll_disk(struct loop_task *task)
{
    struct rig *rig = CONTAINER_OF(task, struct rig, poll_task);
    loop_set_timer(rig->loop, &rig->poll_timer, disk_poll(rig->disk));
}

static void poll_is_due(struct loop_timer *timer)
{
    wake(&CONTAINER_OF(timer, struct rig, poll_timer)->host);
}

static void *run_disk_thread(void *loop)
{
    loop_run(loop);
    return NULL;
}

static void request_done(struct disk_request *request)
{
    sem_post(&CONTAINER_OF(request, struct client, request)->ended);
}

static void request(struct client *client, enum disk_op op, uint64_t first, uint64_t count)
{
    uint64_t offset = first * PAGE_BYTES, length = count * PAGE_BYTES, done = 0;
    /* Half of the writes go libweir's way. */
    if (op == DISK_WRITE && pick(&client->seed, 2))
        done = disk_overwrite(client->rig->disk, client->pages, length, offset);
    if (done && done == length)
        return;
    const struct iovec segment = {(char *)client->pages + done, sizeof client->pages - done};
    client->request =
        (struct disk_request){.op = op, .offset = offset + done, .length = length - done, .segments = &segment};
    client->request.done = request_done;
    if (!disk_submit(client->rig->disk, &client->request))
        (void)TEMP_FAILURE_RETRY(sem_wait(&client->ended));
    client->request.segments = NULL;
    if (client->request.error)
        report(client->rig, "a request failed", first);
}

/* Most requests collide on a few pages, and the rest keep the cache evicting. */
static unsigned pick_run(struct client *client)
{
    return pick(&client->seed, (pick(&client->seed, 4) ? HOT_PAGES : PAGES) / RUN_PAGES);
}

static void change_pages(struct client *client, uint64_t generation)
{
    unsigned run = pick_run(client) / WRITERS * WRITERS + client->number, skipped = pick(&client->seed, RUN_PAGES);
    unsigned first = run * RUN_PAGES + skipped, count = 1 + pick(&client->seed, RUN_PAGES - skipped);
    static const enum disk_op ops[] = {DISK_WRITE, DISK_WRITE, DISK_WRITE, DISK_WRITE, DISK_ZERO, DISK_TRIM};
    enum disk_op op = ops[pick(&client->seed, COUNT_OF(ops))];
    /* Zeroes that arrive as data may drop the frame too. */
    bool zeroes = op != DISK_WRITE || !pick(&client->seed, 16);

    struct history *histories = &client->rig->histories[first];
    for (unsigned at = 0; at < count; at++) {
        describe(&client->pages[at], first + at, zeroes ? 0 : generation);
        atomic_store(&histories[at].begun, generation);
        if (zeroes)
            atomic_store(&histories[at].last_zero, generation);
    }
    request(client, op, first, count);
    for (unsigned at = 0; at < count; at++)
        atomic_store(&histories[at].acknowledged, generation);
}

static void *run_writer(void *argument)
{
    struct client *client = argument;
    for (uint64_t generation = 1; generation <= CHANGES_PER_WRITER; generation++) {
        change_pages(client, generation);
        if (!pick(&client->seed, 256))
            request(client, DISK_FLUSH, 0, 0);
    }
    atomic_fetch_sub(&client->rig->writers_left, 1);
    return NULL;
}

/* Returns how many pages of the run were cached. */
static size_t read_pinned(struct client *client, uint64_t first)
{
    struct iovec segments[RUN_PAGES];
    uint32_t frames[RUN_PAGES];
    struct disk_pins pins = {.segments = segments, .frames = frames, .room = RUN_PAGES};
    size_t length = disk_pin(client->rig->disk, first * PAGE_BYTES, sizeof client->pages, &pins);
    pause_sometimes(&client->seed);
    char *to = (char *)client->pages;
    for (uint32_t at = 0; at < pins.segment_count; to += segments[at++].iov_len)
        memcpy(to, segments[at].iov_base, segments[at].iov_len);
    disk_unpin(client->rig->disk, &pins);
    return length / PAGE_BYTES;
}

static void read_run(struct client *client, unsigned run, bool pinned)
{
    uint64_t first = (uint64_t)run * RUN_PAGES, oldest[RUN_PAGES];
    for (size_t at = 0; at < RUN_PAGES; at++)
        oldest[at] = atomic_load(&client->rig->histories[first + at].acknowledged);
    size_t count = pinned ? read_pinned(client, first) : RUN_PAGES;
    if (!pinned)
        request(client, DISK_READ, first, count);
    for (size_t at = 0; at < RUN_PAGES && at < count; at++)
        judge(client->rig, &client->pages[at], first + at, oldest[at]);
}

static void *run_reader(void *argument)
{
    struct client *client = argument;
    while (atomic_load(&client->rig->writers_left))
        read_run(client, pick_run(client), !pick(&client->seed, 4));
    return NULL;
}

static struct rig *open_rig(struct disk_config config, uint64_t memory_bytes)
{
    static const struct store_ops store_ops = {.submit = submit_to_store};
    struct rig *rig = calloc(1, sizeof *rig);
    assert_non_null(rig);
    rig->host = (struct disk_host){.now_ns = now_ns, .wake = wake};
    rig->poll_task.run = poll_disk;
    rig->poll_timer.expired = poll_is_due;
    rig->store_task.run = complete_one;
    rig->store_seed = SEED;
    rig->store = (struct store){.ops = &store_ops,
                                .name = "memory",
                                .size_bytes = DISK_BYTES,
                                .block_bytes = 512,
                                .max_io_bytes = MIB,
                                .zeroes_cheaply = true};
    TAILQ_INIT(&rig->in_flight);
    assert_int_equal(loop_create(&rig->loop), 0);

    struct failure failure;
    config.host = &rig->host;
    config.budget = rig->budget = budget_create(memory_bytes, 1);
    config.arena_fd = rig->arena_fd = disk_create_arena("threads", DISK_BYTES, memory_bytes, &failure);
    config.stores[0] = &rig->store;
    config.delay_ns = MILLISECOND_NS;
    config.store_timeout_ns = 600 * SECOND_NS;
    assert_non_null(rig->budget);
    assert_int_equal(disk_open(&config, &rig->disk, &failure), 0);
    wake(&rig->host);
    assert_int_equal(pthread_create(&rig->disk_thread, NULL, run_disk_thread, rig->loop), 0);
    return rig;
}

static void close_rig(struct rig *rig)
{
    disk_close(rig->disk);
    close(rig->arena_fd);
    budget_destroy(rig->budget);
    loop_destroy(rig->loop);
    free(rig);
}

static void race(struct disk_config config, uint64_t memory_bytes)
{
    struct rig *rig = open_rig(config, memory_bytes);
    struct client clients[WRITERS + READERS];
    atomic_store(&rig->writers_left, WRITERS);
    for (unsigned number = COUNT_OF(clients); number--;) {
        struct client *client = &clients[number];
        *client = (struct client){.rig = rig, .number = number, .seed = SEED + number};
        sem_init(&client->ended, 0, 0);
        assert_int_equal(pthread_create(&client->thread, NULL, number < WRITERS ? run_writer : run_reader, client), 0);
    }
    for (size_t number = 0; number < COUNT_OF(clients); number++)
        pthread_join(clients[number].thread, NULL);

    for (unsigned run = 0; run < PAGES / RUN_PAGES; run++)
        read_run(clients, run, false);
    request(clients, DISK_SYNC, 0, 0);
    loop_stop(rig->loop);
    pthread_join(rig->disk_thread, NULL);

    const char *broken = disk_check(rig->disk);
    assert_string_equal(broken ? broken : "", "");
    if (!config.policy.flushes_are_free)
        assert_int_equal(disk_pinned_frames(rig->disk), 0);
    for (uint64_t page = 0; page < PAGES && config.store_count && !config.policy.flushes_are_free; page++)
        judge(rig, &rig->stored[page], page, atomic_load(&rig->histories[page].acknowledged));
    assert_int_equal(atomic_load(&rig->faults), 0);
    close_rig(rig);
}

static void memory_disk_is_never_torn_or_stale(void **state)
{
    (void)state;
    race((struct disk_config){0}, DISK_BYTES);
}

static void smallest_cache_is_never_torn_or_stale(void **state)
{
    (void)state;
    race((struct disk_config){.store_count = 1}, DISK_MIN_MEMORY_BYTES);
}

static void cache_that_reads_ahead_is_never_torn_or_stale(void **state)
{
    (void)state;
    race((struct disk_config){.store_count = 1}, DISK_BYTES / 8);
}

static void spilling_disk_is_never_torn_or_stale(void **state)
{
    (void)state;
    race((struct disk_config){.store_count = 1, .policy = disk_policy_for((struct disk_mode){.spills = true})},
         DISK_BYTES / 8);
}

/* ---- Rivals: writers that overwrite the same pages, mostly with no lock, and read them back ---- */

static void *run_rival(void *argument)
{
    struct client *client = argument;
    for (uint64_t count = 0; count < WRITES_PER_RIVAL; count++) {
        unsigned first = pick(&client->seed, HOT_PAGES - RUN_PAGES + 1);
        for (unsigned at = 0; at < RUN_PAGES; at++)
            describe(&client->pages[at], first + at, 1 + count * RIVALS + client->number);
        request(client, DISK_WRITE, first, RUN_PAGES);
        if (!pick(&client->seed, 8))
            read_run(client, pick(&client->seed, HOT_PAGES / RUN_PAGES), !pick(&client->seed, 4));
        if (!pick(&client->seed, 256))
            request(client, DISK_FLUSH, 0, 0);
    }
    return NULL;
}

static void race_rivals(struct disk_config config)
{
    struct rig *rig = open_rig(config, DISK_BYTES);
    struct client clients[RIVALS];
    /* No order is known among the writes to a page, so any of them will do, as long as it is whole. */
    for (unsigned page = 0; page < HOT_PAGES; page++)
        atomic_store(&rig->histories[page].begun, UINT64_MAX);
    for (unsigned number = 0; number < RIVALS; number++) {
        struct client *client = &clients[number];
        *client = (struct client){.rig = rig, .number = number, .seed = SEED + number};
        sem_init(&client->ended, 0, 0);
        assert_int_equal(pthread_create(&client->thread, NULL, run_rival, client), 0);
    }
    for (unsigned number = 0; number < RIVALS; number++)
        pthread_join(clients[number].thread, NULL);
    request(clients, DISK_SYNC, 0, 0);
    loop_stop(rig->loop);
    pthread_join(rig->disk_thread, NULL);

    for (unsigned run = 0; run < HOT_PAGES / RUN_PAGES; run++) {
        read_run(clients, run, false);
        if (config.store_count && !config.policy.flushes_are_free)
            assert_memory_equal(clients->pages, &rig->stored[(size_t)run * RUN_PAGES], sizeof clients->pages);
    }
    struct disk_stats stats;
    disk_get_stats(rig->disk, &stats);
    assert_int_equal(stats.written_bytes, (uint64_t)RIVALS * WRITES_PER_RIVAL * RUN_PAGES * PAGE_BYTES);
    assert_null(disk_check(rig->disk));
    assert_int_equal(atomic_load(&rig->faults), 0);
    close_rig(rig);
}

static void rivals_never_tear_a_memory_disks_page(void **state)
{
    (void)state;
    race_rivals((struct disk_config){0});
}

static void rivals_leave_the_store_with_what_the_cache_holds(void **state)
{
    (void)state;
    race_rivals((struct disk_config){.store_count = 1});
}

static void rivals_never_tear_a_spilling_disks_page(void **state)
{
    (void)state;
    race_rivals((struct disk_config){.store_count = 1, .policy = disk_policy_for((struct disk_mode){.spills = true})});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_disk_is_never_torn_or_stale),
        cmocka_unit_test(smallest_cache_is_never_torn_or_stale),
        cmocka_unit_test(cache_that_reads_ahead_is_never_torn_or_stale),
        cmocka_unit_test(spilling_disk_is_never_torn_or_stale),
        cmocka_unit_test(rivals_never_tear_a_memory_disks_page),
        cmocka_unit_test(rivals_leave_the_store_with_what_the_cache_holds),
        cmocka_unit_test(rivals_never_tear_a_spilling_disks_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
