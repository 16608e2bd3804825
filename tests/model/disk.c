/*
 * A modelled disk, as an nbdkit plugin over an image file.
 *
 * Transfers queue for a fixed bandwidth, and idle time earns no burst. Each request then takes one latency, and
 * latencies overlap. A flush, a zero and a trim cost one latency. Under a limit on requests a second as well, even a
 * short transfer takes a whole turn.
 *
 * With a volatile cache, killing the server is a power cut. The fate of a write is drawn when it arrives: the image
 * gets all of it, none, or some of its sectors, while clients see a private copy that a flush writes to the image.
 */
#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <nbdkit-plugin.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { SECTOR_BYTES = 512, CHUNK_BYTES = 4096 };

enum fate { FATE_KEEP, FATE_DROP, FATE_TEAR, FATE_MIXED, FATE_NO_CACHE };

/* nbdkit gives a plugin no context of its own. */
static struct {
    const char *path, *switch_path;
    uint64_t bytes_per_second, requests_per_second, latency_us;
    enum fate fate;
    unsigned seed;

    int fd;
    uint64_t size_bytes;
    char *image, *view;
    bool *unflushed; /* by chunk */
    pthread_mutex_t lock;
    uint64_t busy_until_ns;
} disk = {.fate = FATE_NO_CACHE, .lock = PTHREAD_MUTEX_INITIALIZER};

static int parse_fate(const char *value)
{
    static const char *const names[] = {"keep", "drop", "tear", "mixed"};
    for (disk.fate = 0; disk.fate < COUNT_OF(names); disk.fate++)
        if (strcmp(value, names[disk.fate]) == 0)
            return 0;
    nbdkit_error("volatile must be keep, drop, tear or mixed");
    return -1;
}

static int model_config(const char *key, const char *value)
{
    if (strcmp(key, "rate") == 0)
        return nbdkit_parse_uint64_t(key, value, &disk.bytes_per_second);
    if (strcmp(key, "requests") == 0)
        return nbdkit_parse_uint64_t(key, value, &disk.requests_per_second);
    if (strcmp(key, "latency-us") == 0)
        return nbdkit_parse_uint64_t(key, value, &disk.latency_us);
    if (strcmp(key, "seed") == 0)
        return nbdkit_parse_unsigned(key, value, &disk.seed);
    if (strcmp(key, "volatile") == 0)
        return parse_fate(value);
    if (strcmp(key, "file") == 0) {
        disk.path = value;
    } else if (strcmp(key, "switch") == 0) {
        disk.switch_path = value;
    } else {
        nbdkit_error("%s is not a parameter", key);
        return -1;
    }
    return 0;
}

static int model_get_ready(void)
{
    disk.fd = open(disk.path ? disk.path : "", O_RDWR | O_CLOEXEC);
    disk.size_bytes = (uint64_t)lseek(disk.fd, 0, SEEK_END);
    disk.image = disk.view = mmap(NULL, disk.size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, disk.fd, 0);
    if (disk.fate != FATE_NO_CACHE)
        disk.view = mmap(NULL, disk.size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, disk.fd, 0);
    disk.unflushed = calloc(divide_up(disk.size_bytes, CHUNK_BYTES), sizeof *disk.unflushed);
    if (disk.image == MAP_FAILED || disk.view == MAP_FAILED || !disk.unflushed) {
        nbdkit_error("file must name an image that can be written and is not empty");
        return -1;
    }
    return prctl(PR_SET_TIMERSLACK, 1);
}

static void *model_open(int read_only)
{
    (void)read_only;
    return &disk;
}

static int64_t model_get_size(void *handle)
{
    (void)handle;
    return (int64_t)disk.size_bytes;
}

static void sleep_until(uint64_t due_ns)
{
    struct timespec due = {.tv_sec = (time_t)(due_ns / SECOND_NS), .tv_nsec = (long)(due_ns % SECOND_NS)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR)
        continue;
}

/* Returns when the request may be answered. The work is done meanwhile, so that it adds nothing. */
static uint64_t book(uint64_t bytes)
{
    uint64_t due_ns = clock_now_ns();
    if (bytes && disk.bytes_per_second) {
        uint64_t turn_ns = disk.requests_per_second ? SECOND_NS / disk.requests_per_second : 0;
        uint64_t busy_ns = MAX(turn_ns, bytes * SECOND_NS / disk.bytes_per_second);
        pthread_mutex_lock(&disk.lock);
        due_ns = disk.busy_until_ns = MAX(due_ns, disk.busy_until_ns) + busy_ns;
        pthread_mutex_unlock(&disk.lock);
    }
    return due_ns + disk.latency_us * MICROSECOND_NS;
}

/* The switch is a symbolic link, which changes at once: to "full", "failing" or "hung". */
static int obey_switch(bool changes)
{
    while (disk.switch_path) {
        char state[16] = "";
        if (readlink(disk.switch_path, state, sizeof state - 1) < 0 || (strcmp(state, "full") == 0 && !changes))
            break;
        if (strcmp(state, "hung") != 0) {
            nbdkit_set_error(strcmp(state, "full") == 0 ? ENOSPC : EIO);
            return -1;
        }
        if (nbdkit_nanosleep(0, 5 * MILLISECOND_NS) < 0)
            return -1;
    }
    return 0;
}

static void cache_change(uint64_t offset, uint64_t length)
{
    enum fate fate = disk.fate == FATE_MIXED ? (enum fate)(rand_r(&disk.seed) % FATE_MIXED) : disk.fate;
    for (uint64_t at = offset, next; at < offset + length; at = next) {
        next = MIN(round_down(at, SECTOR_BYTES) + SECTOR_BYTES, offset + length);
        disk.unflushed[at / CHUNK_BYTES] = true;
        if (fate == FATE_KEEP || (fate == FATE_TEAR && rand_r(&disk.seed) % 2))
            memcpy(disk.image + at, disk.view + at, next - at);
    }
}

/* Without data, writes zeroes. */
static int change(const void *data, uint32_t length, uint64_t offset)
{
    if (obey_switch(true) < 0)
        return -1;
    uint64_t due_ns = book(data ? length : 0);
    bool cached = disk.fate != FATE_NO_CACHE;
    if (cached)
        pthread_mutex_lock(&disk.lock);
    if (data)
        memcpy(disk.view + offset, data, length);
    else if (cached || fallocate(disk.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, length) < 0)
        memset(disk.view + offset, 0, length);
    if (cached) {
        cache_change(offset, length);
        pthread_mutex_unlock(&disk.lock);
    }
    sleep_until(due_ns);
    return 0;
}

static int model_pread(void *handle, void *data, uint32_t length, uint64_t offset, uint32_t flags)
{
    (void)handle, (void)flags;
    if (obey_switch(false) < 0)
        return -1;
    uint64_t due_ns = book(length);
    memcpy(data, disk.view + offset, length);
    sleep_until(due_ns);
    return 0;
}

static int model_pwrite(void *handle, const void *data, uint32_t length, uint64_t offset, uint32_t flags)
{
    (void)handle, (void)flags;
    return change(data, length, offset);
}

static int model_zero(void *handle, uint32_t length, uint64_t offset, uint32_t flags)
{
    (void)handle, (void)flags;
    return change(NULL, length, offset);
}

static void write_cache_out(void)
{
    pthread_mutex_lock(&disk.lock);
    for (uint64_t at = 0; at < disk.size_bytes; at += CHUNK_BYTES) {
        if (disk.unflushed[at / CHUNK_BYTES])
            memcpy(disk.image + at, disk.view + at, MIN(CHUNK_BYTES, disk.size_bytes - at));
        disk.unflushed[at / CHUNK_BYTES] = false;
    }
    pthread_mutex_unlock(&disk.lock);
}

static int model_flush(void *handle, uint32_t flags)
{
    (void)handle, (void)flags;
    if (obey_switch(true) < 0)
        return -1;
    uint64_t due_ns = book(0);
    if (disk.fate != FATE_NO_CACHE)
        write_cache_out();
    sleep_until(due_ns);
    return 0;
}

static struct nbdkit_plugin plugin = {
    .name = "model",
    .config = model_config,
    .config_help = "file=IMAGE [rate=BYTES_PER_SECOND] [latency-us=N] [volatile=keep|drop|tear|mixed] [seed=N] "
                   "[switch=LINK]",
    .get_ready = model_get_ready,
    .open = model_open,
    .get_size = model_get_size,
    .pread = model_pread,
    .pwrite = model_pwrite,
    .zero = model_zero,
    .trim = model_zero,
    .flush = model_flush,
};

NBDKIT_REGISTER_PLUGIN(plugin)
