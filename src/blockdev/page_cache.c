#include "blockdev/page_cache.h"

#include "blockdev/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void page_cache_note_loss(struct failure *loss, const char *path, int code)
{
    fail(loss, EIO,
         "the kernel could not write all that it held for %s: %s; recent changes may be lost, so see dmesg and check "
         "the data",
         path, strerror(code));
}

/* Like fsync, this reports any write-back error that nobody has seen yet, even one from before the open. */
static int write_pages(int fd)
{
    unsigned steps = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    return sync_file_range(fd, 0, 0, steps) < 0 ? -errno : 0;
}

static void write_layer(const struct layer *layer, void *loss)
{
    int fd = layer_open(layer);
    if (fd < 0) {
        sync(); /* the only other way to reach its pages */
        return;
    }
    int error = write_pages(fd);
    close(fd);
    if (error)
        page_cache_note_loss(loss, layer->path, -error);
}

void page_cache_write_out(const char *device, struct failure *loss)
{
    if (layers_walk(device, write_layer, loss) < 0)
        sync();
}

void page_cache_forget_errors(int device_fd)
{
    (void)write_pages(device_fd);
}
