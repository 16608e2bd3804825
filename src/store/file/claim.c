/* Takes a file or a device for one server. The locks that file_fence.c uses are left free. */
#include "store/file/file_inner.h"

#include "base/base.h"
#include "store/file/fence.h"
#include "store/file/holder.h"
#include "store/file/kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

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

/* Announces one thing, then looks for anybody who announces its opposite. Of two who race, one at least sees it. */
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

/* A writer keeps out readers too: behind a write-back cache, the file is out of date. */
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
        return device && errno == EBUSY ? file_blame_holder(options, status.st_rdev, failure)
                                        : explain_open(options, errno, failure);

    error = lock_store(options, fd, failure);
    if (!error)
        error = refuse_unusable(options, fd, device, failure);
    if (!error)
        error = file_refuse_looped(options, fd, &status, failure);
    if (error)
        close(fd);
    return error ? error : fd;
}

static int sync_name(const char *path, int fd)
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
        error =
            ftruncate(fd, (off_t)options->create_bytes) < 0 || fsync(fd) < 0 ? -errno : sync_name(options->path, fd);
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
