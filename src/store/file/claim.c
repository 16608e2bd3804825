/*
 * Takes a file or a device for one server, and makes a source of it. It refuses one that somebody else is using, and
 * says who that is. The locks that the fence uses (see target.c) are left free.
 */
#include "base/base.h"
#include "store/file/internal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <libmount.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static const char *last_component(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/*
 * A loop device's file may be on a server that hangs. So it is examined only if its name, or a second hard link,
 * means that it could be our file.
 */
static bool is_same_file(const char *other, const char *path, const struct stat *status)
{
    if (status->st_nlink == 1 && strcmp(last_component(other), last_component(path)) != 0)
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

/* Refuses a store that a loop device is using, unless both only read. A loop device takes no file lock. */
static int refuse_looped(const struct file_options *options, int fd, const struct stat *status, struct failure *failure)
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
        char image[PATH_MAX];
        if (file_read_attribute(image, sizeof image, "/sys/block/%s/loop/backing_file", name) &&
            is_same_file(image, path, status) && !(options->read_only && is_read_only(name)))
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

/* Says who has a block device that could not be opened exclusively. */
static int blame_holder(const struct file_options *options, dev_t device, struct failure *failure)
{
    int error = blame_mount(options, device, failure);
    if (error)
        return error;
    return fail(failure, EBUSY,
                "cannot open %s: it is in use by another server, or for swap, RAID or LVM; release it there first",
                options->path);
}

/* The claim itself: locks that keep out other servers and QEMU, and the creation of a missing file. */

/* QEMU read-locks one byte for each thing it does with an image, and one for each thing that it forbids others. */
enum { QEMU_DOES = 100, QEMU_FORBIDS = 200 };
enum { QEMU_READ = 0, QEMU_WRITE = 1, QEMU_RESIZE = 3 };

static int lock_range(int fd, short type, off_t start, off_t length)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        return 0;
    return errno == EAGAIN || errno == EACCES ? -EBUSY : -errno;
}

/*
 * Locks the byte that announces one use, and then looks for anybody who has locked the byte of the opposite use. If
 * two processes race, at least one of them sees the other.
 */
static int announce(int fd, off_t byte, off_t opposite_byte)
{
    int error = lock_range(fd, F_RDLCK, byte, 1);
    if (error)
        return error;
    struct flock other = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = opposite_byte, .l_len = 1};
    if (fcntl(fd, F_OFD_GETLK, &other) < 0)
        return -errno;
    return other.l_type == F_UNLCK ? 0 : -EBUSY;
}

static int lock_for_reading(int fd)
{
    int error = announce(fd, QEMU_DOES + QEMU_READ, QEMU_FORBIDS + QEMU_READ);
    if (!error)
        error = announce(fd, QEMU_FORBIDS + QEMU_WRITE, QEMU_DOES + QEMU_WRITE);
    return error ? error : announce(fd, QEMU_FORBIDS + QEMU_RESIZE, QEMU_DOES + QEMU_RESIZE);
}

/* A writer keeps out readers too, because a file behind a write-back cache is out of date. */
static int lock_store(const struct file_options *options, int fd, struct failure *failure)
{
    int error = options->read_only ? lock_for_reading(fd) : lock_range(fd, F_WRLCK, 0, FILE_FENCE_BYTE);
    if (error == -EBUSY)
        return fail(failure, EBUSY, "cannot open %s: it is in use by another server or by QEMU; stop that first",
                    options->path);
    if (error)
        return fail(failure, -error, "cannot lock %s: %s; put it on a file system that has locks", options->path,
                    strerror(-error));
    return 0;
}

static int refuse_kind(const struct file_options *options, mode_t mode, struct failure *failure)
{
    if (S_ISREG(mode) || S_ISBLK(mode))
        return 0;
    const char *kind = "a character device";
    if (S_ISDIR(mode))
        kind = "a directory";
    else if (S_ISFIFO(mode))
        kind = "a FIFO";
    else if (S_ISSOCK(mode))
        kind = "a socket";
    return fail(failure, S_ISDIR(mode) ? EISDIR : EINVAL,
                "cannot open %s: it is %s; give an image file or a block device", options->path, kind);
}

static int refuse_unusable(const struct file_options *options, int fd, bool device, struct failure *failure)
{
    int read_only = 0;
    if (device && !options->read_only && ioctl(fd, BLKROGET, &read_only) == 0 && read_only)
        return fail(failure, EROFS, "cannot open %s: the device is read-only; add --read-only", options->path);
    if (file_length(fd, device) == 0)
        return fail(failure, EINVAL, "cannot open %s: it is empty; %s", options->path,
                    device ? "give a device that has a medium"
                           : "give it a length with truncate -s, or remove it and add --size");
    return 0;
}

static int explain_open(const struct file_options *options, int code, struct failure *failure)
{
    if (code == ENOENT)
        return fail(failure, code, "cannot open %s: it does not exist; check the path%s", options->path,
                    options->read_only ? "" : ", or add --size to create it");
    if (code == EROFS)
        return fail(failure, code, "cannot open %s: it is on read-only storage; add --read-only", options->path);
    if (code == EACCES || code == EPERM)
        return fail(failure, code, "cannot open %s: permission denied; run as a user who may %s it", options->path,
                    options->read_only ? "read" : "read and write");
    return fail(failure, code, "cannot open %s: %s", options->path, strerror(code));
}

/* path_fd is O_PATH, because really opening a FIFO can block, and opening a tape or a watchdog sets it going. */
static int claim_existing(const struct file_options *options, int path_fd, struct failure *failure)
{
    struct stat status;
    if (fstat(path_fd, &status) < 0)
        return explain_open(options, errno, failure);
    int error = refuse_kind(options, status.st_mode, failure);
    if (error)
        return error;

    bool device = S_ISBLK(status.st_mode);
    int flags = (options->read_only ? O_RDONLY : O_RDWR) | (device ? O_EXCL : 0) | O_CLOEXEC;
    int fd = open(file_descriptor_path(path_fd).text, flags);
    if (fd < 0 && errno == ENOENT)
        return fail(failure, ENOENT, "cannot open %s: /proc is not mounted; mount it first", options->path);
    if (fd < 0)
        return device && errno == EBUSY ? blame_holder(options, status.st_rdev, failure)
                                        : explain_open(options, errno, failure);

    error = lock_store(options, fd, failure);
    if (!error)
        error = refuse_unusable(options, fd, device, failure);
    if (!error)
        error = refuse_looped(options, fd, &status, failure);
    if (error)
        close(fd);
    return error ? error : fd;
}

int file_sync_name(const char *path, int fd)
{
    char copy[PATH_MAX];
    (void)snprintf(copy, sizeof copy, "%s", path);
    int directory = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* One may be allowed to create files in a directory and not to read it. */
    if (directory < 0)
        return syncfs(fd) < 0 ? -errno : 0;
    int error = fsync(directory) < 0 && errno != EINVAL ? -errno : 0;
    close(directory);
    return error;
}

static int give_length(const struct file_options *options, int fd, struct failure *failure)
{
    int error = -EFBIG;
    if (options->create_bytes <= INT64_MAX)
        error = ftruncate(fd, (off_t)options->create_bytes) < 0 || fsync(fd) < 0 ? -errno
                                                                                 : file_sync_name(options->path, fd);
    if (error == -EFBIG)
        return fail(failure, EFBIG, "cannot create %s: a file there cannot be as large as %s; give a smaller size",
                    options->path, units_format_size(options->create_bytes).text);
    return error ? fail(failure, -error, "cannot create %s: %s", options->path, strerror(-error)) : 0;
}

static int claim_new(const struct file_options *options, struct failure *failure)
{
    int fd = open(options->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd < 0 && errno == ENOENT)
        return fail(failure, ENOENT, "cannot create %s: its directory does not exist; make that first", options->path);
    if (fd < 0 && errno == EEXIST)
        return fail(failure, EEXIST, "cannot create %s: it is a link to nothing, or has only now appeared; check it",
                    options->path);
    if (fd < 0)
        return fail(failure, errno, "cannot create %s: %s", options->path, strerror(errno));

    int error = lock_store(options, fd, failure);
    if (!error)
        error = give_length(options, fd, failure);
    if (!error)
        return fd;
    (void)unlink(options->path);
    close(fd);
    return error;
}

int file_claim(const struct file_options *options, bool *created, struct failure *failure)
{
    *created = false;
    int path_fd = open(options->path, O_PATH | O_CLOEXEC);
    if (path_fd >= 0) {
        int fd = claim_existing(options, path_fd, failure);
        close(path_fd);
        return fd;
    }
    if (errno != ENOENT || !options->create_bytes || options->read_only)
        return explain_open(options, errno, failure);
    int fd = claim_new(options, failure);
    *created = fd >= 0;
    return fd;
}

static struct file_options file_options_of(const struct source *source)
{
    return (struct file_options){
        .path = source->options.text,
        .read_only = source->options.read_only,
        .create_bytes = source->options.create_bytes,
        .memo = source->state,
    };
}

/* Records what must stay the same for every opener, whatever happens to the file later. */
static int examine(struct source *source, struct file_memo *memo)
{
    struct stat status;
    off_t end = lseek(source->fd, 0, SEEK_END);
    if (end < 0 || fstat(source->fd, &status) < 0)
        return -errno;
    source->size_bytes = memo->size_bytes = (uint64_t)end;
    if (S_ISBLK(status.st_mode)) {
        int sector_bytes;
        if (ioctl(source->fd, BLKSSZGET, &sector_bytes) < 0)
            return -errno;
        source->sector_bytes = (uint32_t)sector_bytes;
        return 0;
    }

    /* A file that has no name now, such as a memfd given through /proc, was never meant to outlast its users. */
    memo->needs_name = !source->options.read_only && !file_is_deleted(source->fd);
    bool is_preallocated = (uint64_t)status.st_blocks * S_BLKSIZE >= source->size_bytes;
    memo->keeps_allocated = is_preallocated && !source->created && !source->options.discard;
    return 0;
}

static int claim_file(struct source *source, struct failure *failure)
{
    struct file_options options = file_options_of(source);
    int fd = file_claim(&options, &source->created, failure);
    if (fd < 0)
        return fd;
    source->fd = fd;
    struct file_memo *memo = shared_memory_create(sizeof *memo);
    if (!memo)
        return fail_out_of_memory(failure);
    memo->reader_id = (uint64_t)arc4random() << 24 | arc4random_uniform(1U << 24);
    source->state = memo;
    int error = examine(source, memo);
    if (error)
        return fail(failure, EIO, "cannot examine %s: %s", options.path, strerror(-error));
    source->identity = realpath(options.path, NULL);
    /* A file that has no name, reached through /proc. */
    if (!source->identity)
        source->identity = strdup(options.path);
    return source->identity ? 0 : fail_out_of_memory(failure);
}

static int open_file(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    struct file_options options = file_options_of(source);
    return file_open(&options, source->fd, loop, store, failure);
}

static void release_file(struct source *source)
{
    shared_memory_free(source->state);
}

static void hand_over_file(struct handover *handover, struct source *source)
{
    source->state = handover_shared(handover, "memo", source->state, sizeof(struct file_memo));
}

const struct source_kind file_store_kind = {
    .claim = claim_file, .open = open_file, .release = release_file, .hand_over = hand_over_file};
