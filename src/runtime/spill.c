#include "runtime/spill.h"

#include "base/base.h"
#include "store/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Not O_TMPFILE, which NFS and many FUSE file systems lack. */
static int create_unnamed(const char *folder)
{
    char *path;
    if (asprintf(&path, "%s/.weir-spill-XXXXXX", folder) < 0)
        return -ENOMEM;
    int fd = mkostemp(path, O_CLOEXEC);
    int error = fd < 0 || unlink(path) < 0 ? -errno : 0;
    if (error && fd >= 0)
        close(fd);
    free(path);
    return error ? error : fd;
}

int spill_create(const struct disk_settings *settings, struct failure *failure)
{
    int fd = create_unnamed(settings->spill_path);
    if (fd < 0)
        return fail(failure, EIO, "--spill: cannot make a file in %s: %s; name a directory that you may write to",
                    settings->spill_path, strerror(-fd));
    if (ftruncate(fd, (off_t)settings->size_bytes) == 0)
        return fd;
    int code = errno;
    close(fd);
    return fail(failure, EIO, "--spill: cannot make a file of %s in %s: %s; lower --size, or name another directory",
                units_format_size(settings->size_bytes).text, settings->spill_path, strerror(code));
}

int spill_open(const struct disk_settings *settings, int fd, struct loop *loop, struct store **store,
               struct failure *failure)
{
    return file_open(&(struct file_options){.path = settings->spill_path}, fd, loop, store, failure);
}

bool spill_is_doubtful(const struct disk_settings *settings, int fd, struct failure *warning)
{
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return false;
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        return fail(warning, ENOMEM,
                    "--spill: %s is itself in RAM, so spilling there saves no memory; name a directory on a disk",
                    settings->spill_path);
    /* A page that has been read back keeps its place in the file, so in the end the whole disk may be there. */
    uint64_t free_bytes = system.f_bavail * (uint64_t)system.f_frsize;
    if (free_bytes < settings->size_bytes)
        return fail(
            warning, ENOSPC, "--spill: %s has only %s free for a disk of %s; writes will fail once that is used up",
            settings->spill_path, units_format_size(free_bytes).text, units_format_size(settings->size_bytes).text);
    return false;
}
