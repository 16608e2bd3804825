/* Takes an export for one server. NBD has no locks, so this keeps out only other Weir servers on this machine. */
#include "store/nbd/nbd.h"

#include "base/base.h"
#include "store/nbd/internal.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <xxhash.h>

enum { HEXADECIMAL = 16 };

static bool is_nbd_uri(const char *text)
{
    size_t scheme_length = strspn(text, "abcdefghijklmnopqrstuvwxyz+");
    return strncmp(text, "nbd", strlen("nbd")) == 0 && strncmp(text + scheme_length, "://", strlen("://")) == 0;
}

/* Where the value of socket= begins, or NULL. */
static const char *find_socket(const char *uri)
{
    for (const char *at = strchr(uri, '?'); at; at = strpbrk(at + 1, "&;"))
        if (strncmp(at + 1, "socket=", strlen("socket=")) == 0)
            return at + 1 + strlen("socket=");
    return NULL;
}

static void decode_path(const char *value, char path[PATH_MAX])
{
    size_t length = 0;
    for (; *value && !strchr("&;#", *value) && length < PATH_MAX - 1; value++) {
        if (*value == '%' && isxdigit((unsigned char)value[1]) && isxdigit((unsigned char)value[2])) {
            path[length++] = (char)strtoul((char[]){value[1], value[2], '\0'}, NULL, HEXADECIMAL);
            value += 2;
        } else {
            path[length++] = *value;
        }
    }
    path[length] = '\0';
}

/* Returns the head, the first text encoded, the middle, and the second text encoded; or NULL. */
static char *compose(const char *head, int head_length, const char *first, const char *middle, const char *second)
{
    char *uri = NULL;
    size_t length;
    FILE *stream = open_memstream(&uri, &length);
    if (!stream)
        return NULL;
    (void)fprintf(stream, "%.*s", head_length, head);
    percent_encode(stream, first);
    (void)fputs(middle, stream);
    percent_encode(stream, second);
    if (fclose(stream) == 0)
        return uri;
    free(uri);
    return NULL;
}

/* A server in the background changes its folder, and must still find the socket when it reconnects. */
static char *make_socket_absolute(const char *uri)
{
    const char *value = find_socket(uri);
    char path[PATH_MAX];
    char folder[PATH_MAX + 1];
    if (value)
        decode_path(value, path);
    if (!value || path[0] == '/' || !getcwd(folder, PATH_MAX))
        return strdup(uri);
    memcpy(folder + strlen(folder), "/", sizeof "/");
    return compose(uri, (int)(value - uri), folder, value, "");
}

static char *identify(const char *uri, struct nbd_handle *handle)
{
    const char *value = find_socket(uri);
    if (!value)
        return nbd_get_uri(handle);
    char path[PATH_MAX];
    char real[PATH_MAX];
    decode_path(value, path);
    char *export = nbd_get_export_name(handle);
    if (!export)
        return NULL;
    char *identity = compose("nbd+unix:///", INT_MAX, export, "?socket=", realpath(path, real) ? real : path);
    free(export);
    return identity;
}

/*
 * The lock is a name in the abstract socket namespace, which the kernel frees when its holder ends. A read-only
 * server takes no lock, and only checks that nobody has it.
 */
static int lock_export(struct source *source, struct failure *failure)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "weir/store/%016" PRIx64,
                          XXH3_64bits(source->identity, strlen(source->identity)));
    socklen_t address_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    const char *name = source->options.text;

    source->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (source->fd < 0)
        return fail(failure, errno, "cannot lock %s: %s", name, strerror(errno));
    if (source->options.read_only) {
        if (connect(source->fd, (struct sockaddr *)&address, address_bytes) < 0)
            return errno == ECONNREFUSED ? 0 : fail(failure, errno, "cannot lock %s: %s", name, strerror(errno));
    } else if (bind(source->fd, (struct sockaddr *)&address, address_bytes) == 0) {
        return 0;
    } else if (errno != EADDRINUSE) {
        return fail(failure, errno, "cannot lock %s: %s", name, strerror(errno));
    }
    return fail(failure, EBUSY,
                "cannot open %s: it is in use by another disk; find that with \"weir list\" and stop it", name);
}

static const struct nbd_remote empty_remote = {.socket_fd = -1, .control_fd = -1, .supervisor_fd = -1};

int nbd_remote_create(struct source *source, struct failure *failure)
{
    struct nbd_remote *remote = malloc(sizeof *remote);
    if (!remote)
        return fail_out_of_memory(failure);
    *remote = empty_remote;
    int error = nbd_fence_create(&remote->fence);
    if (error) {
        free(remote);
        return fail(failure, -error, "cannot open %s: %s", source->options.text, strerror(-error));
    }
    source->state = remote;
    return 0;
}

void nbd_remote_destroy(struct source *source)
{
    struct nbd_remote *remote = source->state;
    if (!remote)
        return;
    nbd_fence_destroy(&remote->fence);
    const int fds[] = {remote->socket_fd, remote->control_fd, remote->supervisor_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    free(remote->uri);
    free(remote);
}

void nbd_remote_hand_over(struct handover *handover, struct source *source)
{
    struct nbd_remote *remote = source->state = handover_object(handover, source->state, sizeof *remote);
    if (!remote)
        return;
    if (handover_is_reading(handover))
        *remote = empty_remote;
    handover_text(handover, "uri", &remote->uri);
    HANDOVER_VALUE(handover, "shape", remote->shape);
    nbd_fence_hand_over(handover, &remote->fence);
    handover_fd(handover, "socket", &remote->socket_fd);
    handover_fd(handover, "control", &remote->control_fd);
    handover_fd(handover, "supervisor", &remote->supervisor_fd);
    HANDOVER_VALUE(handover, "needs name", remote->needs_name);
}

int nbd_remote_measure(struct source *source, struct nbd_link *link, struct failure *failure)
{
    struct nbd_remote *remote = source->state;
    int error = nbd_link_dial(link, source, -1, failure);
    if (error)
        return error;
    remote->shape = link->shape;
    source->size_bytes = link->shape.size_bytes;
    source->sector_bytes = link->shape.sector_bytes;
    /* A server that takes one client at a time must have let go of this one before the next comes. */
    (void)nbd_fence_keep(&remote->fence, link->handle);
    return 0;
}

static int claim_export(struct source *source, struct failure *failure)
{
    int error = nbd_remote_create(source, failure);
    if (error)
        return error;
    struct nbd_remote *remote = source->state;
    remote->uri = make_socket_absolute(source->options.text);
    if (!remote->uri)
        return fail_out_of_memory(failure);

    struct nbd_link link;
    error = nbd_remote_measure(source, &link, failure);
    if (error)
        return error;
    source->identity = identify(remote->uri, link.handle);
    nbd_link_close(&link);
    return source->identity ? lock_export(source, failure) : fail_out_of_memory(failure);
}

const struct source_kind nbd_store_kind = {
    .recognises = is_nbd_uri,
    .claim = claim_export,
    .open = nbd_store_open,
    .release = nbd_remote_destroy,
    .hand_over = nbd_remote_hand_over,
};
