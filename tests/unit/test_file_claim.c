#include "store_rig.h"

#include "store/file/internal.h"
#include "store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/blkpg.h>
#include <linux/loop.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITER(name) (&(struct file_options){.path = (name)})
#define READER(name) (&(struct file_options){.path = (name), .read_only = true})
#define CREATOR(name, bytes) (&(struct file_options){.path = (name), .create_bytes = (bytes)})

static int claim(const struct file_options *options, bool expect_created)
{
    struct failure failure = {""};
    bool created;
    int fd = file_claim(options, &created, &failure);
    assert_string_equal(failure.text, "");
    assert_true(fd >= 0);
    assert_int_equal(created, expect_created);
    return fd;
}

static void expect_refusal(const struct file_options *options, int code, const char *words)
{
    struct failure failure = {""};
    bool created;
    assert_int_equal(file_claim(options, &created, &failure), -code);
    assert_false(created);
    assert_contains(failure.text, options->path);
    assert_contains(failure.text, words);
}

static void what_is_no_store_is_named(void **state)
{
    (void)state;
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_int_equal(symlink("nowhere", "link"), 0);
    scratch_write("folder/blank", "");
    expect_refusal(WRITER("missing"), ENOENT, "--size");
    expect_refusal(WRITER("folder"), EISDIR, "a directory");
    expect_refusal(READER("pipe"), EINVAL, "a FIFO");
    expect_refusal(WRITER("/dev/null"), EINVAL, "a character device");
    expect_refusal(WRITER("folder/blank"), EINVAL, "empty");
    expect_refusal(CREATOR("no/image", MIB), ENOENT, "directory does not exist");
    expect_refusal(CREATOR("link", MIB), EEXIST, "link to nothing");
    expect_refusal(CREATOR("huge", UINT64_MAX), EFBIG, "smaller size");
    assert_int_equal(access("huge", F_OK), -1);
}

static void lack_of_permission_is_named(void **state)
{
    (void)state;
    scratch_resize("image", MIB);
    assert_int_equal(chmod(".", 0755) || chmod("image", 0444), 0);
    /* Root gives up its power over files; for anybody else this does nothing. */
    int user = setfsuid(65534);
    expect_refusal(WRITER("image"), EACCES, "permission denied");
    close(claim(READER("image"), false));
    setfsuid(user);
}

static void a_missing_file_is_created_sparse_and_private(void **state)
{
    (void)state;
    int fd = claim(CREATOR("image", GIB + 1), true);
    expect_refusal(WRITER("image"), EBUSY, "in use");
    close(fd);
    close(claim(CREATOR("image", MIB), false));
    struct stat status;
    assert_int_equal(stat("image", &status), 0);
    assert_int_equal(status.st_size, GIB + 1);
    assert_in_range(status.st_blocks, 0, 64);
    assert_int_equal(status.st_mode & 0077, 0);
}

static void only_readers_share(void **state)
{
    (void)state;
    int writer = claim(CREATOR("image", MIB), true);
    int copy = dup(writer);
    close(writer);
    assert_int_equal(link("image", "alias"), 0);
    expect_refusal(WRITER("alias"), EBUSY, "in use");
    expect_refusal(READER("image"), EBUSY, "in use");
    close(copy);

    int reader = claim(READER("image"), false);
    close(claim(READER("image"), false));
    expect_refusal(WRITER("image"), EBUSY, "in use");
    close(reader);
    close(claim(WRITER("image"), false));
}

static void an_open_store_keeps_its_claim_and_leaves_flock_free(void **state)
{
    (void)state;
    struct rig rig;
    rig_open(&rig, CREATOR("image", MIB), 0);
    int fd = open("image", O_RDWR);
    assert_int_equal(flock(fd, LOCK_EX | LOCK_NB), 0);
    close(fd);
    store_close(rig.store);

    assert_int_equal(rename("image", "moved"), 0);
    scratch_resize("image", 2 * MIB);
    expect_refusal(WRITER("moved"), EBUSY, "in use");
    struct failure failure;
    assert_int_equal(file_open(WRITER("image"), rig.claim_fd, rig.loop, &rig.store, &failure), 0);
    assert_int_equal(rig.store->size_bytes, MIB);
    rig_close(&rig);
}

static void expect_fence_between_openers(const struct file_options *options)
{
    struct rig rig;
    rig_open(&rig, options, 0);
    struct store *next;
    assert_int_equal(file_open(options, rig.claim_fd, rig.loop, &next, &(struct failure){""}), 0);
    assert_true(store_fence(rig.store));
    assert_int_equal(next->ops->fence(next), -EAGAIN);
    store_close(rig.store);
    rig.store = next;
    assert_int_equal(store_await_fence(next, &(struct failure){""}), 0);
    rig_close(&rig);
}

static void an_opener_is_fenced_until_the_one_before_has_closed(void **state)
{
    (void)state;
    expect_fence_between_openers(CREATOR("image", MIB));
    expect_fence_between_openers(READER("image"));
    struct loop_device device = scratch_loop_device("image", 512, false);
    expect_fence_between_openers(WRITER(device.path));
    close(device.fd);
}

static void a_fence_that_fails_has_not_passed(void **state)
{
    (void)state;
    const struct file_target targets[] = {{.fd = -1}, {.fd = -1, .read_only = true}, {.fd = -1, .device = true}};
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        assert_int_equal(file_fence_try(&targets[i]), -EBADF);
}

static bool qemu_opens(bool read_only)
{
    return scratch_run((const char *[]){"qemu-io", "-fraw", "-cread 0 512", "image", read_only ? "-r" : NULL, NULL}) ==
           0;
}

static void qemu_respects_a_claim(void **state)
{
    (void)state;
    scratch_resize("image", MIB);
    assert_true(qemu_opens(false));
    int fd = claim(WRITER("image"), false);
    assert_false(qemu_opens(false));
    assert_false(qemu_opens(true));
    close(fd);
    fd = claim(READER("image"), false);
    assert_false(qemu_opens(false));
    assert_true(qemu_opens(true));
    close(fd);
}

/* Returns once QEMU has the image, which it keeps until the stream is closed. */
static FILE *start_qemu(const char *command)
{
    scratch_write("said", "");
    FILE *input = popen(command, "we"); /* NOLINT(cert-env33-c): the command is a constant */
    assert_non_null(input);
    struct stat prompt = {0};
    for (int waited_ms = 0; waited_ms < 60000 && stat("said", &prompt) == 0 && !prompt.st_size; waited_ms++)
        usleep(1000);
    assert_true(prompt.st_size > 0);
    return input;
}

static void a_claim_respects_qemu(void **state)
{
    (void)state;
    scratch_resize("image", MIB);
    assert_true(qemu_opens(false));
    FILE *qemu = start_qemu("qemu-io -f raw image >said");
    expect_refusal(WRITER("image"), EBUSY, "QEMU");
    expect_refusal(READER("image"), EBUSY, "QEMU");
    assert_int_equal(pclose(qemu), 0);
    qemu = start_qemu("qemu-io -r -f raw image >said");
    expect_refusal(WRITER("image"), EBUSY, "QEMU");
    close(claim(READER("image"), false));
    assert_int_equal(pclose(qemu), 0);
}

static void an_image_under_a_loop_device_is_refused(void **state)
{
    (void)state;
    scratch_resize("image", MIB);
    struct loop_device device = scratch_loop_device("image", 512, false);
    assert_int_equal(rename("image", "moved"), 0);
    expect_refusal(READER("moved"), EBUSY, device.path);
    assert_int_equal(link("moved", "alias"), 0);
    expect_refusal(WRITER("alias"), EBUSY, device.path);
    close(device.fd);
}

static void a_read_only_device_takes_only_readers(void **state)
{
    (void)state;
    scratch_resize("image", MIB);
    struct loop_device device = scratch_loop_device("image", 512, true);
    expect_refusal(WRITER("image"), EBUSY, device.path);
    close(claim(READER("image"), false));
    expect_refusal(WRITER(device.path), EROFS, "--read-only");
    close(claim(READER(device.path), false));
    close(device.fd);
}

static void mount_new_file_system(const char *device)
{
    assert_int_equal(scratch_run((const char *[]){"/sbin/mkfs.ext4", "-q", device, NULL}), 0);
    scratch_mount(device, "ext4", NULL);
}

static void a_device_has_one_holder(void **state)
{
    (void)state;
    scratch_resize("image", 4 * MIB);
    struct loop_device device = scratch_loop_device("image", 512, false);
    int fd = claim(WRITER(device.path), false);
    expect_refusal(WRITER(device.path), EBUSY, "in use");
    close(fd);
    mount_new_file_system(device.path);
    expect_refusal(WRITER(device.path), EBUSY, "mounted on /var/tmp/weir-test-");
    expect_refusal(READER(device.path), EBUSY, "/mnt; unmount");
    close(device.fd);
}

static void a_mounted_partition_is_named(void **state)
{
    (void)state;
    scratch_resize("image", 8 * MIB);
    struct loop_device device = scratch_loop_device("image", 512, false);
    /* With this flag the partition goes when the device does. */
    struct loop_info64 info = {.lo_flags = LO_FLAGS_AUTOCLEAR | LO_FLAGS_PARTSCAN};
    assert_int_equal(ioctl(device.fd, LOOP_SET_STATUS64, &info), 0);
    struct blkpg_partition partition = {.start = MIB, .length = 4 * MIB, .pno = 1};
    struct blkpg_ioctl_arg request = {.op = BLKPG_ADD_PARTITION, .datalen = sizeof partition, .data = &partition};
    char path[64];
    snprintf(path, sizeof path, "%sp1", device.path);
    if (ioctl(device.fd, BLKPG, &request) < 0 || access(path, F_OK) < 0) {
        close(device.fd);
        skip_because("partitions get no device nodes here");
    }
    struct rig rig;
    rig_open(&rig, WRITER(path), 0);
    assert_int_equal(rig.store->size_bytes, 4 * MIB);
    rig_close(&rig);
    mount_new_file_system(path);
    expect_refusal(WRITER(device.path), EBUSY, "p1 is mounted on /var/tmp/weir-test-");
    close(device.fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(what_is_no_store_is_named),
        SCRATCH_TEST(lack_of_permission_is_named),
        SCRATCH_TEST(a_missing_file_is_created_sparse_and_private),
        SCRATCH_TEST(only_readers_share),
        SCRATCH_TEST(an_open_store_keeps_its_claim_and_leaves_flock_free),
        SCRATCH_TEST(an_opener_is_fenced_until_the_one_before_has_closed),
        SCRATCH_TEST(a_fence_that_fails_has_not_passed),
        SCRATCH_TEST(qemu_respects_a_claim),
        SCRATCH_TEST(a_claim_respects_qemu),
        SCRATCH_TEST(an_image_under_a_loop_device_is_refused),
        SCRATCH_TEST(a_read_only_device_takes_only_readers),
        SCRATCH_TEST(a_device_has_one_holder),
        SCRATCH_TEST(a_mounted_partition_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
