/*
 * Writes, sends and reads a hand-over.
 *
 * It travels in a socket pair. The first packet is a struct opening, with a memfd that holds the items: each is a
 * struct item_head, its key and its value. The descriptors follow in packets of their own, and an item names one by its
 * place among them, from 1. Both sides are on one machine, so numbers are in its byte order.
 */
#include "base/base.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum { HANDOVER_FORMAT = 1, KEY_BYTES = 128, MOST_ITEMS = 1 << 20, MOST_VALUE_BYTES = 1 << 20 };

struct opening {
    uint32_t format, item_count, fd_count;
};

struct item_head {
    uint32_t key_bytes, value_bytes;
};

struct item {
    char key[KEY_BYTES];
    char *value;
    size_t value_bytes;
    bool is_read;
};

struct handover {
    bool is_reading;
    int error;
    struct failure failure;
    char group[KEY_BYTES]; /* the names of the open groups, each followed by a slash */

    struct item *items;
    size_t item_count, next_item;
    int *fds; /* a writer's stay its caller's; a reader leaves -1 in the place of each that it hands out */
    size_t fd_count;
};

struct handover *handover_create(void)
{
    return calloc(1, sizeof(struct handover));
}

void handover_free(struct handover *handover)
{
    if (!handover)
        return;
    for (size_t i = 0; i < handover->item_count; i++)
        free(handover->items[i].value);
    for (size_t i = 0; handover->is_reading && i < handover->fd_count; i++)
        if (handover->fds[i] >= 0)
            close(handover->fds[i]);
    free(handover->items);
    free(handover->fds);
    free(handover);
}

bool handover_is_reading(const struct handover *handover)
{
    return handover->is_reading;
}

bool handover_has_failed(const struct handover *handover)
{
    return handover->error != 0;
}

void handover_fail(struct handover *handover, const char *cause)
{
    if (!handover->error)
        handover->error = fail(&handover->failure, EPROTO, "%s", cause);
}

static void fail_at_key(struct handover *handover, const char *key, const char *cause)
{
    struct failure failure;
    fail(&failure, EPROTO, "the hand-over's \"%s%s\" %s", handover->group, key, cause);
    handover_fail(handover, failure.text);
}

bool handover_has_fd(const struct handover *handover, int fd)
{
    for (size_t i = 0; i < handover->fd_count; i++)
        if (handover->fds[i] == fd)
            return true;
    return false;
}

/* ---- Items ---- */

void handover_enter(struct handover *handover, const char *format, ...)
{
    size_t length = strlen(handover->group);
    va_list arguments;
    va_start(arguments, format);
    length += (size_t)vsnprintf(handover->group + length, KEY_BYTES - length, format, arguments);
    va_end(arguments);
    ASSERT(length + 1 < KEY_BYTES);
    memcpy(handover->group + length, "/", sizeof "/");
}

void handover_leave(struct handover *handover)
{
    char *group = handover->group;
    ASSERT(*group);
    group[strlen(group) - 1] = '\0';
    char *slash = strrchr(group, '/');
    *(slash ? slash + 1 : group) = '\0';
}

static void name_item(const struct handover *handover, const char *key, struct item *item)
{
    int length = snprintf(item->key, sizeof item->key, "%s%s", handover->group, key);
    ASSERT(length < KEY_BYTES);
}

static void put(struct handover *handover, const char *key, const void *value, size_t bytes)
{
    struct item *items = reallocarray(handover->items, handover->item_count + 1, sizeof *items);
    char *copy = items ? malloc(MAX(bytes, 1)) : NULL;
    handover->items = items ? items : handover->items;
    if (!copy) {
        handover_fail(handover, "out of memory");
        return;
    }
    struct item *item = &items[handover->item_count++];
    *item = (struct item){.value = memcpy(copy, value, bytes), .value_bytes = bytes};
    name_item(handover, key, item);
}

/* Items are mostly read in the order in which they were written, so the search goes on from the last one found. */
static const struct item *get(struct handover *handover, const char *key)
{
    struct item wanted;
    name_item(handover, key, &wanted);
    for (size_t step = 0; !handover->error && step < handover->item_count; step++) {
        size_t index = (handover->next_item + step) % handover->item_count;
        if (strcmp(handover->items[index].key, wanted.key) == 0) {
            handover->next_item = index + 1;
            handover->items[index].is_read = true;
            return &handover->items[index];
        }
    }
    return NULL;
}

void handover_bytes(struct handover *handover, const char *key, void *value, size_t bytes)
{
    if (!handover->is_reading) {
        put(handover, key, value, bytes);
        return;
    }
    const struct item *item = get(handover, key);
    if (item && item->value_bytes != bytes)
        fail_at_key(handover, key, "has another size in this version");
    else if (item)
        memcpy(value, item->value, bytes);
}

void handover_text(struct handover *handover, const char *key, char **text)
{
    if (!handover->is_reading) {
        put(handover, key, *text ? *text : "", *text ? strlen(*text) + 1 : 0);
        return;
    }
    const struct item *item = get(handover, key);
    if (item && item->value_bytes && !(*text = strndup(item->value, item->value_bytes)))
        handover_fail(handover, "out of memory");
}

/* Returns the descriptor's place, from 1, or 0 for none. */
static uint32_t add_fd(struct handover *handover, int fd)
{
    if (fd < 0)
        return 0;
    int *fds = reallocarray(handover->fds, handover->fd_count + 1, sizeof *fds);
    if (!fds) {
        handover_fail(handover, "out of memory");
        return 0;
    }
    handover->fds = fds;
    fds[handover->fd_count++] = fd;
    return (uint32_t)handover->fd_count;
}

/* It travels with the others, but no key names it, so the reader closes it. */
void handover_leave_out_fd(struct handover *handover, int fd)
{
    ASSERT(!handover->is_reading);
    (void)add_fd(handover, fd);
}

void handover_fd(struct handover *handover, const char *key, int *fd)
{
    uint32_t place = handover->is_reading ? 0 : add_fd(handover, *fd);
    HANDOVER_VALUE(handover, key, place);
    if (!handover->is_reading)
        return;
    *fd = -1;
    if (place > handover->fd_count) {
        fail_at_key(handover, key, "names no descriptor");
    } else if (place) {
        *fd = handover->fds[place - 1];
        handover->fds[place - 1] = -1;
    }
}

void *handover_shared(struct handover *handover, const char *key, void *memory, size_t bytes)
{
    int fd = handover->is_reading ? -1 : shared_memory_fd(memory);
    handover_fd(handover, key, &fd);
    if (!handover->is_reading)
        return memory;
    memory = fd < 0 ? NULL : shared_memory_map(fd, bytes);
    if (!memory)
        fail_at_key(handover, key, "is missing, or has another size in this version");
    return memory;
}

void *handover_object(struct handover *handover, void *object, size_t bytes)
{
    if (handover->is_reading && !(object = calloc(1, bytes)))
        handover_fail(handover, "out of memory");
    return object;
}

int handover_finish(const struct handover *handover, struct failure *failure)
{
    if (handover->error) {
        *failure = handover->failure;
        return handover->error;
    }
    for (size_t index = 0; index < handover->item_count; index++) {
        const struct item *item = &handover->items[index];
        for (size_t at = 0; !item->is_read && at < item->value_bytes; at++)
            if (item->value[at])
                return fail(failure, EPROTO, "this version does not know the hand-over's \"%s\"", item->key);
    }
    return 0;
}

/* ---- Sending ---- */

/* Returns a memfd with the items, or a negative errno. */
static int write_items(const struct handover *handover)
{
    int fd = memfd_create("weir.handover", MFD_CLOEXEC);
    if (fd < 0)
        return -errno;
    for (size_t index = 0; index < handover->item_count; index++) {
        const struct item *item = &handover->items[index];
        struct item_head head = {(uint32_t)strlen(item->key), (uint32_t)item->value_bytes};
        const struct iovec parts[] = {
            {&head, sizeof head}, {(void *)item->key, head.key_bytes}, {item->value, head.value_bytes}};
        if (writev(fd, parts, COUNT_OF(parts)) != (ssize_t)(sizeof head + head.key_bytes + head.value_bytes)) {
            close(fd);
            return -ENOMEM;
        }
    }
    return fd;
}

static int send_packets(const struct handover *handover, int socket_fd)
{
    int items_fd = write_items(handover);
    if (items_fd < 0)
        return items_fd;
    const struct opening opening = {HANDOVER_FORMAT, (uint32_t)handover->item_count, (uint32_t)handover->fd_count};
    ssize_t sent = passing_send(socket_fd, &opening, sizeof opening, MSG_DONTWAIT, &items_fd, 1);
    close(items_fd);
    for (size_t at = 0; sent > 0 && at < handover->fd_count; at += PASSING_PACKET_FDS)
        sent = passing_send(socket_fd, "", 1, MSG_DONTWAIT, handover->fds + at,
                            (unsigned)MIN(PASSING_PACKET_FDS, handover->fd_count - at));
    return (int)MIN(sent, 0);
}

int handover_send(const struct handover *handover, struct failure *failure)
{
    ASSERT(!handover->is_reading);
    if (handover->error) {
        *failure = handover->failure;
        return handover->error;
    }
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail(failure, errno, "cannot make a socket for the hand-over: %s", strerror(errno));
    int error = send_packets(handover, ends[0]);
    close(ends[0]);
    if (!error)
        return ends[1];
    close(ends[1]);
    return fail(failure, -error, "cannot send the hand-over: %s", strerror(-error));
}

/* ---- Receiving ---- */

static bool read_item(struct item *item, FILE *file)
{
    struct item_head head;
    if (fread(&head, sizeof head, 1, file) != 1 || head.key_bytes >= KEY_BYTES || head.value_bytes > MOST_VALUE_BYTES)
        return false;
    item->value_bytes = head.value_bytes;
    item->value = malloc(MAX(head.value_bytes, 1));
    return item->value && fread(item->key, 1, head.key_bytes, file) == head.key_bytes &&
           fread(item->value, 1, head.value_bytes, file) == head.value_bytes;
}

/* Closes the descriptor. */
static bool read_items(struct handover *handover, int fd, uint32_t count)
{
    FILE *file = fdopen(fd, "r");
    if (!file) {
        close(fd);
        return false;
    }
    handover->items = count <= MOST_ITEMS ? calloc(count + 1, sizeof *handover->items) : NULL;
    bool is_whole = handover->items && fseek(file, 0, SEEK_SET) == 0;
    while (is_whole && handover->item_count < count)
        is_whole = read_item(&handover->items[handover->item_count++], file);
    (void)fclose(file);
    return is_whole;
}

static bool receive_fds(struct handover *handover, int socket_fd, uint32_t count)
{
    handover->fds = count <= MOST_ITEMS ? calloc(count + 1, sizeof *handover->fds) : NULL;
    while (handover->fds && handover->fd_count < count) {
        unsigned expected = (unsigned)MIN(PASSING_PACKET_FDS, count - handover->fd_count);
        unsigned got = passing_receive_many(socket_fd, handover->fds + handover->fd_count, expected);
        handover->fd_count += got;
        if (got != expected)
            return false;
    }
    return handover->fds != NULL;
}

static int receive_packets(struct handover *handover, int socket_fd, struct failure *failure)
{
    struct opening opening = {0};
    struct passed_fds fds = {0};
    ssize_t got = passing_receive(socket_fd, &opening, sizeof opening, MSG_DONTWAIT, &fds);
    bool is_known = got == sizeof opening && opening.format == HANDOVER_FORMAT;
    bool is_whole = is_known && fds.count == 1 && read_items(handover, passing_take(&fds, 0), opening.item_count) &&
                    receive_fds(handover, socket_fd, opening.fd_count);
    passing_close(&fds);
    if (got > 0 && !is_known)
        return fail(failure, EPROTO, "the hand-over has format %u, and this version knows only format %d",
                    opening.format, HANDOVER_FORMAT);
    return is_whole ? 0 : fail(failure, EIO, "the hand-over did not arrive whole; check the limit on open files");
}

int handover_receive(int socket_fd, struct handover **result, struct failure *failure)
{
    struct handover *handover = handover_create();
    int error = handover ? 0 : fail_out_of_memory(failure);
    if (handover) {
        handover->is_reading = true;
        error = receive_packets(handover, socket_fd, failure);
    }
    close(socket_fd);
    if (error)
        handover_free(handover);
    *result = error ? NULL : handover;
    return error;
}
