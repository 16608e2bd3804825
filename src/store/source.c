#include "store/source.h"

#include "base/base.h"
#include "store/file/file.h"
#include "store/nbd/nbd.h"
#include "store/rbd/rbd.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct source_kind *kind_of(const char *text)
{
    static const struct source_kind *const remote_kinds[] = {&nbd_store_kind, &rbd_store_kind};
    for (size_t i = 0; i < COUNT_OF(remote_kinds); i++)
        if (remote_kinds[i]->recognises(text))
            return remote_kinds[i];
    return &file_store_kind;
}

bool source_is_path(const char *text)
{
    return kind_of(text) == &file_store_kind;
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
