/* An open disk and its home thread, which opens its stores, polls it, and closes the stores when it ends. */
#pragma once

#include "engine/backing.h"
#include "engine/herald.h"
#include "engine/preload.h"

#include <pthread.h>
#include <time.h>

struct home {
    /* The caller sets these and zeroes the rest. */
    const char *name;
    const struct backing *backing;
    struct budget *budget;
    health_callback *health_changed; /* optional; see herald.h */

    /* Once it has started, any thread may use the disk and read the stores' descriptions. */
    struct disk *disk;
    struct store *stores[LAYOUT_MAX_MEMBERS];
    unsigned store_count;  /* the file of --spill counts */
    struct store *journal; /* NULL unless the disk writes to one */
    bool marked;           /* the stores say that they need it */
    struct preload preload;
    atomic_bool fenced; /* no earlier process has I/O at the stores; until then only memory serves */

    struct disk_host host;
    struct herald herald;
    struct loop *loop;
    struct loop_task poll_task, retire_task;
    struct loop_timer poll_timer;
    pthread_t thread;
    bool running, is_retiring;
    bool is_retired; /* the home thread's own */
};

/* Whatever it returns, end with home_halt and home_close. */
int home_start(struct home *home, struct failure *failure);

/* From any thread: whether a store or the journal is failing now. */
bool home_is_failing(const struct home *home);

/* Asks the thread to retire the disk (disk_retire) and end. home_halt then only waits for that. */
void home_retire(struct home *home);

/* Returns false if a store has not closed by the deadline, on CLOCK_REALTIME; the home must then stay allocated. */
bool home_halt(struct home *home, const struct timespec *deadline);

void home_close(struct home *home);
