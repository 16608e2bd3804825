/* Connects to an export and learns its shape, either in a call that blocks or on a thread of its own. */
#include "base/base.h"
#include "store/file/file.h"
#include "store/nbd/internal.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define HANDSHAKE_NS (10 * SECOND_NS)
#define PAGE_BYTES (4 * KIB)
#define USUAL_PAYLOAD_BYTES (32 * MIB) /* what the protocol lets a client assume */

enum { SECTOR_BYTES = 512 };

static int explain(const char *name, struct failure *failure)
{
    int code = nbd_get_errno();
    const char *text = nbd_get_error() ? nbd_get_error() : "the server hung up";
    /* libnbd begins with the name of its function. */
    const char *colon = strstr(text, ": ");
    if (colon && strncmp(text, "nbd_", strlen("nbd_")) == 0)
        text = colon + 2;
    /* A missing socket or export would read as a missing file in status. */
    if (code == 0 || code == ENOENT)
        code = ECONNREFUSED;
    return fail(failure, code, "cannot connect to %s: %s; check the URI, and that its server is running", name, text);
}

static int negotiate(struct nbd_handle *handle, const char *name, int cancel_fd, struct failure *failure)
{
    uint64_t deadline_ns = clock_now_ns() + HANDSHAKE_NS;
    while (nbd_aio_is_connecting(handle)) {
        uint64_t now_ns = clock_now_ns();
        if (now_ns >= deadline_ns)
            return fail(failure, ETIMEDOUT, "cannot connect to %s: no answer in %s; check that its server is free",
                        name, units_format_duration(HANDSHAKE_NS).text);
        bool reading = nbd_aio_get_direction(handle) & LIBNBD_AIO_DIRECTION_READ;
        struct pollfd waits[] = {{nbd_aio_get_fd(handle), reading ? POLLIN : POLLOUT, 0}, {cancel_fd, POLLIN, 0}};
        (void)poll(waits, COUNT_OF(waits), (int)divide_up(deadline_ns - now_ns, MILLISECOND_NS));
        if (waits[1].revents)
            return fail(failure, ECANCELED, "cannot connect to %s: interrupted", name);
        if (waits[0].revents && (reading ? nbd_aio_notify_read(handle) : nbd_aio_notify_write(handle)) < 0)
            return explain(name, failure);
    }
    if (!nbd_aio_is_ready(handle))
        return fail(failure, ECONNRESET, "cannot connect to %s: the server hung up; check the export's name", name);
    return 0;
}

static int learn_shape(struct nbd_link *link, const struct source_options *options, struct failure *failure)
{
    struct nbd_handle *handle = link->handle;
    int64_t size = nbd_get_size(handle);
    uint64_t least = (uint64_t)MAX(nbd_get_block_size(handle, LIBNBD_SIZE_MINIMUM), 1);
    int64_t most = nbd_get_block_size(handle, LIBNBD_SIZE_MAXIMUM);
    uint64_t payload_bytes = USUAL_PAYLOAD_BYTES;
    if (most > 0)
        payload_bytes = MIN(round_down((uint64_t)most, PAGE_BYTES), payload_bytes);
    uint64_t max_io_bytes = MIN(payload_bytes, STORE_USUAL_MAX_IO_BYTES);
    if (PAGE_BYTES % least != 0 || max_io_bytes == 0)
        return fail(failure, EMEDIUMTYPE,
                    "cannot open %s: it takes no requests of 4 KiB; change its server's block sizes", options->text);
    if (size < (int64_t)least)
        return fail(failure, EMEDIUMTYPE, "cannot open %s: it is empty; give an export that has a size", options->text);

    link->shape = (struct nbd_shape){
        .size_bytes = round_down((uint64_t)size, least), /* no request can reach a last, partial block */
        .block_bytes = (uint32_t)MAX(least, SECTOR_BYTES),
        .max_io_bytes = (uint32_t)max_io_bytes,
        .sector_bytes = least >= SECTOR_BYTES ? (uint32_t)least : 0,
        .payload_bytes = (uint32_t)payload_bytes,
        .read_only = nbd_is_read_only(handle) == 1,
        .can_flush = nbd_can_flush(handle) == 1,
        .can_fua = nbd_can_fua(handle) == 1,
        .can_zero = nbd_can_zero(handle) == 1,
        .can_trim = nbd_can_trim(handle) == 1,
        .can_extents = nbd_can_meta_context(handle, LIBNBD_CONTEXT_BASE_ALLOCATION) == 1,
    };
    if (link->shape.read_only && !options->read_only)
        return fail(failure, EROFS, "cannot open %s: the export is read-only; add --read-only", options->text);
    return 0;
}

static int begin_connecting(struct nbd_handle *handle, const struct nbd_remote *remote)
{
    return remote->uri ? nbd_aio_connect_uri(handle, remote->uri)
                       : nbd_aio_connect_unix(handle, file_descriptor_path(remote->socket_fd).text);
}

int nbd_link_dial(struct nbd_link *link, const struct source *source, int cancel_fd, struct failure *failure)
{
    const struct nbd_remote *remote = source->state;
    const char *name = source->options.text;
    struct nbd_handle *handle = nbd_create();
    *link = (struct nbd_link){.handle = handle, .tracker = remote->fence.tracker, .part_bytes = NBD_MAX_PART_BYTES};

    int error;
    /* The URI is the user's own, so it may name their TLS keys. */
    if (!handle || nbd_set_uri_allow_local_file(handle, true) < 0 ||
        nbd_add_meta_context(handle, LIBNBD_CONTEXT_BASE_ALLOCATION) < 0 || begin_connecting(handle, remote) < 0)
        error = explain(name, failure);
    else
        error = negotiate(handle, name, cancel_fd, failure);
    if (!error)
        error = learn_shape(link, &source->options, failure);
    if (error)
        nbd_link_close(link);
    return error;
}

void nbd_link_close(struct nbd_link *link)
{
    if (!link->handle)
        return;
    if (nbd_aio_is_ready(link->handle) && nbd_aio_in_flight(link->handle) == 0)
        (void)nbd_aio_disconnect(link->handle, 0);
    nbd_close(link->handle);
    link->handle = NULL;
}

static bool can_replace(const struct nbd_shape *found, const struct nbd_shape *claimed, uint64_t least_bytes)
{
    return found->size_bytes >= least_bytes && found->block_bytes <= claimed->block_bytes &&
           found->max_io_bytes >= claimed->max_io_bytes;
}

static int attempt(struct nbd_dialer *dialer)
{
    const struct nbd_remote *remote = dialer->source->state;
    struct failure ignored;
    int error = nbd_fence_await(&remote->fence, dialer->cancel_fd);
    if (!error)
        error = nbd_link_dial(&dialer->link, dialer->source, dialer->cancel_fd, &ignored);
    if (error)
        return error;
    error = can_replace(&dialer->link.shape, &remote->shape, dialer->least_bytes)
                ? nbd_fence_keep(&remote->fence, dialer->link.handle)
                : -EMEDIUMTYPE;
    if (error)
        nbd_link_close(&dialer->link);
    return error;
}

static void *run_attempt(void *argument)
{
    struct nbd_dialer *dialer = argument;
    pthread_setname_np(pthread_self(), "weir-dial");
    dialer->error = attempt(dialer);
    loop_post(dialer->loop, &dialer->ended);
    return NULL;
}

int nbd_dialer_start(struct nbd_dialer *dialer)
{
    dialer->link.handle = NULL;
    dialer->cancel_fd = eventfd(0, EFD_CLOEXEC);
    if (dialer->cancel_fd < 0)
        return -errno;
    int error = -pthread_create(&dialer->thread, NULL, run_attempt, dialer);
    dialer->running = !error;
    if (error)
        close(dialer->cancel_fd);
    return error;
}

int nbd_dialer_finish(struct nbd_dialer *dialer, struct nbd_link *link)
{
    pthread_join(dialer->thread, NULL);
    close(dialer->cancel_fd);
    dialer->running = false;
    *link = dialer->link;
    return dialer->error;
}

void nbd_dialer_cancel(struct nbd_dialer *dialer)
{
    if (!dialer->running)
        return;
    (void)eventfd_write(dialer->cancel_fd, 1);
    struct nbd_link link;
    (void)nbd_dialer_finish(dialer, &link);
    nbd_link_close(&link);
    loop_cancel(dialer->loop, &dialer->ended);
}
