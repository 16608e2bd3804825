#include "store/file/source.h"

#include "store/file/file_inner.h"
#include "store/file/kernel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

static struct file_options file_options_of(const struct source *source)
{
    return (struct file_options){
        .path = source->options.text,
        .read_only = source->options.read_only,
        .create_bytes = source->options.create_bytes,
        .memo = source->state,
    };
}

/* Notes what must stay the same for every opener, whatever happens to the file later. */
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
    struct file_memo *memo = mmap(NULL, sizeof *memo, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memo == MAP_FAILED)
        return fail_out_of_memory(failure);
    memo->server_id = (uint32_t)getpid();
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
    if (source->state)
        munmap(source->state, sizeof(struct file_memo));
}

const struct source_kind file_store_kind = {.claim = claim_file, .open = open_file, .release = release_file};
