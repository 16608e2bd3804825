#include "store/file/kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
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
