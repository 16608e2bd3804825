#include "blockdev/tuning.h"

#include "base/base.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define REQUEST_LIMIT "queue/max_sectors_kb"
#define WRITE_CACHE "queue/write_cache"
#define STRICT_LIMIT "bdi/strict_limit"

/* The kernel keeps bdi/max_bytes as this ratio, and only the ratio can be put back exactly. */
static const char *const changed[] = {REQUEST_LIMIT, STRICT_LIMIT, "bdi/max_ratio_fine"};
_Static_assert(COUNT_OF(changed) == COUNT_OF((struct tuning_state){0}.values), "each has a place");

static int open_attribute(const char *device, const char *name, int flags)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/sys/class/block/%s/%s", basename(device), name);
    return open(path, flags | O_CLOEXEC);
}

struct attribute tuning_read(const char *device, const char *name)
{
    struct attribute value = {0};
    int fd = open_attribute(device, name, O_RDONLY);
    if (fd >= 0) {
        (void)!read(fd, value.text, sizeof value.text - 1);
        close(fd);
    }
    return value;
}

static void write_attribute(const char *device, const char *name, const struct attribute *value)
{
    int fd = open_attribute(device, name, O_WRONLY);
    if (fd >= 0) {
        (void)!write(fd, value->text, strnlen(value->text, sizeof value->text));
        close(fd);
    }
}

static void write_number(const char *device, const char *name, uint64_t number)
{
    struct attribute value;
    (void)snprintf(value.text, sizeof value.text, "%" PRIu64, number);
    write_attribute(device, name, &value);
}

void tuning_apply(const char *device, const struct tuning_limits *limits)
{
    if (limits->request_bytes)
        write_number(device, REQUEST_LIMIT, limits->request_bytes / KIB);
    if (limits->queue_depth) {
        write_attribute(device, "queue/scheduler", &(struct attribute){"none"});
        write_number(device, "queue/nr_requests", limits->queue_depth);
    }
    if (limits->dirty_bytes) {
        write_number(device, "bdi/max_bytes", limits->dirty_bytes);
        write_number(device, STRICT_LIMIT, 1);
    }
}

bool tuning_pass_flushes(const char *device)
{
    write_attribute(device, WRITE_CACHE, &(struct attribute){"write back"});
    return strcmp(tuning_read(device, WRITE_CACHE).text, "write back\n") == 0;
}

struct tuning_state tuning_save(const char *device)
{
    struct tuning_state state;
    for (size_t i = 0; i < COUNT_OF(changed); i++)
        state.values[i] = tuning_read(device, changed[i]);
    return state;
}

void tuning_restore(const char *device, const struct tuning_state *state)
{
    for (size_t i = 0; i < COUNT_OF(changed); i++) {
        const struct attribute *value = &state->values[i];
        if (value->text[0] && strncmp(tuning_read(device, changed[i]).text, value->text, sizeof value->text) != 0)
            write_attribute(device, changed[i], value);
    }
}
