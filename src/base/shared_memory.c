/* Maps a memfd, behind a private page in which this process remembers its descriptor and its size. */
#include "base/base.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct prefix {
    size_t bytes;
    int fd;
};

static struct prefix *prefix_of(const void *memory)
{
    return (void *)((const char *)memory - getpagesize());
}

void *shared_memory_map(int fd, size_t bytes)
{
    const size_t page_bytes = (size_t)getpagesize();
    const int protection = PROT_READ | PROT_WRITE;
    struct stat file;
    char *room = MAP_FAILED;
    errno = EPROTO; /* for another size */
    if (fstat(fd, &file) == 0 && (size_t)file.st_size == bytes)
        room = mmap(NULL, page_bytes + bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room != MAP_FAILED && mmap(room + page_bytes, bytes, protection, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED) {
        *prefix_of(room + page_bytes) = (struct prefix){bytes, fd};
        return room + page_bytes;
    }
    int code = errno;
    if (room != MAP_FAILED)
        munmap(room, page_bytes + bytes);
    close(fd);
    errno = code;
    return NULL;
}

void *shared_memory_create(size_t bytes)
{
    int fd = memfd_make("weir.shared", bytes, NULL, 0);
    if (fd >= 0)
        return shared_memory_map(fd, bytes);
    errno = -fd;
    return NULL;
}

int shared_memory_fd(const void *memory)
{
    return prefix_of(memory)->fd;
}

void shared_memory_free(void *memory)
{
    if (!memory)
        return;
    struct prefix *prefix = prefix_of(memory);
    close(prefix->fd);
    munmap(prefix, (size_t)getpagesize() + prefix->bytes);
}
