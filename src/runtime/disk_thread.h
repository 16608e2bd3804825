/*
 * An open disk and its home thread, which opens its stores, polls it, and closes the stores when it ends.
 *
 * A first worker opens the stores and then the disk, and fails if it cannot. A successor has data to keep, and other
 * disks to serve, so it opens the disk on lazy stores, and tries to open the real ones until that works.
 */
#pragma once

#include "runtime/health_log.h"
#include "runtime/preload.h"
#include "runtime/resources.h"
#include "runtime/run_folder/run_folder.h"
#include "store/lazy/lazy.h"

#include <pthread.h>
#include <semaphore.h>
#include <time.h>

/* Between two tries to open a store. */
#define DISK_THREAD_REOPEN_PERIOD_NS (100 * MILLISECOND_NS)

struct disk_thread {
    /* The caller sets these and zeroes the rest. */
    const char *name;
    const struct resources *resources;
    struct budget *budget;
    health_callback *health_changed;   /* optional; see herald.h */
    struct disk_thread_shapes *shapes; /* a first worker fills them in for its successors; NULL if there will be none */

    /* Once it has started, any thread may use the disk and read the stores' descriptions. */
    struct disk *disk;
    struct store *stores[LAYOUT_MAX_MEMBERS];
    unsigned store_count;  /* the file of --spill counts */
    struct store *journal; /* NULL unless the disk writes to one */
    bool marked;           /* the stores say that they need it */
    struct preload preload;
    atomic_bool fenced; /* no earlier process has I/O at the stores; until then only memory serves */

    struct lazy_store *lazy_stores; /* a successor's, in the order of the shapes */
    unsigned lazy_count;
    uint64_t next_try_ns; /* to open and fence them */
    sem_t stores_tried;

    LIST_ENTRY(disk_thread) link;
    struct disk_name own_name;
    struct disk_host host;
    struct health_log health_log;
    struct loop *loop;
    struct loop_task poll_task, retire_task;
    struct loop_timer poll_timer;
    pthread_t thread;
    bool running, is_retiring;
    bool is_retired; /* the home thread's own */
};

/* Whatever it returns, end with home_halt and home_close. */
int disk_thread_start(struct disk_thread *disk_thread, struct failure *failure);

/* Waits until the thread has tried once to open the stores, at most until the deadline, on CLOCK_REALTIME. */
void disk_thread_await_stores(struct disk_thread *disk_thread, const struct timespec *deadline);

/* From any thread: the oldest trouble of a store or journal that cannot be opened or fenced. */
struct store_trouble disk_thread_trouble(const struct disk_thread *disk_thread);

/* From any thread: whether a store or the journal is failing now. */
bool disk_thread_is_failing(const struct disk_thread *disk_thread);

/* Asks the thread to retire the disk (disk_retire) and end. home_halt then only waits for that. */
void disk_thread_retire(struct disk_thread *disk_thread);

/* Returns false if a store has not closed by the deadline, on CLOCK_REALTIME; the home must then stay allocated. */
bool disk_thread_halt(struct disk_thread *disk_thread, const struct timespec *deadline);

void disk_thread_close(struct disk_thread *disk_thread);
