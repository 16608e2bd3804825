/* What the file store does beyond the contract of store.h, for every way that it has of doing I/O. */
#include "subject.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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
    const struct subject_kind *kind = *state;
    if (kind->method && !machine_allows(kind->method))
        skip_because("io_uring or O_DIRECT is not available");
    struct subject subject;
    subject_open(&subject, kind, SUBJECT_BYTES, false);
    if (kind->method)
        assert_string_equal(subject.store->method, kind->method);
    if (kind->sector_bytes)
        assert_int_equal(subject.store->block_bytes, kind->sector_bytes > 4096 ? 512 : kind->sector_bytes);
    if (kind->file_system)
        assert_int_equal(subject.store->zeroes_cheaply, strcmp(kind->file_system, "tmpfs") == 0);
    subject_check(&subject);
    subject_close(&subject);
}

static void refuses_what_is_out_of_bounds(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    assert_int_equal(rig_do(&subject.rig, STORE_WRITE, SUBJECT_BYTES - PAGE_BYTES, 2 * PAGE_BYTES, subject.expected),
                     -EINVAL);
    assert_int_equal(rig_do(&subject.rig, STORE_WRITE, -(uint64_t)PAGE_BYTES, PAGE_BYTES, subject.expected), -EINVAL);
    subject_check(&subject);
    subject_close(&subject);
}

static void changes_nothing_when_read_only(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, true);
    memset(subject.buffer, 1, PAGE_BYTES);
    assert_int_equal(rig_do(&subject.rig, STORE_WRITE, 0, PAGE_BYTES, subject.buffer), -EROFS);
    assert_int_equal(rig_do(&subject.rig, STORE_ZERO, 0, PAGE_BYTES, NULL), -EROFS);
    assert_int_equal(rig_do(&subject.rig, STORE_TRIM, 0, PAGE_BYTES, NULL), -EROFS);
    subject_check(&subject);
    subject_close(&subject);
}

static void fails_once_the_file_has_shrunk(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    const off_t left = MIB + 100;
    scratch_resize(subject.image, left);
    assert_int_equal(rig_do(&subject.rig, STORE_READ, 0, MIB, subject.buffer), 0);
    assert_int_equal(rig_do(&subject.rig, STORE_READ, MIB / 2, MIB, subject.buffer), STORE_SHRUNK);
    /* A log takes the write, as it does for any store that fails, so only a drain can tell. */
    assert_int_equal(rig_do(&subject.rig, STORE_WRITE, SUBJECT_BYTES - PAGE_BYTES, PAGE_BYTES, subject.expected),
                     subject.store->needs_drain ? 0 : STORE_SHRUNK);
    assert_int_equal(rig_do(&subject.rig, STORE_READ, MIB + MIB / 2, PAGE_BYTES, subject.buffer), STORE_SHRUNK);
    assert_int_equal(rig_do(&subject.rig, STORE_EXTENT, MIB + MIB / 2, PAGE_BYTES, NULL), STORE_SHRUNK);
    struct rig_io drain;
    rig_prepare(&subject.rig, &drain, STORE_FLUSH, 0, 0, NULL);
    drain.io.drain = true;
    rig_submit(&drain);
    assert_int_equal(rig_await(&drain), STORE_SHRUNK);
    struct stat status;
    assert_int_equal(stat(subject.image, &status), 0);
    assert_int_equal(status.st_size, left);
    subject_close(&subject);
}

static off_t allocated_bytes(const char *path)
{
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_blocks * 512;
}

static void makes_and_finds_holes(void **state)
{
    struct subject subject;
    subject_open(&subject, *state, SUBJECT_BYTES, false);
    const size_t hole = 128 * KIB;
    off_t full = allocated_bytes(subject.image);
    subject_zero(&subject, hole, hole, false);
    if (subject.store->zeroes_cheaply)
        assert_true(allocated_bytes(subject.image) < full);
    if (subject.store->zeroes_cheaply && !subject.kind->sector_bytes) {
        assert_int_equal(subject_extent(&subject, 1, MIB).length, hole - 1);
        struct extent extent = subject_extent(&subject, hole + 1, MIB);
        assert_int_equal(extent.length, hole - 1);
        assert_int_equal(extent.flags, EXTENT_HOLE | EXTENT_ZERO);
        subject_zero(&subject, SUBJECT_BYTES - hole, hole, false);
        assert_int_equal(subject_extent(&subject, SUBJECT_BYTES - 10, 10).flags, EXTENT_HOLE | EXTENT_ZERO);
    }
    off_t sparse = allocated_bytes(subject.image);
    subject_zero(&subject, MIB, hole, true);
    assert_true(allocated_bytes(subject.image) >= sparse);
    subject_check(&subject);
    subject_close(&subject);
}

static bool is_file_store(const struct subject_kind *kind)
{
    return kind->leaf == LEAF_FILE && !kind->is_lazy;
}

static bool is_regular_file(const struct subject_kind *kind)
{
    return kind->leaf == LEAF_FILE && !kind->sector_bytes;
}

int main(void)
{
    static const struct subject_case cases[] = {
        SUBJECT_CASE(says_how_it_works, is_file_store),
        SUBJECT_CASE(refuses_what_is_out_of_bounds, is_file_store),
        SUBJECT_CASE(changes_nothing_when_read_only, is_file_store),
        SUBJECT_CASE(makes_and_finds_holes, is_file_store),
        SUBJECT_CASE(fails_once_the_file_has_shrunk, is_regular_file),
    };
    return subject_run_cases("file", cases, COUNT_OF(cases));
}
