/* Moves a client's windows over the arena, for reader_copy_through. */
#include "library/windows.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
    /* Larger windows are moved less often, and take more address space. Both are whole pages on any kernel. */
    FRAME_WINDOW_BYTES = 64 * KIB,
    TABLE_WINDOW_BYTES = 128 * KIB,
};

/*
 * Maps the window, over its old address if it has one. If that fails the old mapping may be gone, and another thread
 * may map something there, so the window forgets the address.
 */
static bool map_at(struct window *window, int fd, uint64_t at, size_t bytes, int flags)
{
    flags |= MAP_SHARED | (window->address ? MAP_FIXED : 0);
    void *address = mmap(window->address, bytes, PROT_READ, flags, fd, (off_t)at);
    window->address = address == MAP_FAILED ? NULL : address;
    window->at = at;
    return window->address;
}

static const void *map_by_lru(struct window_set *set, struct window *windows, size_t window_bytes, uint64_t at)
{
    uint64_t start = round_down(at, window_bytes);
    struct window *window = windows, *oldest = windows;
    for (; window < windows + WINDOWS_PER_KIND && !(window->address && window->at == start); window++)
        if (window->last_use < oldest->last_use)
            oldest = window;
    if (window == windows + WINDOWS_PER_KIND) {
        window = oldest;
        if (!map_at(window, set->arena_fd, start, window_bytes, 0))
            return NULL;
    }
    window->last_use = ++set->uses;
    return window->address + (at - start);
}

static const void *reach_table(struct reader_windows *reach, uint64_t at)
{
    struct window_set *set = CONTAINER_OF(reach, struct window_set, reach);
    return map_by_lru(set, set->tables, TABLE_WINDOW_BYTES, at);
}

static const void *map_frames_by_fault(struct reader_windows *reach, uint64_t at, size_t length)
{
    (void)length;
    struct window_set *set = CONTAINER_OF(reach, struct window_set, reach);
    return map_by_lru(set, set->frames, FRAME_WINDOW_BYTES, at);
}

/* Maps only the pages of this copy. Their neighbours may be holes, and mapping a hole in advance would allocate it. */
static const void *map_frames_in_advance(struct reader_windows *reach, uint64_t at, size_t length)
{
    struct window_set *set = CONTAINER_OF(reach, struct window_set, reach);
    struct window *window = &set->frames[0];
    uint64_t start = round_down(at, (uint64_t)getpagesize());
    if (!window->address && !map_at(window, set->arena_fd, start, FRAME_WINDOW_BYTES, 0))
        return NULL;
    if (!map_at(window, set->arena_fd, start, (size_t)(at + length - start), MAP_POPULATE))
        return NULL;
    return window->address + (at - start);
}

void windows_open(struct windows *windows, int arena_fd, bool ephemeral)
{
    for (struct window_set *set = windows->sets; set < windows->sets + WINDOW_SETS; set++) {
        pthread_mutex_init(&set->lock, NULL);
        set->arena_fd = arena_fd;
        set->reach = (struct reader_windows){
            .reach_table = reach_table,
            .reach_frames = ephemeral ? map_frames_in_advance : map_frames_by_fault,
            .span_frames = FRAME_WINDOW_BYTES / FRAME_BYTES,
        };
    }
}

void windows_close(struct windows *windows)
{
    for (struct window_set *set = windows->sets; set < windows->sets + WINDOW_SETS; set++) {
        for (unsigned at = 0; at < WINDOWS_PER_KIND; at++) {
            if (set->tables[at].address)
                munmap(set->tables[at].address, TABLE_WINDOW_BYTES);
            if (set->frames[at].address)
                munmap(set->frames[at].address, FRAME_WINDOW_BYTES);
        }
        pthread_mutex_destroy(&set->lock);
    }
}

/* Locks the lowest set that is free, so that only as many are ever mapped as there are threads reading at once. */
static struct window_set *take_set(struct windows *windows, uint64_t page)
{
    for (struct window_set *set = windows->sets; set < windows->sets + WINDOW_SETS; set++)
        if (pthread_mutex_trylock(&set->lock) == 0)
            return set;
    struct window_set *set = &windows->sets[page % WINDOW_SETS];
    pthread_mutex_lock(&set->lock);
    return set;
}

size_t windows_copy(struct windows *windows, const struct arena *arena, uint64_t offset, size_t length, void *buffer,
                    struct frame_run *run)
{
    struct window_set *set = take_set(windows, offset / FRAME_BYTES);
    size_t bytes = reader_copy_through(arena, &set->reach, offset, length, buffer, run);
    pthread_mutex_unlock(&set->lock);
    return bytes;
}
