/* The store contract, checked for every way that the file store has of doing I/O. */
#include "store_rig.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DISK_BYTES = 2 * MIB, PAGE_BYTES = 4096, FILL = 0xa5 };

struct way {
    const char *name;
    const char *method; /* where the machine allows it */
    long forbidden_call;
    bool buffered;
    const char *file_system;
    unsigned sector_bytes; /* of a loop device */
};

static const struct way ways[] = {
    {"ring", .method = "io_uring, direct"},
    {"no_ring", "threads, direct", .forbidden_call = SYS_io_uring_setup},
    {"unusable_ring", "threads, direct", .forbidden_call = SYS_io_uring_enter},
    {"buffered", "threads, buffered", .buffered = true},
    {"ramfs", "threads, buffered", .file_system = "ramfs"},
    {"tmpfs", .file_system = "tmpfs"},
    {"device", "io_uring, direct", .sector_bytes = 512},
    {"device_4k", "io_uring, direct", .sector_bytes = 4096},
    {"device_4k_no_ring", "threads, direct", .forbidden_call = SYS_io_uring_setup, .sector_bytes = 4096},
    {"device_16k", "threads, buffered", .sector_bytes = 16384},
};

struct disk {
    struct rig rig;
    struct store *store;
    const struct way *way;
    const char *image;
    struct loop_device device;
    size_t bytes;
    unsigned char *model, *buffer;
};

static const struct way *prepare_way(void **state)
{
    const struct way *way = *state;
    if (way->file_system)
        scratch_mount("none", way->file_system, NULL);
    return way;
}

/* The image starts full of FILL. */
static void open_disk(struct disk *disk, const struct way *way, size_t bytes, bool read_only)
{
    *disk = (struct disk){.way = way, .image = way->file_system ? "mnt/image" : "image", .bytes = bytes};
    scratch_resize(disk->image, (off_t)bytes);
    if (way->sector_bytes)
        disk->device = scratch_loop_device(disk->image, way->sector_bytes, false);
    disk->model = aligned_alloc(PAGE_BYTES, DISK_BYTES);
    disk->buffer = aligned_alloc(PAGE_BYTES, DISK_BYTES);
    memset(disk->model, FILL, bytes);

    const char *path = way->sector_bytes ? disk->device.path : disk->image;
    int fd = open(path, O_WRONLY);
    assert_int_equal(write(fd, disk->model, bytes), bytes);
    assert_int_equal(fdatasync(fd), 0);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);

    struct file_options options = {.path = path, .buffered = way->buffered, .read_only = read_only};
    rig_open(&disk->rig, &options, way->forbidden_call);
    disk->store = disk->rig.store;
    assert_int_equal(disk->store->size_bytes, bytes);
    assert_string_equal(disk->store->name, path);
}

static void close_disk(struct disk *disk)
{
    rig_close(&disk->rig);
    if (disk->way->sector_bytes)
        close(disk->device.fd);
    free(disk->model);
    free(disk->buffer);
}

/* Both through the store and behind its back. */
static void expect_model(struct disk *disk)
{
    memset(disk->buffer, 1, disk->bytes);
    for (size_t at = 0; at < disk->bytes; at += disk->store->max_io_bytes) {
        size_t length = MIN(disk->store->max_io_bytes, disk->bytes - at);
        assert_int_equal(rig_do(&disk->rig, STORE_READ, at, length, disk->buffer + at), 0);
    }
    assert_int_equal(memcmp(disk->buffer, disk->model, disk->bytes), 0);

    assert_int_equal(rig_do(&disk->rig, STORE_FLUSH, 0, 0, NULL), 0);
    int fd = open(disk->image, O_RDONLY);
    assert_int_equal(lseek(fd, 0, SEEK_END), disk->bytes);
    assert_int_equal(pread(fd, disk->buffer, disk->bytes, 0), disk->bytes);
    close(fd);
    assert_int_equal(memcmp(disk->buffer, disk->model, disk->bytes), 0);
}

static void scribble(unsigned char *bytes, size_t length, unsigned short *seed)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = (unsigned char)nrand48(seed);
}

static bool machine_allows(const char *method)
{
    scratch_resize("probe", 0);
    int fd = open("probe", O_RDONLY | O_DIRECT);
    if (fd < 0)
        return strstr(method, "buffered");
    close(fd);
    struct io_uring ring;
    if (io_uring_queue_init(1, &ring, 0) < 0)
        return strstr(method, "threads");
    io_uring_queue_exit(&ring);
    return true;
}

static void says_how_it_works(void **state)
{
    const struct way *way = prepare_way(state);
    if (way->method && !machine_allows(way->method))
        skip_because("io_uring or O_DIRECT is not available");
    struct disk disk;
    open_disk(&disk, way, DISK_BYTES, false);
    if (way->method)
        assert_string_equal(disk.store->method, way->method);
    if (way->sector_bytes)
        assert_int_equal(disk.store->block_bytes, way->sector_bytes > 4096 ? 512 : way->sector_bytes);
    if (way->file_system)
        assert_int_equal(disk.store->zeroes_cheaply, strcmp(way->file_system, "tmpfs") == 0);
    expect_model(&disk);
    close_disk(&disk);
}

/* Writes that cover the disk between them, as many at once as a store must take. */
static void write_all_at_once(struct disk *disk, unsigned short *seed)
{
    struct rig_io *writes = calloc(STORE_MAX_IN_FLIGHT, sizeof *writes);
    size_t block = disk->store->block_bytes;
    size_t piece = round_up(divide_up(disk->bytes, STORE_MAX_IN_FLIGHT), block);
    size_t count = divide_up(disk->bytes, piece);
    scribble(disk->model, disk->bytes, seed);
    for (size_t i = 0; i < count; i++) {
        size_t at = i * piece;
        rig_prepare(&disk->rig, &writes[i], STORE_WRITE, at, MIN(piece, disk->bytes - at), disk->model + at);
        rig_submit(&writes[i]);
    }
    for (size_t i = 0; i < count; i++)
        assert_int_equal(rig_await(&writes[i]), 0);
    free(writes);
}

static void takes_a_full_queue(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, false);
    unsigned short seed[3] = {1};
    for (int round = 0; round < 3; round++)
        write_all_at_once(&disk, seed);
    expect_model(&disk);
    close_disk(&disk);
}

/* One segment a block, laid out backwards in the buffer. */
static void transfer_scattered(struct disk *disk, enum store_op op, size_t offset, size_t length)
{
    size_t block = disk->store->block_bytes;
    struct iovec segments[STORE_MAX_SEGMENTS] = {0};
    int count = (int)divide_up(length, block);
    memset(disk->buffer, 1, count * block);
    for (int i = 0; i < count; i++) {
        unsigned char *place = disk->buffer + (count - 1 - i) * block;
        segments[i] = (struct iovec){place, MIN(block, length - i * block)};
        if (op == STORE_WRITE)
            memcpy(place, disk->model + offset + i * block, segments[i].iov_len);
    }
    struct rig_io io;
    rig_prepare(&disk->rig, &io, op, offset, length, NULL);
    io.io.segments = segments;
    io.io.segment_count = count;
    rig_submit(&io);
    assert_int_equal(rig_await(&io), 0);
    for (int i = 0; i < count; i++)
        assert_int_equal(memcmp(segments[i].iov_base, disk->model + offset + i * block, segments[i].iov_len), 0);
}

static void zero_range(struct disk *disk, size_t offset, size_t length, bool keep_allocated)
{
    struct rig_io io;
    rig_prepare(&disk->rig, &io, STORE_ZERO, offset, length, NULL);
    io.io.keep_allocated = keep_allocated;
    rig_submit(&io);
    memset(disk->model + offset, 0, length);
    if (rig_await(&io) == -EOPNOTSUPP && (keep_allocated || !disk->store->zeroes_cheaply))
        transfer_scattered(disk, STORE_WRITE, offset, length);
    else
        assert_int_equal(io.io.error, 0);
}

static struct extent checked_extent(struct disk *disk, size_t offset, size_t length)
{
    struct rig_io io;
    rig_prepare(&disk->rig, &io, STORE_EXTENT, offset, length, NULL);
    rig_submit(&io);
    if (rig_await(&io) == -EOPNOTSUPP && disk->way->sector_bytes)
        return (struct extent){length, 0};
    assert_int_equal(io.io.error, 0);
    assert_in_range(io.io.extent.length, 1, length);
    for (size_t i = 0; io.io.extent.flags & EXTENT_ZERO && i < io.io.extent.length; i++)
        assert_int_equal(disk->model[offset + i], 0);
    return io.io.extent;
}

static void random_operation(struct disk *disk, unsigned short *seed)
{
    size_t block = disk->store->block_bytes;
    size_t offset = round_down(nrand48(seed) % disk->bytes, block);
    size_t wanted = block * (1 + nrand48(seed) % STORE_MAX_SEGMENTS);
    size_t length = MIN(wanted, disk->bytes - offset);
    long choice = nrand48(seed) % 6;
    if (choice == 0) {
        int error = rig_do(&disk->rig, STORE_TRIM, offset, length, NULL);
        assert_true(error == 0 || error == -EOPNOTSUPP);
    }
    if (choice <= 1) {
        scribble(disk->model + offset, length, seed);
        transfer_scattered(disk, STORE_WRITE, offset, length);
    } else if (choice <= 3) {
        zero_range(disk, offset, length, choice == 3);
    } else if (choice == 4) {
        transfer_scattered(disk, STORE_READ, offset, length);
    } else {
        checked_extent(disk, offset + length / 3, length - length / 3);
    }
}

static void matches_a_byte_array(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, false);
    unsigned short seed[3] = {2};
    transfer_scattered(&disk, STORE_WRITE, 0, STORE_MAX_SEGMENTS * (size_t)disk.store->block_bytes);
    for (int step = 0; step < 80; step++)
        random_operation(&disk, seed);
    expect_model(&disk);
    close_disk(&disk);
}

static void refuses_what_is_out_of_bounds(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, false);
    assert_int_equal(rig_do(&disk.rig, STORE_WRITE, DISK_BYTES - PAGE_BYTES, 2 * PAGE_BYTES, disk.model), -EINVAL);
    assert_int_equal(rig_do(&disk.rig, STORE_WRITE, -(uint64_t)PAGE_BYTES, PAGE_BYTES, disk.model), -EINVAL);
    expect_model(&disk);
    close_disk(&disk);
}

static void changes_nothing_when_read_only(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, true);
    memset(disk.buffer, 1, PAGE_BYTES);
    assert_int_equal(rig_do(&disk.rig, STORE_WRITE, 0, PAGE_BYTES, disk.buffer), -EROFS);
    assert_int_equal(rig_do(&disk.rig, STORE_ZERO, 0, PAGE_BYTES, NULL), -EROFS);
    assert_int_equal(rig_do(&disk.rig, STORE_TRIM, 0, PAGE_BYTES, NULL), -EROFS);
    expect_model(&disk);
    close_disk(&disk);
}

/* First before the loop has turned, then once the first has ended. */
static void closes_with_reads_in_flight(void **state)
{
    const struct way *way = prepare_way(state);
    for (int begun = 0; begun < 2; begun++) {
        struct disk disk;
        open_disk(&disk, way, DISK_BYTES, false);
        struct rig_io reads[64];
        size_t piece = DISK_BYTES / COUNT_OF(reads);
        for (size_t i = 0; i < COUNT_OF(reads); i++) {
            rig_prepare(&disk.rig, &reads[i], STORE_READ, i * piece, piece, disk.buffer + i * piece);
            rig_submit(&reads[i]);
        }
        if (begun)
            loop_run(disk.rig.loop);
        store_close(disk.store);
        disk.rig.store = NULL;
        unsigned abandoned = disk.rig.in_flight;

        memset(disk.buffer, 1, DISK_BYTES);
        usleep(5000);
        loop_stop(disk.rig.loop);
        loop_run(disk.rig.loop);
        assert_null(memchr(disk.buffer, FILL, DISK_BYTES));
        assert_int_equal(disk.rig.in_flight, abandoned);
        close_disk(&disk);
    }
}

static void serves_any_length_to_the_last_byte(void **state)
{
    const struct way *way = prepare_way(state);
    const size_t lengths[] = {1, 511, 513, 4095, 4096 + 512, 3 * 4096 + 3000, 100001};
    unsigned short seed[3] = {3};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        struct disk disk;
        open_disk(&disk, way, lengths[i], false);
        expect_model(&disk);
        for (int step = 0; step < 12; step++)
            random_operation(&disk, seed);
        expect_model(&disk);
        write_all_at_once(&disk, seed);
        expect_model(&disk);
        close_disk(&disk);
    }
}

static void fails_once_the_file_has_shrunk(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, false);
    const off_t left = MIB + 100;
    scratch_resize(disk.image, left);
    assert_int_equal(rig_do(&disk.rig, STORE_READ, 0, MIB, disk.buffer), 0);
    assert_int_equal(rig_do(&disk.rig, STORE_READ, MIB / 2, MIB, disk.buffer), STORE_SHRUNK);
    assert_int_equal(rig_do(&disk.rig, STORE_WRITE, DISK_BYTES - PAGE_BYTES, PAGE_BYTES, disk.model), STORE_SHRUNK);
    assert_int_equal(rig_do(&disk.rig, STORE_READ, MIB + MIB / 2, PAGE_BYTES, disk.buffer), STORE_SHRUNK);
    assert_int_equal(rig_do(&disk.rig, STORE_EXTENT, MIB + MIB / 2, PAGE_BYTES, NULL), STORE_SHRUNK);
    assert_int_equal(rig_do(&disk.rig, STORE_FLUSH, 0, 0, NULL), STORE_SHRUNK);
    struct stat status;
    assert_int_equal(stat(disk.image, &status), 0);
    assert_int_equal(status.st_size, left);
    close_disk(&disk);
}

static off_t allocated_bytes(const char *path)
{
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_blocks * 512;
}

static void makes_and_finds_holes(void **state)
{
    struct disk disk;
    open_disk(&disk, prepare_way(state), DISK_BYTES, false);
    const size_t hole = 128 * KIB;
    off_t full = allocated_bytes(disk.image);
    zero_range(&disk, hole, hole, false);
    if (disk.store->zeroes_cheaply)
        assert_true(allocated_bytes(disk.image) < full);
    if (disk.store->zeroes_cheaply && !disk.way->sector_bytes) {
        assert_int_equal(checked_extent(&disk, 1, MIB).length, hole - 1);
        struct extent extent = checked_extent(&disk, hole + 1, MIB);
        assert_int_equal(extent.length, hole - 1);
        assert_int_equal(extent.flags, EXTENT_HOLE | EXTENT_ZERO);
        zero_range(&disk, DISK_BYTES - hole, hole, false);
        assert_int_equal(checked_extent(&disk, DISK_BYTES - 10, 10).flags, EXTENT_HOLE | EXTENT_ZERO);
    }
    off_t sparse = allocated_bytes(disk.image);
    zero_range(&disk, MIB, hole, true);
    assert_true(allocated_bytes(disk.image) >= sparse);
    expect_model(&disk);
    close_disk(&disk);
}

struct check {
    const char *name;
    CMUnitTestFunction run;
    bool files_only;
};

#define CHECK(function, files_only)     \
    {                                   \
#function, function, files_only \
    }

int main(void)
{
    static const struct check checks[] = {
        CHECK(says_how_it_works, false),
        CHECK(takes_a_full_queue, false),
        CHECK(matches_a_byte_array, false),
        CHECK(refuses_what_is_out_of_bounds, false),
        CHECK(changes_nothing_when_read_only, false),
        CHECK(closes_with_reads_in_flight, false),
        CHECK(makes_and_finds_holes, false),
        CHECK(serves_any_length_to_the_last_byte, true),
        CHECK(fails_once_the_file_has_shrunk, true),
    };
    struct CMUnitTest tests[COUNT_OF(ways) * COUNT_OF(checks)];
    char names[COUNT_OF(tests)][80];
    size_t count = 0;
    for (const struct way *way = ways; way < ways + COUNT_OF(ways); way++) {
        for (const struct check *check = checks; check < checks + COUNT_OF(checks); check++) {
            if (check->files_only && way->sector_bytes)
                continue;
            snprintf(names[count], sizeof names[count], "%s: %s", way->name, check->name);
            tests[count] = (struct CMUnitTest){names[count], check->run, scratch_enter, scratch_leave, (void *)way};
            count++;
        }
    }
    return _cmocka_run_group_tests("file", tests, count, NULL, NULL);
}
