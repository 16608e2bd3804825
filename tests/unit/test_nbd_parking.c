/* The NBD server over a store that stalls and fails on demand. One thread plays client, server and store in turn. */
#include "base/base.h"
#include "core/cache/cache.h"
#include "core/disk/disk.h"
#include "export/nbd/connection.h"
#include "export/nbd/nbd.h"
#include "export/nbd/wire.h"

#include <errno.h>
#include <malloc.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

enum { SLOW, RAM, DISK_COUNT }; /* their export names are these digits */
enum { DISK_BYTES = 64 << 20, STORED_BYTE = 0x5a, MAX_TURNS = 10000 };

struct world {
    struct disk_host host;
    uint64_t now_ns;
    struct store store;
    struct store_io_queue in_flight;
    bool stalled;
    uint64_t bad_offset; /* reads that reach past it fail */
    struct budget *budget;
    int arena_fds[DISK_COUNT];
    struct disk *disks[DISK_COUNT];
    struct loop *loop;
    struct nbd_server *server;
    struct nbd_export *exports[DISK_COUNT];
};

static uint64_t now_ns(struct disk_host *host)
{
    return CONTAINER_OF(host, struct world, host)->now_ns;
}

/* Every turn polls the disks anyway. */
static void wake(struct disk_host *host)
{
    (void)host;
}

static void submit(struct store *store, struct store_io *io)
{
    TAILQ_INSERT_TAIL(&CONTAINER_OF(store, struct world, store)->in_flight, io, link);
}

static void turn(struct world *world)
{
    if (!world->stalled) /* a stall lasts as long as the test likes, and never times out */
        world->now_ns += 10 * MILLISECOND_NS;
    for (struct store_io *io; !world->stalled && (io = TAILQ_FIRST(&world->in_flight));) {
        TAILQ_REMOVE(&world->in_flight, io, link);
        bool reads = io->op == STORE_READ;
        for (int i = 0; reads && i < io->segment_count; i++)
            memset(io->segments[i].iov_base, STORED_BYTE, io->segments[i].iov_len);
        io->error = reads && io->offset + io->length > world->bad_offset ? -EIO : 0;
        io->done(io);
    }
    for (int i = 0; i < DISK_COUNT; i++)
        disk_poll(world->disks[i]);
    loop_stop(world->loop);
    loop_run(world->loop);
}

static int set_up(void **state)
{
    static const struct store_ops ops = {.submit = submit};
    struct world *world = *state = calloc(1, sizeof *world);
    world->host = (struct disk_host){.now_ns = now_ns, .wake = wake};
    world->now_ns = SECOND_NS;
    world->store = (struct store){&ops, "slow", "test", DISK_BYTES, .block_bytes = 512, .max_io_bytes = 128 << 10};
    TAILQ_INIT(&world->in_flight);
    world->bad_offset = DISK_BYTES;
    world->budget = budget_create(8 * MIB, DISK_COUNT);
    struct failure failure;
    for (int i = 0; i < DISK_COUNT; i++) {
        world->arena_fds[i] = disk_create_arena("test", DISK_BYTES, 4 * MIB, &failure);
        struct disk_config config = {.host = &world->host,
                                     .budget = world->budget,
                                     .arena_fd = world->arena_fds[i],
                                     .stores = {&world->store},
                                     .store_count = i == SLOW,
                                     .delay_ns = 5 * SECOND_NS,
                                     .store_timeout_ns = SECOND_NS};
        assert_int_equal(disk_open(&config, &world->disks[i], &failure), 0);
    }
    assert_int_equal(loop_create(&world->loop), 0);
    const struct nbd_server_config server = {.loops = &world->loop, .loop_count = 1};
    assert_int_equal(nbd_server_create(&server, &world->server, &failure), 0);
    for (int i = 0; i < DISK_COUNT; i++) {
        const struct nbd_export_config export = {.name = i == SLOW ? "0" : "1", .disk = world->disks[i]};
        assert_int_equal(nbd_export_add(world->server, &export, &world->exports[i], &failure), 0);
    }
    return 0;
}

static int tear_down(void **state)
{
    struct world *world = *state;
    nbd_server_destroy(world->server);
    for (int i = 0; i < DISK_COUNT; i++) {
        disk_close(world->disks[i]);
        close(world->arena_fds[i]);
    }
    loop_destroy(world->loop);
    budget_destroy(world->budget);
    free(world);
    return 0;
}

/* Returns how many bytes came before the server hung up. */
static size_t receive(struct world *world, int fd, uint8_t *bytes, size_t length)
{
    size_t done = 0;
    for (int turns = 0; done < length; turns++) {
        assert_true(turns < MAX_TURNS);
        ssize_t count = recv(fd, bytes + done, length - done, 0);
        if (count > 0)
            done += (size_t)count;
        else if (count < 0 && errno == EAGAIN)
            turn(world);
        else
            break;
    }
    return done;
}

/* Returns -1 if the server turns the client away. */
static int connect_to(struct world *world, int disk)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    nbd_server_adopt(world->server, ends[1]);
    uint8_t bytes[18 + 10];
    uint8_t *end = wire_put32(bytes, NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES);
    end = wire_put32(wire_put32(wire_put64(end, NBD_OPTION_MAGIC), NBD_OPT_EXPORT_NAME), 1);
    *end++ = (uint8_t)('0' + disk);
    assert_int_equal(send(ends[0], bytes, (size_t)(end - bytes), 0), end - bytes);
    if (receive(world, ends[0], bytes, sizeof bytes) == sizeof bytes)
        return ends[0];
    close(ends[0]);
    return -1;
}

/* The offset serves as the cookie. A write is sent with as much of its payload as the socket takes. */
static void ask(int fd, uint16_t type, uint16_t flags, uint64_t offset, uint32_t length)
{
    uint8_t bytes[NBD_REQUEST_BYTES + (128 << 10)];
    uint8_t *end = wire_put16(wire_put16(wire_put32(bytes, NBD_REQUEST_MAGIC), flags), type);
    end = wire_put32(wire_put64(wire_put64(end, offset), offset), length);
    size_t payload_bytes = type == NBD_CMD_WRITE ? MIN(length, 128 << 10) : 0;
    memset(end, (int)(offset / 4096 + 1), payload_bytes);
    assert_true(send(fd, bytes, NBD_REQUEST_BYTES + payload_bytes, 0) >= NBD_REQUEST_BYTES);
}

static void expect_reply(struct world *world, int fd, uint32_t error, uint64_t cookie)
{
    uint8_t reply[NBD_SIMPLE_REPLY_BYTES] = {0};
    assert_int_equal(receive(world, fd, reply, sizeof reply), sizeof reply);
    assert_int_equal(wire_get32(reply + 4), error);
    assert_int_equal(wire_get64(reply + 8), cookie);
}

/* Returns how many of them came. */
static size_t expect_bytes(struct world *world, int fd, int value, size_t length)
{
    uint8_t *bytes = malloc(length);
    size_t count = receive(world, fd, bytes, length), same = 0;
    while (same < count && bytes[same] == value)
        same++;
    free(bytes);
    assert_int_equal(same, count);
    return count;
}

static void expect_read(struct world *world, int fd, uint64_t offset, uint32_t length, int value)
{
    ask(fd, NBD_CMD_READ, 0, offset, length);
    expect_reply(world, fd, 0, offset);
    assert_int_equal(expect_bytes(world, fd, value, length), length);
}

static void reads_pass_parked_writes_whose_bytes_stay_put(void **state)
{
    struct world *world = *state;
    int fd = connect_to(world, SLOW);
    disk_hold_writes(world->disks[SLOW], true);
    for (uint64_t page = 0; page < 100; page++) {
        ask(fd, NBD_CMD_WRITE, 0, page * 4096, 4096);
        expect_read(world, fd, MIB + page / 2 * MIB, 4096, STORED_BYTE); /* a miss, and next time a hit */
    }
    disk_hold_writes(world->disks[SLOW], false);
    for (uint64_t page = 0; page < 100; page++)
        expect_reply(world, fd, 0, page * 4096);
    for (uint64_t page = 0; page < 100; page++)
        expect_read(world, fd, page * 4096, 4096, (int)page + 1);
    close(fd);
}

static void hits_pass_a_miss_and_a_fua_write(void **state)
{
    struct world *world = *state;
    int fd = connect_to(world, SLOW);
    expect_read(world, fd, 0, 4096, STORED_BYTE);
    world->stalled = true;
    ask(fd, NBD_CMD_READ, 0, 32 * MIB, MIB);
    ask(fd, NBD_CMD_WRITE, NBD_CMD_FLAG_FUA, 8192, 4096);
    for (int i = 0; i < 10; i++)
        expect_read(world, fd, 0, 4096, STORED_BYTE);
    close(fd);
}

static void a_failed_read_is_reported_or_else_ends_the_connection(void **state)
{
    struct world *world = *state;
    int fd = connect_to(world, SLOW);
    world->bad_offset = 16 * MIB;
    ask(fd, NBD_CMD_READ, 0, 15 * MIB, 2 * MIB);
    expect_reply(world, fd, NBD_EIO, 15 * MIB);

    ask(fd, NBD_CMD_READ, 0, 0, 32 * MIB);
    expect_reply(world, fd, 0, 0);
    assert_true(expect_bytes(world, fd, STORED_BYTE, 32 * MIB) <= 16 * MIB);
    close(fd);
}

static void a_dead_store_holds_bounded_memory_and_only_its_own_requests(void **state)
{
    struct world *world = *state;
    int fds[64];
    int cached = connect_to(world, SLOW);
    expect_read(world, cached, 0, 256 << 10, STORED_BYTE);
    world->stalled = true;
    struct mallinfo2 before = mallinfo2();
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        fds[i] = connect_to(world, SLOW);
        ask(fds[i], NBD_CMD_READ, 0, 16 * MIB, 32 * MIB);
    }
    turn(world);
    struct mallinfo2 after = mallinfo2();
    assert_true(after.uordblks + after.hblkhd <
                before.uordblks + before.hblkhd + NBD_ALLOWANCE_BYTES + COUNT_OF(fds) * 4 * NBD_LEAN_STEP_BYTES);

    expect_read(world, cached, 0, 256 << 10, STORED_BYTE);
    int other = connect_to(world, RAM);
    expect_read(world, other, 0, 8 * MIB, 0);

    world->stalled = false;
    expect_reply(world, fds[63], 0, 16 * MIB);
    assert_int_equal(expect_bytes(world, fds[63], STORED_BYTE, MIB), MIB);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close(fds[i]);
    close(cached);
    close(other);
}

static void a_withdrawn_export_is_idle_once_its_parked_requests_have_ended(void **state)
{
    struct world *world = *state;
    int leaving = connect_to(world, SLOW), staying = connect_to(world, RAM);
    world->stalled = true;
    ask(leaving, NBD_CMD_READ, 0, 0, 4096);
    turn(world);
    nbd_export_withdraw(world->exports[SLOW]);
    assert_int_equal(expect_bytes(world, leaving, 0, 1), 0);
    assert_int_equal(connect_to(world, SLOW), -1);
    assert_false(nbd_export_is_idle(world->exports[SLOW]));

    world->stalled = false;
    for (int turns = 0; !nbd_export_is_idle(world->exports[SLOW]); turns++) {
        assert_true(turns < MAX_TURNS);
        turn(world);
    }
    nbd_export_remove(world->exports[SLOW]);
    assert_int_equal(connect_to(world, SLOW), -1);
    expect_read(world, staying, 0, 4096, 0);

    const struct nbd_export_config again = {.name = "0", .disk = world->disks[SLOW]};
    struct failure failure;
    assert_int_equal(nbd_export_add(world->server, &again, &world->exports[SLOW], &failure), 0);
    int returning = connect_to(world, SLOW);
    expect_read(world, returning, 0, 4096, STORED_BYTE);
    close(returning);
    close(leaving);
    close(staying);
}

static void clients_that_abandon_requests_are_limited_for_each_disk(void **state)
{
    struct world *world = *state;
    world->stalled = true;
    for (int i = 0; i < NBD_MAX_ABANDONED; i++) {
        int fd = connect_to(world, SLOW);
        ask(fd, NBD_CMD_READ, 0, 0, 4096);
        close(fd);
        while (nbd_server_connection_count(world->server))
            turn(world);
    }
    assert_int_equal(connect_to(world, SLOW), -1);
    assert_int_equal(close(connect_to(world, RAM)), 0);
    world->stalled = false;
    for (int i = 0; i < 10; i++)
        turn(world);
    assert_int_equal(close(connect_to(world, SLOW)), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(reads_pass_parked_writes_whose_bytes_stay_put, set_up, tear_down),
        cmocka_unit_test_setup_teardown(hits_pass_a_miss_and_a_fua_write, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_failed_read_is_reported_or_else_ends_the_connection, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_dead_store_holds_bounded_memory_and_only_its_own_requests, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_withdrawn_export_is_idle_once_its_parked_requests_have_ended, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(clients_that_abandon_requests_are_limited_for_each_disk, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
