#include "scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <linux/loop.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The mount namespace to go back to. A private one pins its copies of everybody's mounts, so none outlasts its test. */
static int home_namespace = -1;

int scratch_enter(void **state)
{
    (void)state;
    /* Not /tmp, which is often in RAM and then has no O_DIRECT. */
    char folder[] = "/var/tmp/weir-test-XXXXXX";
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int scratch_leave(void **state)
{
    (void)state;
    char folder[PATH_MAX];
    if (!getcwd(folder, sizeof folder) || !strstr(folder, "/weir-test-"))
        return -1;
    if (home_namespace >= 0) {
        (void)umount2("mnt", MNT_DETACH);
        if (unshare(CLONE_FS) < 0 || setns(home_namespace, CLONE_NEWNS) < 0)
            return -1;
        close(home_namespace);
        home_namespace = -1;
    }
    return chdir("/") || nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) ? -1 : 0;
}

void skip_because(const char *reason)
{
    print_message("# skipped: %s\n", reason);
    skip();
}

void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        assert_string_equal(text, part);
}

void scratch_write(const char *path, const char *text)
{
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        assert_true(mkdir(folder, 0700) == 0 || errno == EEXIST);
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
}

void scratch_resize(const char *path, off_t bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(ftruncate(fd, bytes), 0);
    close(fd);
}

int scratch_run(const char *const *arguments)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "output", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t child;
    int error = posix_spawnp(&child, arguments[0], &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error == ENOENT)
        skip_because("a program that it needs is not installed");
    assert_int_equal(error, 0);
    int status;
    assert_int_equal(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status);
}

void scratch_mount(const char *source, const char *type, const char *options)
{
    int home = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0) {
        close(home);
        skip_because("mounting needs root");
    }
    home_namespace = home;
    assert_int_equal(mkdir("mnt", 0700), 0);
    int error = mount(source, "mnt", type, 0, options) < 0 ? errno : 0;
    if (error == ENODEV)
        skip_because("the kernel lacks the file system");
    assert_int_equal(error, 0);
}

static int configure_free_device(int control, const struct loop_config *config, struct loop_device *device)
{
    snprintf(device->path, sizeof device->path, "/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
    device->fd = open(device->path, O_RDWR | O_CLOEXEC);
    if (device->fd < 0)
        return errno;
    int error = ioctl(device->fd, LOOP_CONFIGURE, config) < 0 ? errno : 0;
    if (error)
        close(device->fd);
    return error;
}

struct loop_device scratch_loop_device(const char *image, unsigned sector_bytes, bool read_only)
{
    int control = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    if (control < 0)
        skip_because("loop devices need root");
    int image_fd = open(image, (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    struct loop_config config = {.fd = image_fd, .block_size = sector_bytes, .info.lo_flags = LO_FLAGS_AUTOCLEAR};
    struct loop_device device;
    int error = EBUSY;
    /* Another process may take the free device first. */
    for (int tries = 0; error == EBUSY && tries < 1000; tries++)
        error = configure_free_device(control, &config, &device);
    close(image_fd);
    close(control);
    if (error == ENOENT || error == EPERM)
        skip_because("no loop device can be opened");
    if (error == EINVAL && sector_bytes > 4096)
        skip_because("the kernel has no sectors that large");
    assert_int_equal(error, 0);
    /* The page cache learns a device's sector size only at its first open, and that came before it had one. */
    if (sector_bytes > 4096)
        assert_int_equal(ioctl(device.fd, BLKBSZSET, &sector_bytes), 0);
    return device;
}
