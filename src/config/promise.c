/*
 * Lets servers under one memory limit learn how much the others have been promised.
 *
 * Each limit has a folder: a cgroup's own, or the run folder for the machine's RAM. A promise is a shared byte-range
 * lock on that folder, whose length is the amount. Taking one needs no right to write, anyone can measure it, and the
 * kernel drops it with its last descriptor, so a dead server's promise cannot linger. Servers take turns, by a flock
 * on the folder, so that reading the others' promises and adding one's own is a single step.
 */
#include "config/private.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* The folder's byte range is cut into slots, one for each promise. One locked byte stands for UNIT_BYTES of memory. */
#define SLOT_LENGTH (INT64_C(1) << 40)
#define UNIT_BYTES KIB
enum { MAX_SLOTS = 4096 };

/* A turn takes microseconds. One that lasts this long belongs to a stopped process, or to another program. */
#define TURN_TIMEOUT_NS (5 * SECOND_NS)

static void await_turn(int fd)
{
    uint64_t deadline_ns = clock_now_ns() + TURN_TIMEOUT_NS;
    while (flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK && clock_now_ns() < deadline_ns)
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND_NS}, NULL);
}

/* Returns the length of some lock in the range, or 0 if there is none. A length of 0 reaches to the end. */
static uint64_t find_lock(int fd, off_t start, off_t length)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? (uint64_t)lock.l_len : 0;
}

static void read_promises(struct promise_level *level)
{
    level->free_slot = MAX_SLOTS;
    unsigned slot = 0;
    for (; slot < MAX_SLOTS && find_lock(level->fd, slot * SLOT_LENGTH, 0); slot++) {
        uint64_t units = find_lock(level->fd, slot * SLOT_LENGTH, SLOT_LENGTH);
        level->others_bytes += MIN(units, SLOT_LENGTH) * UNIT_BYTES;
        if (units == 0)
            level->free_slot = MIN(level->free_slot, slot);
    }
    level->free_slot = MIN(level->free_slot, slot);
}

static void add_level(struct promise *promise, struct memory_limit limit, const char *folder)
{
    ASSERT(promise->level_count < COUNT_OF(promise->levels));
    struct promise_level *level = &promise->levels[promise->level_count++];
    *level = (struct promise_level){.limit = limit, .fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (level->fd < 0)
        return;
    await_turn(level->fd);
    read_promises(level);
}

static void add_cgroup(struct memory_limit limit, const char *folder, void *promise)
{
    if (((struct promise *)promise)->level_count < PROMISE_MAX_CGROUPS)
        add_level(promise, limit, folder);
}

/* Every server takes its turns in the same order, from the innermost cgroup outwards, so none can deadlock. */
struct promise *promise_survey(const char *ram_folder)
{
    struct promise *promise = calloc(1, sizeof *promise);
    if (!promise)
        return NULL;
    memory_limit_walk("/proc/self", add_cgroup, promise);
    add_level(promise, memory_limit_of_ram(), ram_folder ? ram_folder : "");
    return promise;
}

int promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure)
{
    for (struct promise_level *level = promise->levels; level < promise->levels + promise->level_count; level++) {
        if (level->fd < 0)
            continue;
        struct flock lock = {
            .l_type = F_RDLCK,
            .l_start = level->free_slot * SLOT_LENGTH,
            .l_len = (off_t)divide_up(level->limit.from_cgroup ? cgroup_bytes : ram_bytes, UNIT_BYTES),
        };
        if (lock.l_len > 0 && fcntl(level->fd, F_OFD_SETLK, &lock) < 0)
            return fail(failure, ENOMEM, "cannot record this server's part of %s: %s; try again", level->limit.source,
                        strerror(errno));
        (void)flock(level->fd, LOCK_UN);
    }
    return 0;
}

/* As for memory disks, it is half of what there is, and it is promised under cgroups but may overcommit RAM. */
int settings_promise_quota(const char *shared_folder, uint64_t *quota_bytes, struct passed_fds *promise_fds)
{
    struct promise *promise = promise_survey(shared_folder);
    if (!promise)
        return -ENOMEM;
    *quota_bytes = UINT64_MAX;
    for (unsigned i = 0; i < promise->level_count; i++)
        *quota_bytes = MIN(*quota_bytes, promise_left_bytes(&promise->levels[i]) / 2);
    int error = promise_make(promise, *quota_bytes, 0, &(struct failure){""});
    *promise_fds = (struct passed_fds){0};
    for (struct promise_level *level = promise->levels; level < promise->levels + promise->level_count; level++) {
        if (!error && level->limit.from_cgroup && level->fd >= 0 && promise_fds->count < PASSING_MAX_FDS) {
            promise_fds->all[promise_fds->count++] = level->fd;
            level->fd = -1;
        }
    }
    promise_close(promise);
    return error;
}

void settings_withdraw_promise(const struct settings *settings)
{
    const struct promise *promise = settings->promise;
    for (unsigned i = 0; promise && i < promise->level_count; i++)
        if (promise->levels[i].fd >= 0)
            (void)fcntl(promise->levels[i].fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
}

void promise_close(struct promise *promise)
{
    for (unsigned i = 0; promise && i < promise->level_count; i++)
        if (promise->levels[i].fd >= 0)
            close(promise->levels[i].fd);
    free(promise);
}
