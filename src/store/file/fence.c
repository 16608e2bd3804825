/*
 * Each opener locks the open file description that it does I/O through. A lock lasts as long as its description, which
 * lasts as long as any I/O through it. So the next opener gets the lock only when that I/O has ended.
 *
 * `cached_fd` needs no lock: it is used only in blocking calls, and a process keeps all its descriptors until its last
 * thread has left the kernel.
 */
#include "store/file/fence.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>

/* Read-only servers share a file, so each has a byte of its own to lock, far from those that QEMU uses. */
static int fence_reads(const struct file_target *target)
{
    struct flock mine = {.l_type = F_RDLCK, .l_start = (off_t)(GIB + target->server_id), .l_len = 1};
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
