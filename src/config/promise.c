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
#include <sys/stat.h>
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
    level->others_bytes = 0;
    unsigned slot = 0;
    for (; slot < MAX_SLOTS && find_lock(level->fd, slot * SLOT_LENGTH, 0); slot++) {
        uint64_t units = find_lock(level->fd, slot * SLOT_LENGTH, SLOT_LENGTH);
        level->others_bytes += MIN(units, SLOT_LENGTH) * UNIT_BYTES;
        if (units == 0)
            level->free_slot = MIN(level->free_slot, slot);
    }
    level->free_slot = MIN(level->free_slot, slot);
}

struct survey {
    struct promise *promise;
    const struct promise *current; /* or NULL */
};

static bool is_same_folder(int fd, int other_fd)
{
    struct stat one, other;
    return fstat(fd, &one) == 0 && fstat(other_fd, &other) == 0 && one.st_dev == other.st_dev &&
           one.st_ino == other.st_ino;
}

/* A lock belongs to an open folder, so only a copy of the current promise's descriptor can change that promise. */
static int open_folder(const struct survey *survey, const char *folder)
{
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (unsigned i = 0; survey->current && i < survey->current->level_count; i++)
        if (is_same_folder(fd, survey->current->levels[i].fd))
            return dup3(survey->current->levels[i].fd, fd, O_CLOEXEC);
    return fd;
}

static void begin_turn(struct promise_level *level)
{
    if (level->fd < 0)
        return;
    await_turn(level->fd);
    read_promises(level);
}

static void add_level(const struct survey *survey, struct memory_limit limit, const char *folder)
{
    struct promise *promise = survey->promise;
    ASSERT(promise->level_count < COUNT_OF(promise->levels));
    struct promise_level *level = &promise->levels[promise->level_count++];
    *level = (struct promise_level){.limit = limit, .fd = open_folder(survey, folder)};
    begin_turn(level);
}

static void add_cgroup(struct memory_limit limit, const char *folder, void *context)
{
    const struct survey *survey = context;
    if (survey->promise->level_count < PROMISE_MAX_CGROUPS)
        add_level(survey, limit, folder);
}

/* Every server takes its turns in the same order, from the innermost cgroup outwards, so none can deadlock. */
struct promise *promise_survey_again(const char *ram_folder, const struct promise *current)
{
    struct survey survey = {.promise = calloc(1, sizeof *survey.promise), .current = current};
    if (!survey.promise)
        return NULL;
    memory_limit_walk("/proc/self", add_cgroup, &survey);
    add_level(&survey, memory_limit_of_ram(), ram_folder ? ram_folder : "");
    return survey.promise;
}

struct promise *promise_survey(const char *ram_folder)
{
    return promise_survey_again(ram_folder, NULL);
}

static void unlock_range(int fd)
{
    (void)fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
}

int promise_make(struct promise *promise, uint64_t cgroup_bytes, uint64_t ram_bytes, struct failure *failure)
{
    promise->cgroup_bytes = cgroup_bytes;
    promise->ram_bytes = ram_bytes;
    for (struct promise_level *level = promise->levels; level < promise->levels + promise->level_count; level++) {
        if (level->fd < 0)
            continue;
        unlock_range(level->fd);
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
            unlock_range(promise->levels[i].fd);
}

void settings_end_turn(const struct settings *settings)
{
    const struct promise *promise = settings->promise;
    for (unsigned i = 0; promise && i < promise->level_count; i++)
        if (promise->levels[i].fd >= 0)
            (void)flock(promise->levels[i].fd, LOCK_UN);
}

void promise_restore(struct promise *promise)
{
    for (unsigned i = 0; i < promise->level_count; i++)
        begin_turn(&promise->levels[i]);
    (void)promise_make(promise, promise->cgroup_bytes, promise->ram_bytes, &(struct failure){""});
}

static void hand_over_levels(struct handover *handover, struct promise *promise)
{
    HANDOVER_VALUE(handover, "cgroup bytes", promise->cgroup_bytes);
    HANDOVER_VALUE(handover, "ram bytes", promise->ram_bytes);
    for (unsigned i = 0; i < promise->level_count; i++) {
        handover_enter(handover, "%u", i);
        HANDOVER_VALUE(handover, "is cgroup", promise->levels[i].limit.from_cgroup);
        handover_fd(handover, "folder", &promise->levels[i].fd);
        handover_leave(handover);
    }
}

void promise_hand_over(struct handover *handover, struct promise **promise)
{
    unsigned count = *promise ? (*promise)->level_count : 0;
    HANDOVER_VALUE(handover, "levels", count);
    *promise = count ? handover_object(handover, *promise, sizeof **promise) : NULL;
    if (!*promise)
        return;
    (*promise)->level_count = MIN(count, COUNT_OF((*promise)->levels));
    hand_over_levels(handover, *promise);
}

void promise_close(struct promise *promise)
{
    for (unsigned i = 0; promise && i < promise->level_count; i++)
        if (promise->levels[i].fd >= 0)
            close(promise->levels[i].fd);
    free(promise);
}
