/* Makes the sparse files in RAM that hold what must outlast a worker. */
#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int memfd_make(const char *name, uint64_t size_bytes, const void *header, size_t header_bytes)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return -errno;
    if (fchmod(fd, 0600) < 0 || ftruncate(fd, (off_t)size_bytes) < 0)
        return close_after_error(fd);
    errno = ENOMEM; /* for a short write */
    if (header_bytes && pwrite(fd, header, header_bytes, 0) != (ssize_t)header_bytes)
        return close_after_error(fd);
    return fd;
}

int memfd_make_sealed(const char *name, uint64_t size_bytes, const void *header, size_t header_bytes)
{
    int fd = memfd_make(name, size_bytes, header, header_bytes);
    if (fd >= 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return close_after_error(fd);
    return fd;
}
