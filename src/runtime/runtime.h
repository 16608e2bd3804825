/*
 * Turns a disk's settings into a running disk: claims what holds its bytes, and gives it its threads.
 *
 * There are three objects, from the longest lived to the shortest:
 *
 *   resources    What holds one disk's bytes: its arena, and its claims on its stores and its journal. They are only
 *                descriptors and plain memory, so the keeper holds them, and each worker inherits them by fork.
 *   engine       One process's running disks, the pools of memory that they share, and the I/O threads on which
 *                frontends serve them.
 *   disk thread  One running disk, with the thread that opens its stores, polls it, and closes the stores again.
 */
#pragma once

#include "base/base.h"
#include "config/config.h"
#include "core/disk/disk.h"
#include "core/journal/journal.h"
#include "runtime/run_folder/run_folder.h"
#include "store/contents/contents.h"
#include "store/lazy/lazy.h"
#include "store/stack/stack.h"
#include "store/store.h"

/* ---- Settings ---- */

/*
 * Checks the settings (settings_check) and then, unless they are a rehearsal, plans their memory beside the other
 * servers of this run folder (settings_plan_memory). It returns what those return.
 */
int runtime_finish_settings(struct settings *settings, struct failure *failure);

/* Makes a sparse file with no name in the folder of --spill. Returns its descriptor or a negative errno. */
int runtime_create_spill_file(const char *folder, uint64_t size_bytes, struct failure *failure);

/*
 * Refuses to put a new image at a canonical path if a journal or a write log of the old one could be replayed on it.
 * `old` is the file that is there, or NULL.
 */
int runtime_check_replaceable(const char *path, const struct source *old, struct failure *failure);

/* Refuses, with -EINVAL, a block device of this size that could run out of RAM. The memory has been planned. */
int runtime_check_room(const struct disk_settings *settings, uint64_t size_bytes, struct failure *failure);

/* ---- Resources ---- */

struct resources;

/*
 * Claims the stores, replays their journal or their write log, and creates an arena for `budget_bytes` of data. It
 * leaves no thread running, so a fork may follow. The settings must outlive the resources.
 *
 * Returns -EBUSY if somebody else has a store, and -EINVAL if a store contradicts the settings. Whatever it returns,
 * end with resources_destroy. *result is NULL only after -ENOMEM.
 */
int resources_create(const struct disk_settings *settings, uint64_t budget_bytes, struct resources **result,
                     struct failure *failure);

/* NULL is allowed. `undo` also removes the files that resources_create made, for a start that failed. */
void resources_destroy(struct resources *resources, bool undo);

/* Writes the resources to a hand-over, or reads them. The settings are each side's own. */
void resources_hand_over(struct handover *handover, const struct disk_settings *settings, struct resources **result);

/* Notes that a worker has served from them. Any later worker serves from memory at once, and opens the stores later. */
void resources_set_inherited(struct resources *resources);
bool resources_are_inherited(const struct resources *resources);

const struct disk_settings *resources_settings(const struct resources *resources);
int resources_arena_fd(const struct resources *resources);

/* The logical sector to show to clients, from 512 to 4096 bytes. The disk itself accepts any alignment. */
uint32_t resources_sector_bytes(const struct resources *resources);

/* How many stores are claimed. If resources_create was refused a store, this is also the index of that store. */
unsigned resources_source_count(const struct resources *resources);
const struct source *resources_source(const struct resources *resources, unsigned index);

/* What the disk held at the start. It is examined only for a mount or to choose the sector, and is zeroed otherwise. */
const struct signature *resources_contents(const struct resources *resources);

/* Finds out the same of a partition of the disk's block device, once that is being served. It blocks. */
int runtime_find_contents(const char *path, const struct disk_settings *settings, struct signature *contents,
                          struct failure *failure);

/* What resources_create replayed, and whether that came from the write log and not from the journal. */
struct recovery_report resources_recovery_report(const struct resources *resources);
bool resources_replayed_write_log(const struct resources *resources);

/* Why the read cache starts empty or is not used; or NULL. */
const char *resources_read_cache_warning(const struct resources *resources);

/* Returns true, and fills in the warning, if the disk has a spill file that is in RAM or may run out of space. */
bool resources_spill_is_doubtful(const struct resources *resources, struct failure *warning);

/* ---- The engine ---- */

/*
 * One thread owns the engine, and makes all the calls of this section. New threads inherit its signal mask. The order:
 *
 *   engine_open; engine_open_disk for each disk; attach the frontends to the loops; engine_run;
 *   ... open and close single disks at any time ...
 *   engine_halt; destroy the frontends; engine_close.
 *
 * After a failure, go on from engine_halt.
 */
struct engine;
struct disk_thread;

struct engine_options {
    unsigned loop_count; /* I/O threads, at most MACHINE_MAX_CORES; 0 if no frontend needs one */
    bool logs_health;    /* write a line to standard error when a store starts or stops failing */
};

/* After a failure *result is NULL. */
int engine_open(const struct engine_options *options, struct engine **result, struct failure *failure);

/* The loops of the I/O threads. They stay the same for the engine's life, and any thread may ask for them. */
struct loop *const *engine_loops(const struct engine *engine);
unsigned engine_loop_count(const struct engine *engine);

/*
 * Opens a disk and starts its thread, before or after engine_run. The name is copied, and the resources must outlive
 * the disk. It waits for the stores to open, unless the resources are inherited. A failure leaves nothing behind.
 */
int engine_open_disk(struct engine *engine, const char *name, const struct resources *resources,
                     struct disk_thread **result, struct failure *failure);

/*
 * Frees all of a retired disk: its tables, threads and mappings, and its pool if no other disk is in it. Call it only
 * once disk_thread_has_ended, and once no frontend can use the disk any more. The resources stay the caller's.
 */
void engine_close_disk(struct engine *engine, struct disk_thread *thread);

/*
 * Changing a disk's live options and its share takes three steps. The first changes nothing. The second takes more
 * wired memory, if any is wanted. Then the caller changes the disk's settings, or leaves them, and the third step makes
 * the disk and its pool follow them.
 */
int disk_thread_check_settings(const struct disk_thread *thread, const struct disk_settings *wanted,
                               struct failure *failure);
int disk_thread_reserve(const struct disk_thread *thread, const struct disk_settings *wanted, struct failure *failure);
void engine_apply_settings(struct engine *engine, const struct disk_thread *thread);

/* Waits, for at most that long, until every disk has tried once to open its stores. */
void engine_await_stores(struct engine *engine, uint64_t timeout_ns);

/*
 * Starts the I/O threads. A pool keeps memory for each disk that the plan put in it; what it kept for disks that have
 * not been opened by now, because an earlier worker removed them, goes to the others.
 */
int engine_run(struct engine *engine, struct failure *failure);

/*
 * Ends every thread and closes the stores, without writing anything. Returns false if a store is still stuck in the
 * kernel after the timeout. Nothing may then be closed or destroyed, and only the end of the process clears up.
 * NULL is allowed.
 */
bool engine_halt(struct engine *engine, unsigned timeout_seconds);

/* Frees a halted engine and the disks that are still in it. NULL is allowed. */
void engine_close(struct engine *engine);

/* ---- A running disk ---- */

/*
 * The engine's owner removes a disk in three steps. disk_thread_retire asks the thread to retire the disk (see
 * disk_retire), close the stores and end. disk_thread_has_ended never blocks, and stays false while a store is stuck
 * in the kernel. engine_close_disk frees the rest.
 */
void disk_thread_retire(struct disk_thread *thread);
bool disk_thread_has_ended(struct disk_thread *thread);

/*
 * Any thread may make the calls below, until engine_close_disk. But a retired disk closes its stores, so after
 * disk_thread_retire do not use disk_thread_store, disk_thread_journal or disk_thread_is_failing.
 */
const char *disk_thread_name(const struct disk_thread *thread);
struct disk *disk_thread_disk(const struct disk_thread *thread);
const struct resources *disk_thread_resources(const struct disk_thread *thread);
const struct disk_settings *disk_thread_settings(const struct disk_thread *thread);

/* The stores are there to be described; only the disk submits to them. A spill file counts as a store. */
unsigned disk_thread_store_count(const struct disk_thread *thread);
const struct store *disk_thread_store(const struct disk_thread *thread, unsigned index);

/* NULL unless the disk writes to a journal. */
const struct store *disk_thread_journal(const struct disk_thread *thread);

/* Whether it is sure that no earlier process has I/O in flight at the stores. Until then, only memory serves. */
bool disk_thread_is_fenced(const struct disk_thread *thread);

/* The time between two tries to open a store, and so how old the answer of disk_thread_trouble may be. */
#define DISK_THREAD_REOPEN_PERIOD_NS STACK_REOPEN_PERIOD_NS

/* Of the stores and the journal that cannot be opened or fenced, the trouble that has lasted longest. */
struct store_trouble disk_thread_trouble(const struct disk_thread *thread);

/*
 * As disk_get_stats, but with what only the stores know: their permanent errors, and how each slow store is doing below
 * a write log. Returns how much data is durable in that log alone.
 */
uint64_t disk_thread_get_stats(const struct disk_thread *thread, struct disk_stats *stats);

/* NULL unless the disk compresses. */
const struct compress_gauge *disk_thread_gauge(const struct disk_thread *thread);

/* Whether the disk compresses, and would run out of RAM if it were filled with data that does not compress. */
bool disk_thread_may_fill(const struct disk_thread *thread);

/* Whether a store or the journal is failing now. */
bool disk_thread_is_failing(const struct disk_thread *thread);

/*
 * The engine's owner grows a disk in these steps, so that a death or a power cut after any of them does no harm:
 *
 * 1. disk_thread_check_growth refuses a disk that cannot have that size.
 * 2. disk_thread_begin_growth returns false if there is no store, or if that is large enough. Otherwise the store
 *    grows, durably, and disk_thread_growth_result is -EAGAIN until then. After a success, do this step again, since
 *    the result may be that of an earlier call.
 * 3. Every process that has the resources puts the size in their settings, and calls resources_follow_size.
 * 4. disk_thread_follow_size grows the disk. It fails only for want of memory. A new worker does this by itself.
 */
int disk_thread_check_growth(const struct disk_thread *thread, uint64_t size_bytes, struct failure *failure);
bool disk_thread_begin_growth(struct disk_thread *thread, uint64_t size_bytes);
int disk_thread_growth_result(const struct disk_thread *thread);
void resources_follow_size(struct resources *resources);
int disk_thread_follow_size(const struct disk_thread *thread, struct failure *failure);

/* How far --preload or --warm-start has come. */
struct load_progress {
    bool is_loading;
    uint64_t loaded_bytes, goal_bytes; /* once it has ended without an error, these are equal */
    int error;
};

struct loader_status {
    struct load_progress preload, warm_start;

    /* The rest is about the list of --warm-start. */
    const char *list_path;
    bool list_is_ignored; /* there was a list at the start, but it could not be used */
    uint64_t saved_bytes; /* of the pages in the list that this worker last saved */
    int save_error;       /* of the latest try */
};

struct loader_status disk_thread_loading(const struct disk_thread *thread);
