/*
 * Opens a claimed file or device, and learns about it without changing any of its bytes: what the kernel says of it,
 * what it can do, and when an earlier opener's I/O has ended.
 */
#include "base/base.h"
#include "store/file/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

struct descriptor_path file_descriptor_path(int fd)
{
    struct descriptor_path path;
    (void)snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

bool file_read_attribute(char *value, size_t room, const char *format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, value, room - 1);
    close(fd);
    if (length <= 0)
        return false;
    value[length - (value[length - 1] == '\n')] = '\0';
    return true;
}

/* An NFS client does not delete a file that is open. It renames it to ".nfs" and 24 hex digits until it is closed. */
static bool is_silly_renamed(int fd)
{
    enum { SILLY_DIGITS = 24 };
    char path[PATH_MAX];
    ssize_t length = readlink(file_descriptor_path(fd).text, path, sizeof path - 1);
    if (length < 0)
        return false;
    path[length] = '\0';
    const char *name = basename(path);
    if (strncmp(name, ".nfs", strlen(".nfs")) != 0)
        return false;
    const char *digits = name + strlen(".nfs");
    return strlen(digits) == SILLY_DIGITS && strspn(digits, "0123456789abcdef") == SILLY_DIGITS;
}

bool file_is_deleted(int fd)
{
    struct statx status;
    /* Any other failure also fails file_length, and with it every write and flush. */
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_NLINK, &status) < 0)
        return errno == ENOENT || errno == ESTALE;
    return status.stx_nlink == 0 || is_silly_renamed(fd);
}

int64_t file_length(int fd, bool device)
{
    if (device) {
        uint64_t bytes = 0;
        return ioctl(fd, BLKGETSIZE64, &bytes) < 0 ? -errno : (int64_t)bytes;
    }
    struct statx status;
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) < 0)
        return -errno;
    return (int64_t)status.stx_size;
}

/* Opens a claimed store and finds out what it can do, changing none of its bytes. */

enum { MIN_BLOCK_BYTES = 512, MAX_BLOCK_BYTES = 4096 };

/* Reads one block whose offset and address have no more alignment than its length. Returns 0 or an errno. */
static int try_read(const struct file_target *target, uint32_t block_bytes, int flags)
{
    alignas(MAX_BLOCK_BYTES) char buffer[2 * MAX_BLOCK_BYTES];
    struct iovec segment = {buffer + block_bytes, block_bytes};
    off_t offset = target->size_bytes > block_bytes ? block_bytes : 0;
    return preadv2(target->fd, &segment, 1, offset, flags) < 0 ? errno : 0;
}

/*
 * Returns the alignment that O_DIRECT needs, or 0 if it cannot be used. Few file systems state it, so on the others
 * it is found by trial reads.
 */
static uint32_t direct_alignment(const struct file_target *target, const struct statx *status)
{
    if (status->stx_mask & STATX_DIOALIGN) {
        uint32_t needed = MAX(status->stx_dio_offset_align, status->stx_dio_mem_align);
        return needed && needed <= MAX_BLOCK_BYTES ? MAX(needed, MIN_BLOCK_BYTES) : 0;
    }
    for (uint32_t block_bytes = MIN_BLOCK_BYTES; block_bytes <= MAX_BLOCK_BYTES; block_bytes *= 2)
        if (try_read(target, block_bytes, 0) != EINVAL)
            return block_bytes;
    return 0;
}

static void use_direct_if_possible(struct file_target *target, const struct statx *status, struct file_memo *memo)
{
    if (fcntl(target->fd, F_SETFL, O_DIRECT) < 0)
        return;
    if (!memo->known)
        memo->direct_alignment = direct_alignment(target, status);
    if (!memo->direct_alignment) {
        (void)fcntl(target->fd, F_SETFL, 0);
        return;
    }
    target->direct = true;
    target->block_bytes = MAX(target->block_bytes, memo->direct_alignment);
    if (!memo->known)
        memo->may_block = try_read(target, target->block_bytes, RWF_NOWAIT) == EOPNOTSUPP;
    target->may_block = memo->may_block;

    /* The tail is the whole last page, because writing a cached page back would undo direct writes elsewhere in it. */
    bool has_tail = target->size_bytes % target->block_bytes != 0;
    target->direct_bytes = has_tail ? round_down(target->size_bytes, target->page_bytes) : target->size_bytes;
}

/* Whether a limit of the device's request queue is other than 0. A partition has the queue of its whole disk. */
static bool queue_offers(const struct statx *status, const char *limit)
{
    char value[32];
    unsigned major = status->stx_rdev_major;
    unsigned minor = status->stx_rdev_minor;
    return (file_read_attribute(value, sizeof value, "/sys/dev/block/%u:%u/queue/%s", major, minor, limit) ||
            file_read_attribute(value, sizeof value, "/sys/dev/block/%u:%u/../queue/%s", major, minor, limit)) &&
           strcmp(value, "0") != 0;
}

static void examine_device(struct file_target *target, const struct statx *status)
{
    int sector_bytes = 0;
    if (ioctl(target->fd, BLKSSZGET, &sector_bytes) < 0 || sector_bytes > MAX_BLOCK_BYTES)
        return;
    target->block_bytes = (uint32_t)sector_bytes;
    target->offloads_zeroes = queue_offers(status, "write_zeroes_max_bytes");
    target->zeroes_cheaply = !target->read_only && target->offloads_zeroes && queue_offers(status, "discard_max_bytes");
}

/*
 * Tries to punch a hole past the end of the file, where there is no data to lose. A file system that cannot punch
 * holes refuses even there.
 */
static bool can_punch(const struct file_target *target, uint64_t file_bytes)
{
    off_t past_end = (off_t)round_up(file_bytes, target->page_bytes);
    return fallocate(target->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, past_end, target->page_bytes) == 0;
}

/* A trial of FALLOC_FL_ZERO_RANGE would change the file or allocate past its end, so this goes by the file system. */
static bool can_zero_in_place(const struct file_target *target)
{
    struct statfs system;
    if (fstatfs(target->fd, &system) < 0)
        return false;
    uint32_t type = (uint32_t)system.f_type;
    return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == BTRFS_SUPER_MAGIC || type == F2FS_SUPER_MAGIC;
}

static int open_and_examine(struct file_target *target, const struct file_options *options, int claim_fd)
{
    struct descriptor_path path = file_descriptor_path(claim_fd);
    int flags = (options->read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC;
    target->fd = open(path.text, flags);
    if (target->fd < 0)
        return -errno;
    target->cached_fd = open(path.text, flags);
    struct statx status;
    if (target->cached_fd < 0 ||
        statx(target->fd, "", AT_EMPTY_PATH, STATX_TYPE | STATX_SIZE | STATX_DIOALIGN, &status) < 0)
        return -errno;

    target->device = S_ISBLK(status.stx_mode);
    int64_t length = file_length(target->fd, target->device);
    if (length < 0)
        return (int)length;
    struct file_memo *memo = options->memo ? options->memo : &(struct file_memo){0};
    target->size_bytes = memo->size_bytes ? memo->size_bytes : (uint64_t)length;
    if (!target->size_bytes)
        return -ENODATA;
    target->needs_name = memo->needs_name;
    target->keeps_allocated = memo->keeps_allocated;

    /* The cache above reads ahead for itself; the kernel's read-ahead would only hold the same bytes twice. */
    (void)posix_fadvise(target->fd, 0, 0, POSIX_FADV_RANDOM);
    (void)posix_fadvise(target->cached_fd, 0, 0, POSIX_FADV_RANDOM);
    if (!memo->known && !target->device && !target->read_only)
        memo->zeroes_cheaply = memo->keeps_allocated ? can_zero_in_place(target) : can_punch(target, (uint64_t)length);
    target->zeroes_cheaply = memo->zeroes_cheaply;
    if (target->device)
        examine_device(target, &status);
    if (!options->buffered)
        use_direct_if_possible(target, &status, memo);
    memo->known = true;
    return 0;
}

int file_target_open(struct file_target *target, const struct file_options *options, int claim_fd,
                     struct failure *failure)
{
    *target = (struct file_target){
        .fd = -1,
        .cached_fd = -1,
        .block_bytes = MIN_BLOCK_BYTES,
        .page_bytes = (uint32_t)sysconf(_SC_PAGESIZE),
        .reader_id = options->memo ? options->memo->reader_id : (uint64_t)getpid(),
        .read_only = options->read_only,
    };
    int error = open_and_examine(target, options, claim_fd);
    if (!error)
        return 0;
    file_target_close(target);
    return fail(failure, -error, "cannot open %s: %s", options->path,
                error == -ENODATA ? "it has become empty" : strerror(-error));
}

void file_target_close(struct file_target *target)
{
    if (target->fd >= 0)
        close(target->fd);
    if (target->cached_fd >= 0)
        close(target->cached_fd);
}

int file_target_permanent_error(const struct file_target *target)
{
    return target->needs_name && file_is_deleted(target->fd) ? STORE_DELETED : 0;
}

/*
 * The fence.
 *
 * Each opener locks the open file description that it does I/O through. A lock lasts as long as its description, which
 * lasts as long as any I/O through it. So the next opener gets the lock only when that I/O has ended.
 *
 * `cached_fd` needs no lock: it is used only in blocking calls, and a process keeps all its descriptors until its last
 * thread has left the kernel.
 */

/* Read-only disks share a file, so each has a byte of its own to lock, far from those that QEMU uses. */
static int fence_reads(const struct file_target *target)
{
    struct flock mine = {.l_type = F_RDLCK, .l_start = (off_t)(GIB + target->reader_id), .l_len = 1};
    struct flock earlier = mine;
    earlier.l_type = F_WRLCK;
    if (fcntl(target->fd, F_OFD_SETLK, &mine) < 0 || fcntl(target->fd, F_OFD_GETLK, &earlier) < 0)
        return -errno;
    return earlier.l_type == F_UNLCK || earlier.l_start != mine.l_start ? 0 : -EAGAIN;
}

static int lock_fence_byte(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = FILE_FENCE_BYTE, .l_len = 1};
    if (fcntl(fd, F_OFD_SETLK, &lock) == 0)
        return 0;
    return errno == EACCES ? -EAGAIN : -errno;
}

/*
 * udev takes a shared flock on a disk for each event, so an exclusive one would hold up its events. Older versions of
 * Weir did hold one, and a shared flock, taken for a moment, shows that their I/O has ended too.
 */
static int fence_device(int fd)
{
    if (flock(fd, LOCK_SH | LOCK_NB) < 0 || flock(fd, LOCK_UN) < 0)
        return -errno;
    return lock_fence_byte(fd);
}

static int fence_file(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return -errno;
    /* These file systems turn a flock into a lock on every byte, which the server's own claim would block for ever. */
    uint32_t type = (uint32_t)system.f_type;
    if (type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC)
        return lock_fence_byte(fd);
    return flock(fd, LOCK_EX | LOCK_NB) < 0 ? -errno : 0;
}

int file_fence_try(const struct file_target *target)
{
    if (target->read_only)
        return fence_reads(target);
    return target->device ? fence_device(target->fd) : fence_file(target->fd);
}
