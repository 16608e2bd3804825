/*
 * Reading an arena through small mappings. The index and the descriptors grow with the disk's memory, so they are seen
 * through windows too, and a thread needs 3 MiB of address space whatever the disk.
 *
 * A thread has a set of windows to itself while it copies, so no window is ever moved while another thread reads it.
 */
#pragma once

#include "core/arena/arena.h"

enum {
    WINDOW_SETS = 16, /* threads beyond this many at once wait for a turn */
    WINDOWS_PER_KIND = 16,
};

struct window {
    char *address; /* NULL until it is first used */
    uint64_t at;   /* in the arena's file */
    uint64_t last_use;
};

struct window_set {
    _Alignas(64) pthread_mutex_t lock;
    struct reader_windows reach;
    int arena_fd;
    uint64_t uses;
    struct window tables[WINDOWS_PER_KIND], frames[WINDOWS_PER_KIND];
};

struct windows {
    struct window_set sets[WINDOW_SETS];
};

/* `windows` is zeroed. An ephemeral set has one window on the frames, and maps the pages of each copy in advance. */
void windows_open(struct windows *windows, int arena_fd, bool ephemeral);
void windows_close(struct windows *windows);

/* As reader_copy. */
size_t windows_copy(struct windows *windows, const struct arena *arena, uint64_t offset, size_t length, void *buffer,
                    struct frame_run *run);
