/* Opens each kind of subject, so that the phases can read and write them all through the same two calls. */
#include "cli/bench/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libnbd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <unistd.h>
#include <weir.h>

/* `moved` is a count or a negative errno. */
static int expect_whole(ssize_t moved, size_t length, int short_code)
{
    if (moved < 0)
        return (int)moved;
    return (size_t)moved == length ? 0 : -short_code;
}

static int read_memory(const struct medium *medium, void *buffer, size_t length, uint64_t offset)
{
    memcpy(buffer, medium->memory + offset, length);
    return 0;
}

static int write_memory(const struct medium *medium, const void *buffer, size_t length, uint64_t offset)
{
    memcpy(medium->memory + offset, buffer, length);
    return 0;
}

static int open_memory(struct medium *medium, struct failure *failure)
{
    void *memory = mmap(NULL, medium->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail_out_of_memory(failure);
    (void)madvise(memory, medium->size_bytes, MADV_HUGEPAGE); /* a disk has huge pages too */
    medium->memory = memory;
    medium->read = read_memory;
    medium->write = write_memory;
    medium->method = "memcpy";
    return 0;
}

static int read_file(const struct medium *medium, void *buffer, size_t length, uint64_t offset)
{
    ssize_t moved = pread(medium->fd, buffer, length, (off_t)offset);
    return expect_whole(moved < 0 ? -errno : moved, length, EIO);
}

static int write_file(const struct medium *medium, const void *buffer, size_t length, uint64_t offset)
{
    ssize_t moved = pwrite(medium->fd, buffer, length, (off_t)offset);
    return expect_whole(moved < 0 ? -errno : moved, length, ENOSPC);
}

static int open_page_cache(struct medium *medium, struct failure *failure)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !folder[0])
        folder = P_tmpdir;
    medium->fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    int code = medium->fd < 0 ? errno : posix_fallocate(medium->fd, 0, (off_t)medium->size_bytes);
    if (code)
        return fail(failure, code, "cannot make a file in %.500s: %s; set TMPDIR to another folder", folder,
                    strerror(code));
    medium->read = read_file;
    medium->write = write_file;
    medium->method = "page cache";
    return 0;
}

static int open_path(struct medium *medium, const char *path, bool writes, struct failure *failure)
{
    medium->fd = open(path, (writes ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    off_t end = medium->fd < 0 ? -1 : lseek(medium->fd, 0, SEEK_END);
    if (end < 0)
        return fail(failure, EIO, "cannot open %.500s for %s: %s", path, writes ? "writing" : "reading",
                    strerror(errno));
    int read_only = 0;
    if (writes && ioctl(medium->fd, BLKROGET, &read_only) == 0 && read_only)
        return fail(failure, EROFS, "%.500s is read-only; leave --write out", path);
    medium->size_bytes = (uint64_t)end;
    medium->read = read_file;
    medium->write = write_file;
    medium->method = fcntl(medium->fd, F_SETFL, O_DIRECT) == 0 ? "O_DIRECT" : "page cache";
    return 0;
}

static int read_disk(const struct medium *medium, void *buffer, size_t length, uint64_t offset)
{
    return expect_whole(weir_pread(medium->disk, buffer, length, offset), length, EIO);
}

static int write_disk(const struct medium *medium, const void *buffer, size_t length, uint64_t offset)
{
    return expect_whole(weir_pwrite(medium->disk, buffer, length, offset), length, EIO);
}

static int open_embedded(struct medium *medium, bool wired, struct failure *failure)
{
    char size[32];
    (void)snprintf(size, sizeof size, "%" PRIu64 "B", medium->size_bytes);
    const char *const arguments[] = {"--size", size, "--memory", size, wired ? "--wired" : NULL, NULL};
    medium->read = read_disk;
    medium->write = write_disk;
    medium->method = "weir_open";
    return weir_open(arguments, &medium->disk, failure->text, sizeof failure->text);
}

static int open_client(struct medium *medium, const struct subject *subject, struct failure *failure)
{
    struct weir_stats stats;
    int error = weir_connect(subject->place, subject->mapping, &medium->disk);
    if (!error)
        error = weir_get_stats(medium->disk, &stats, sizeof stats);
    if (error)
        return fail(failure, -error, "cannot connect to the disk \"%s\": %s", subject->place, weir_strerror(error));
    if (stats.mapping != subject->mapping)
        return fail(failure, ENOTSUP, "cannot map the disk \"%s\": its server is of another version, or has no /proc",
                    subject->place);
    medium->size_bytes = stats.size_bytes;
    medium->read = read_disk;
    medium->write = write_disk;
    medium->method = "weir_connect";
    return 0;
}

static int nbd_outcome(int result)
{
    if (result >= 0)
        return 0;
    return nbd_get_errno() > 0 ? -nbd_get_errno() : -EIO;
}

static int read_nbd(const struct medium *medium, void *buffer, size_t length, uint64_t offset)
{
    return nbd_outcome(nbd_pread(medium->nbd, buffer, length, offset, 0));
}

static int write_nbd(const struct medium *medium, const void *buffer, size_t length, uint64_t offset)
{
    return nbd_outcome(nbd_pwrite(medium->nbd, buffer, length, offset, 0));
}

static int open_nbd(struct medium *medium, const char *uri, bool writes, struct failure *failure)
{
    struct nbd_handle *nbd = medium->nbd = nbd_create();
    if (!nbd || nbd_set_uri_allow_local_file(nbd, true) < 0 || nbd_set_pread_initialize(nbd, false) < 0 ||
        nbd_connect_uri(nbd, uri) < 0)
        return fail(failure, EIO, "cannot connect to %.500s: %s", uri, nbd_get_error());
    if (writes && nbd_is_read_only(nbd) == 1)
        return fail(failure, EROFS, "%.500s is read-only; leave --write out", uri);
    medium->peer_pid = socket_peer_pid(nbd_aio_get_fd(nbd));
    int64_t size_bytes = nbd_get_size(nbd);
    medium->size_bytes = (uint64_t)MAX(size_bytes, 0);
    medium->read = read_nbd;
    medium->write = write_nbd;
    medium->method = "libnbd";
    return 0;
}

int medium_open(struct medium *medium, const struct plan *plan, const struct subject *subject, struct failure *failure)
{
    *medium = (struct medium){.fd = -1, .size_bytes = plan->size_bytes};
    switch (subject->access) {
    case ACCESS_MEMORY:
        return open_memory(medium, failure);
    case ACCESS_PAGE_CACHE:
        return open_page_cache(medium, failure);
    case ACCESS_EMBEDDED:
        return open_embedded(medium, subject->wired, failure);
    case ACCESS_CLIENT:
        return open_client(medium, subject, failure);
    case ACCESS_NBD:
        return open_nbd(medium, subject->place, plan->writes, failure);
    case ACCESS_PATH:
        break;
    }
    return open_path(medium, subject->place, plan->writes, failure);
}

void medium_close(struct medium *medium)
{
    if (medium->memory)
        munmap(medium->memory, medium->size_bytes);
    if (medium->fd >= 0)
        close(medium->fd);
    (void)weir_close(medium->disk);
    if (medium->nbd && nbd_aio_is_ready(medium->nbd))
        (void)nbd_shutdown(medium->nbd, 0);
    nbd_close(medium->nbd);
}
