#include "store/file/holder.h"

#include "store/file/kernel.h"

#include <dirent.h>
#include <errno.h>
#include <libmount.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Another loop device's file may be on a server that hangs, so it is looked at only if it could be this one. */
static bool is_same_file(const char *other, const char *path, const struct stat *status)
{
    if (status->st_nlink == 1 && strcmp(basename(other), basename(path)) != 0)
        return false;
    struct stat other_status;
    return stat(other, &other_status) == 0 && other_status.st_dev == status->st_dev &&
           other_status.st_ino == status->st_ino;
}

static bool is_read_only(const char *device_name)
{
    char value[8];
    return file_read_attribute(value, sizeof value, "/sys/block/%s/ro", device_name) && strcmp(value, "1") == 0;
}

static int refuse_unknown(const struct file_options *options, int code, struct failure *failure)
{
    return fail(failure, code, "cannot tell whether a loop device is using %s: %s; try again", options->path,
                strerror(code));
}

int file_refuse_looped(const struct file_options *options, int fd, const struct stat *status, struct failure *failure)
{
    char path[PATH_MAX] = "";
    if (readlink(file_descriptor_path(fd).text, path, sizeof path - 1) < 0)
        return refuse_unknown(options, errno, failure);
    DIR *devices = opendir("/sys/block");
    /* A sandbox may hide the machine's devices for good. Any other failure leaves the question open. */
    if (!devices)
        return errno == ENOENT || errno == EACCES || errno == EPERM ? 0 : refuse_unknown(options, errno, failure);
    int error = 0;
    for (const struct dirent *device; !error && (device = readdir(devices));) {
        const char *name = device->d_name;
        char backing[PATH_MAX];
        if (file_read_attribute(backing, sizeof backing, "/sys/block/%s/loop/backing_file", name) &&
            is_same_file(backing, path, status) && !(options->read_only && is_read_only(name)))
            error = fail(failure, EBUSY, "cannot open %s: it is in use by /dev/%s; run \"losetup -d /dev/%s\" first",
                         options->path, name, name);
    }
    closedir(devices);
    return error;
}

/* Btrfs reports a device number of its own making, so the source's node is asked first. */
static dev_t device_of_mount(struct libmnt_fs *mount)
{
    const char *source = mnt_fs_get_srcpath(mount);
    struct stat status;
    if (source && strncmp(source, "/dev/", strlen("/dev/")) == 0 && stat(source, &status) == 0 &&
        S_ISBLK(status.st_mode))
        return status.st_rdev;
    return mnt_fs_get_devno(mount);
}

static bool is_partition_of(dev_t part, dev_t whole)
{
    char wanted[32];
    char parent[32];
    (void)snprintf(wanted, sizeof wanted, "%u:%u", major(whole), minor(whole));
    return file_read_attribute(parent, sizeof parent, "/sys/dev/block/%u:%u/../dev", major(part), minor(part)) &&
           strcmp(parent, wanted) == 0;
}

static int blame_mount(const struct file_options *options, dev_t device, struct failure *failure)
{
    struct libmnt_table *mounts = mnt_new_table_from_file("/proc/self/mountinfo");
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
    struct libmnt_fs *mount;
    int error = 0;
    while (!error && mounts && iterator && mnt_table_next_fs(mounts, iterator, &mount) == 0) {
        dev_t mounted = device_of_mount(mount);
        if (mounted == device)
            error = fail(failure, EBUSY, "cannot open %s: it is mounted on %s; unmount it first", options->path,
                         mnt_fs_get_target(mount));
        else if (is_partition_of(mounted, device))
            error = fail(failure, EBUSY, "cannot open %s: its partition %s is mounted on %s; unmount it first",
                         options->path, mnt_fs_get_source(mount), mnt_fs_get_target(mount));
    }
    mnt_free_iter(iterator);
    mnt_unref_table(mounts);
    return error;
}

int file_blame_holder(const struct file_options *options, dev_t device, struct failure *failure)
{
    int error = blame_mount(options, device, failure);
    if (error)
        return error;
    return fail(failure, EBUSY,
                "cannot open %s: it is in use by another server, or for swap, RAID or LVM; release it there first",
                options->path);
}
