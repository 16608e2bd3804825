#include "store/source.h"

#include "base/macros.h"
#include "store/file.h"
#include "store/nbd.h"
#include "store/rbd.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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
    off_t end = lseek(fd, 0, SEEK_END);
    if (end < 0)
        return fail(failure, EIO, "cannot find the size of %s: %s", options.path, strerror(errno));
    source->size_bytes = (uint64_t)end;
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

static const struct source_kind file_kind = {.claim = claim_file, .open = open_file, .release = release_file};

static const struct source_kind *kind_of(const char *text)
{
    static const struct source_kind *const remote_kinds[] = {&nbd_store_kind, &rbd_store_kind};
    for (size_t i = 0; i < COUNT_OF(remote_kinds); i++)
        if (remote_kinds[i]->recognises(text))
            return remote_kinds[i];
    return &file_kind;
}

bool source_is_path(const char *text)
{
    return kind_of(text) == &file_kind;
}

int source_claim(struct source *source, const struct source_options *options, struct failure *failure)
{
    *source = (struct source){.options = *options, .kind = kind_of(options->text), .fd = -1};
    int error = source->kind->claim(source, failure);
    if (error)
        source_release(source, true);
    /* To callers, -EINVAL means wrong usage. */
    return error == -EINVAL ? -EIO : error;
}

int source_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    return source->kind->open(source, loop, store, failure);
}

void source_remove(const struct source *source)
{
    struct stat claimed, named;
    if (fstat(source->fd, &claimed) == 0 && stat(source->options.text, &named) == 0 && claimed.st_dev == named.st_dev &&
        claimed.st_ino == named.st_ino)
        unlink(source->options.text);
}

void source_release(struct source *source, bool undo)
{
    if (!source->kind)
        return;
    if (undo && source->created)
        source_remove(source);
    if (source->kind->release)
        source->kind->release(source);
    if (source->fd >= 0)
        close(source->fd);
    free(source->identity);
    *source = (struct source){.fd = -1};
}
