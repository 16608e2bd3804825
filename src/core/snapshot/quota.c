/* The quota's memfd, and its shares. A lock on byte N of the file holds share N. */
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct quota_file {
    uint64_t limit_bytes;
    _Atomic uint64_t pages[QUOTA_SHARES][QUOTA_USES];
    _Atomic uint64_t reserved_pages[QUOTA_SHARES][QUOTA_USES];
    struct quota_name names[QUOTA_SHARES];
};

struct quota {
    struct quota_file *file;
    int fd; /* it holds no share, so it can tell of every share whether it is held */
};

int quota_create(uint64_t limit_bytes)
{
    return memfd_make_sealed("weir-quota", sizeof(struct quota_file), &limit_bytes, sizeof limit_bytes);
}

int quota_open(int fd, struct quota **result)
{
    struct stat file;
    if (fstat(fd, &file) < 0 || file.st_size != sizeof(struct quota_file))
        return -EPROTO;
    struct quota *quota = malloc(sizeof *quota);
    if (!quota)
        return -ENOMEM;
    /* A mapping keeps its open file, and so that file's locks, for as long as it lasts. */
    quota->fd = descriptor_reopen(fd, O_RDWR);
    quota->file = mmap(NULL, sizeof *quota->file, PROT_READ | PROT_WRITE, MAP_SHARED, quota->fd, 0);
    if (quota->file != MAP_FAILED) {
        *result = quota;
        return 0;
    }
    int error = quota->fd < 0 ? quota->fd : -errno;
    if (quota->fd >= 0)
        close(quota->fd);
    free(quota);
    return error;
}

int quota_own_fd(const struct quota *quota)
{
    return quota->fd;
}

void quota_close(struct quota *quota)
{
    if (!quota)
        return;
    munmap(quota->file, sizeof *quota->file);
    close(quota->fd);
    free(quota);
}

static bool set_lock(int fd, unsigned share, short type)
{
    return fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = share, .l_len = 1}) == 0;
}

/* Takes the share, if nobody holds it, and empties it. */
static bool take_share(struct quota *quota, int fd, unsigned share)
{
    if (!set_lock(fd, share, F_WRLCK))
        return false;
    for (enum quota_use use = 0; use < QUOTA_USES; use++) {
        quota_note(quota, share, use, 0);
        quota_reserve(quota, share, use, 0);
    }
    return true;
}

int quota_join(struct quota *quota, unsigned *share)
{
    int fd = descriptor_reopen(quota->fd, O_RDWR);
    if (fd < 0)
        return fd;
    for (*share = 0; *share < QUOTA_SHARES; ++*share)
        if (take_share(quota, fd, *share))
            return fd;
    close(fd);
    return -EUSERS;
}

static uint64_t pages_of(const struct quota *quota, unsigned share)
{
    uint64_t sum = 0;
    for (enum quota_use use = 0; use < QUOTA_USES; use++) {
        uint64_t used = quota->file->pages[share][use], reserved = quota->file->reserved_pages[share][use];
        sum += MAX(used, reserved);
    }
    return sum;
}

static uint64_t pages_of_all(const struct quota *quota)
{
    uint64_t sum = 0;
    for (unsigned share = 0; share < QUOTA_SHARES; share++)
        sum += pages_of(quota, share);
    return sum;
}

/* The locks are taken through a file of their own, which closes even if the caller is killed. */
void quota_sweep(struct quota *quota)
{
    int fd = descriptor_reopen(quota->fd, O_RDWR);
    if (fd < 0)
        return;
    for (unsigned share = 0; share < QUOTA_SHARES; share++)
        if (pages_of(quota, share))
            take_share(quota, fd, share);
    close(fd);
}

uint64_t quota_limit_bytes(const struct quota *quota)
{
    return quota->file->limit_bytes;
}

uint64_t quota_room_pages(const struct quota *quota)
{
    uint64_t limit = quota_limit_bytes(quota) / FRAME_BYTES, taken = pages_of_all(quota);
    return limit - MIN(limit, taken);
}

uint64_t quota_room_for(const struct quota *quota, unsigned share, enum quota_use use)
{
    uint64_t reserved = quota_reserved_pages(quota, share, use), used = quota->file->pages[share][use];
    return quota_room_pages(quota) + reserved - MIN(reserved, used);
}

bool quota_is_exceeded(const struct quota *quota)
{
    return pages_of_all(quota) > quota_limit_bytes(quota) / FRAME_BYTES;
}

uint64_t quota_reserved_pages(const struct quota *quota, unsigned share, enum quota_use use)
{
    ASSERT(share < QUOTA_SHARES);
    return quota->file->reserved_pages[share][use];
}

void quota_reserve(struct quota *quota, unsigned share, enum quota_use use, uint64_t pages)
{
    ASSERT(share < QUOTA_SHARES);
    quota->file->reserved_pages[share][use] = pages;
}

void quota_note(struct quota *quota, unsigned share, enum quota_use use, uint64_t pages)
{
    ASSERT(share < QUOTA_SHARES);
    quota->file->pages[share][use] = pages;
}

void quota_set_name(struct quota *quota, unsigned share, const char *name)
{
    ASSERT(share < QUOTA_SHARES);
    (void)snprintf(quota->file->names[share].text, QUOTA_NAME_BYTES, "%s", name);
}

struct quota_name quota_get_name(const struct quota *quota, unsigned share)
{
    ASSERT(share < QUOTA_SHARES);
    struct quota_name name = quota->file->names[share];
    name.text[QUOTA_NAME_BYTES - 1] = '\0';
    return name;
}
