/* The file store when the kernel does less than it was asked. The linker routes three system calls through here. */
#include "store_rig.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <semaphore.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, DISK_BYTES = 64 * PAGE_BYTES };

/* The next call of its kind stops here until it is let go. */
struct gate {
    atomic_bool armed;
    sem_t reached, opened;
};

static struct gate sync_gate, write_gate;
static atomic_bool one_page_a_call;

static bool pass(struct gate *gate)
{
    if (!atomic_exchange(&gate->armed, false))
        return false;
    sem_post(&gate->reached);
    sem_wait(&gate->opened);
    return true;
}

static void submit_as_far_as(struct gate *gate, struct rig_io *io)
{
    gate->armed = true;
    rig_submit(io);
    assert_int_equal(TEMP_FAILURE_RETRY(sem_wait(&gate->reached)), 0);
}

/* Like the kernel's, it reports a loss once. */
int faulty_sync(int fd) __asm__("__wrap_fdatasync");
int faulty_sync(int fd)
{
    if (!pass(&sync_gate))
        return (int)syscall(SYS_fdatasync, fd);
    errno = EIO;
    return -1;
}

static ssize_t transfer(long call, int fd, const struct iovec *segments, int count, off_t offset, int flags)
{
    struct iovec first = {segments->iov_base, MIN(segments->iov_len, PAGE_BYTES)};
    return syscall(call, fd, one_page_a_call ? &first : segments, one_page_a_call ? 1 : count, (long)offset, 0L, flags);
}

ssize_t faulty_write(int fd, const struct iovec *segments, int count, off_t offset,
                     int flags) __asm__("__wrap_pwritev64v2");
ssize_t faulty_write(int fd, const struct iovec *segments, int count, off_t offset, int flags)
{
    pass(&write_gate);
    return transfer(SYS_pwritev2, fd, segments, count, offset, flags);
}

ssize_t faulty_read(int fd, const struct iovec *segments, int count, off_t offset) __asm__("__wrap_preadv64");
ssize_t faulty_read(int fd, const struct iovec *segments, int count, off_t offset)
{
    return transfer(SYS_preadv2, fd, segments, count, offset, 0);
}

static void open_on_threads(struct rig *rig, const char *path, uint64_t bytes, bool buffered)
{
    rig_open(rig, &(struct file_options){.path = path, .create_bytes = bytes, .buffered = buffered},
             SYS_io_uring_setup);
}

static int flush(struct rig *rig)
{
    return rig_do(rig, STORE_FLUSH, 0, 0, NULL);
}

static void short_transfers_are_continued(void **state)
{
    (void)state;
    alignas(PAGE_BYTES) unsigned char written[DISK_BYTES], read_back[DISK_BYTES];
    for (int buffered = 0; buffered < 2; buffered++) {
        for (size_t i = 0; i < DISK_BYTES; i++)
            written[i] = (unsigned char)(i % 251 + buffered);
        const size_t bytes = DISK_BYTES - 7;
        struct rig rig;
        open_on_threads(&rig, "image", bytes, buffered);
        struct iovec segments[] = {{written, 3 * PAGE_BYTES}, {written + 3 * PAGE_BYTES, bytes - 3 * PAGE_BYTES}};
        struct rig_io io;
        rig_prepare(&rig, &io, STORE_WRITE, 0, bytes, NULL);
        io.io.segments = segments;
        io.io.segment_count = COUNT_OF(segments);
        one_page_a_call = true;
        rig_submit(&io);
        assert_int_equal(rig_await(&io), 0);
        assert_int_equal(rig_do(&rig, STORE_READ, 0, bytes, read_back), 0);
        one_page_a_call = false;
        assert_memory_equal(read_back, written, bytes);
        rig_close(&rig);
    }
}

enum overlap { NO_WRITE, WRITE_ENDS_DURING, WRITE_ENDS_AFTER, SECOND_FLUSH_WAITS };

/* Fails one flush, and returns the answer of the flush that covers the write. */
static int flush_after_a_failure(enum overlap overlap)
{
    alignas(PAGE_BYTES) char page[PAGE_BYTES] = {1};
    struct rig rig;
    open_on_threads(&rig, "image", DISK_BYTES, true);
    struct rig_io failing, write, covering;
    rig_prepare(&rig, &failing, STORE_FLUSH, 0, 0, NULL);
    rig_prepare(&rig, &write, STORE_WRITE, 0, sizeof page, page);
    rig_prepare(&rig, &covering, STORE_FLUSH, 0, 0, NULL);

    submit_as_far_as(&sync_gate, &failing);
    if (overlap == WRITE_ENDS_AFTER)
        submit_as_far_as(&write_gate, &write);
    else if (overlap != NO_WRITE)
        assert_int_equal(rig_do(&rig, STORE_WRITE, 0, sizeof page, page), 0);
    if (overlap == SECOND_FLUSH_WAITS)
        rig_submit(&covering);
    sem_post(&sync_gate.opened);
    assert_int_equal(rig_await(&failing), -EIO);
    if (overlap == WRITE_ENDS_AFTER) {
        assert_int_equal(flush(&rig), 0);
        sem_post(&write_gate.opened);
        assert_int_equal(rig_await(&write), 0);
    }
    if (overlap != SECOND_FLUSH_WAITS)
        rig_submit(&covering);
    int answer = rig_await(&covering);

    assert_int_equal(rig_do(&rig, STORE_WRITE, 0, sizeof page, page), 0);
    assert_int_equal(flush(&rig), 0);
    rig_close(&rig);
    return answer;
}

static void a_failed_flush_taints_the_writes_that_overlapped_it(void **state)
{
    (void)state;
    assert_int_equal(flush_after_a_failure(NO_WRITE), 0);
    assert_int_equal(flush_after_a_failure(WRITE_ENDS_DURING), -EIO);
    assert_int_equal(flush_after_a_failure(WRITE_ENDS_AFTER), -EIO);
    assert_int_equal(flush_after_a_failure(SECOND_FLUSH_WAITS), -EIO);
}

static void a_full_file_system_says_so(void **state)
{
    (void)state;
    scratch_mount("none", "tmpfs", "size=64k");
    alignas(PAGE_BYTES) char data[DISK_BYTES] = {1};
    for (int buffered = 0; buffered < 2; buffered++) {
        struct rig rig;
        rig_open(&rig, &(struct file_options){.path = "mnt/image", .create_bytes = MIB, .buffered = buffered}, 0);
        assert_int_equal(rig_do(&rig, STORE_WRITE, 0, sizeof data, data), -ENOSPC);
        assert_int_equal(rig_do(&rig, STORE_ZERO, 0, MIB, NULL), 0);
        assert_int_equal(rig_do(&rig, STORE_WRITE, 0, PAGE_BYTES, data), 0);
        rig_close(&rig);
    }
}

/* A loop device over a full file system takes writes into its page cache and then cannot write them back. */
static void a_write_back_error_reaches_the_write_and_the_flush(void **state)
{
    (void)state;
    scratch_mount("none", "tmpfs", "size=64k");
    scratch_resize("mnt/image", MIB);
    struct loop_device device = scratch_loop_device("mnt/image", 512, false);
    alignas(PAGE_BYTES) char data[DISK_BYTES] = {1};
    struct rig rig;
    open_on_threads(&rig, device.path, 0, true);
    assert_int_equal(rig_do(&rig, STORE_WRITE, 0, 16 * PAGE_BYTES, data), 0);
    assert_true(rig_do(&rig, STORE_WRITE, MIB / 2, sizeof data, data) < 0);
    assert_true(flush(&rig) < 0);
    rig_close(&rig);
    close(device.fd);
}

static void buffered_io_leaves_little_page_cache(void **state)
{
    (void)state;
    struct statfs file_system;
    if (statfs(".", &file_system) < 0 ||
        (file_system.f_type != EXT4_SUPER_MAGIC && file_system.f_type != XFS_SUPER_MAGIC))
        skip_because("only ext4 and XFS are known to drop pages on request");
    enum { ROUNDS = 16 };
    alignas(PAGE_BYTES) char data[DISK_BYTES] = {1};
    struct rig rig;
    open_on_threads(&rig, "image", ROUNDS * DISK_BYTES, true);
    for (uint64_t i = 0; i < ROUNDS; i++) {
        assert_int_equal(rig_do(&rig, STORE_WRITE, i * DISK_BYTES, DISK_BYTES, data), 0);
        assert_int_equal(rig_do(&rig, STORE_READ, i / 2 * DISK_BYTES, DISK_BYTES, data), 0);
    }
    unsigned char resident[ROUNDS * DISK_BYTES / PAGE_BYTES] = {0};
    void *map = mmap(NULL, ROUNDS * DISK_BYTES, PROT_READ, MAP_SHARED, rig.claim_fd, 0);
    assert_int_equal(mincore(map, ROUNDS * DISK_BYTES, resident), 0);
    munmap(map, ROUNDS * DISK_BYTES);
    size_t pages = 0;
    for (size_t i = 0; i < sizeof resident; i++)
        pages += resident[i] & 1;
    assert_in_range(pages, 0, sizeof resident / 4);
    rig_close(&rig);
}

int main(void)
{
    sem_t *semaphores[] = {&sync_gate.reached, &sync_gate.opened, &write_gate.reached, &write_gate.opened};
    for (size_t i = 0; i < COUNT_OF(semaphores); i++)
        sem_init(semaphores[i], 0, 0);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(short_transfers_are_continued),
        SCRATCH_TEST(a_failed_flush_taints_the_writes_that_overlapped_it),
        SCRATCH_TEST(a_full_file_system_says_so),
        SCRATCH_TEST(a_write_back_error_reaches_the_write_and_the_flush),
        SCRATCH_TEST(buffered_io_leaves_little_page_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
