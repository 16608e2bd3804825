/*
 * The disks that a server holds, each under an id that is never reused.
 *
 * An entry has what one disk needs in order to outlast a worker: its name, its resources and its control socket. These
 * are only descriptors and plain memory, so the keeper, which owns the table, may fork at any time. Each worker starts
 * with a copy of the table. From then on the two processes speak of a disk by its id, and share only its state.
 *
 * One thread of a process uses the table. An entry never moves, and lives until it is removed.
 */
#pragma once

#include "runtime/run_folder/run_folder.h"
#include "runtime/runtime.h"
#include "server/ipc/ipc.h"

struct disk_table;
struct disk_entry;

/* ---- Changing the table ---- */

/*
 * Makes a table with each disk of the settings, and the run folder if that is missing. The settings are finished. The
 * table takes all that they hold, and leaves them fit only for settings_free. Whatever it returns, end with
 * disk_table_destroy.
 */
int disk_table_create(struct settings *settings, struct disk_table **result, struct failure *failure);

/*
 * Takes all that the disk's settings hold, and claims its name, its resources and its control socket. The server is to
 * have disk_count disks. -EINVAL is wrong usage. After a failure the table may hold a part of the disk, for
 * disk_table_undo_add.
 */
int disk_table_add(struct disk_table *table, struct disk_settings *settings, unsigned disk_count,
                   struct failure *failure);

/* Removes a disk that has never served, and deletes the files that were created for it. */
void disk_table_undo_add(struct disk_table *table, struct disk_entry *entry);

/*
 * Takes the budget and the promise of `wanted`, and the live options of its disks. `ids` has the id of each of those,
 * or 0 for a new one, which is passed over.
 */
void disk_table_commit(struct disk_table *table, struct settings *wanted, const disk_id *ids);

/* Writes a line for each setting that disk_table_commit would change. The cause is such as "on command". */
void disk_table_log_change(const struct disk_table *table, const struct settings *wanted, const disk_id *ids,
                           const char *cause);

/* Frees the entry. Its control socket, its stores and, last of all, its name are free for others afterwards. */
void disk_table_remove(struct disk_table *table, struct disk_entry *entry);

/*
 * In a worker, for a disk that it has closed: frees this process's copy of the entry. The name and the stores stay
 * claimed until the keeper removes its own.
 */
void disk_table_forget(struct disk_table *table, struct disk_entry *entry);

/*
 * In a worker, for a disk that it cannot close because a store is stuck: closes the control socket and this process's
 * copy of the name, and keeps the resources.
 */
void disk_entry_close_name(struct disk_entry *entry);

/*
 * Removes every disk, and gives back the memory that was promised to the server. `undo` also deletes the files that
 * were created as stores, for a start that failed. NULL is allowed.
 */
void disk_table_destroy(struct disk_table *table, bool undo);

/* ---- Hand-overs ---- */

/* The table without its entries. */
void disk_table_hand_over(struct handover *handover, struct disk_table **result);

/* The entries whose ids are above that one. A reader adds them to its table. */
void disk_table_hand_over_entries(struct handover *handover, struct disk_table *table, disk_id last_known_id);

/* The arguments of disk_table_commit. A reader passes zeroed settings, and room for SETTINGS_MAX_DISKS ids. */
void disk_table_hand_over_change(struct handover *handover, struct settings *wanted, disk_id *ids);

/* ---- Reading the table ---- */

/* The server's settings as they are now. Their disks are those that this process knows to be serving. */
const struct settings *disk_table_settings(const struct disk_table *table);
const struct run_folder *disk_table_folder(const struct disk_table *table);
unsigned disk_table_count(const struct disk_table *table);
disk_id disk_table_last_id(const struct disk_table *table); /* the highest that was ever used */

/* These return NULL if there is no such disk. The order is that in which the disks were added. */
struct disk_entry *disk_table_find(const struct disk_table *table, disk_id id);
struct disk_entry *disk_table_first(const struct disk_table *table);
struct disk_entry *disk_table_next(const struct disk_entry *entry);

/* Declares `entry`. The body must not remove it. */
#define DISK_TABLE_FOREACH(entry, table) \
    for (struct disk_entry * (entry) = disk_table_first(table); (entry); (entry) = disk_table_next(entry))

/* How many disks are in DISK_SERVING. */
unsigned disk_table_count_serving(const struct disk_table *table);

/* What messages about the whole server call it: the name of the first disk that serves. The table is not empty. */
const char *disk_table_server_name(const struct disk_table *table);

/* ---- One disk ---- */

disk_id disk_entry_id(const struct disk_entry *entry);
const char *disk_entry_name(const struct disk_entry *entry);
const struct disk_settings *disk_entry_settings(const struct disk_entry *entry);
const struct resources *disk_entry_resources(const struct disk_entry *entry);

/* The size of a memory disk or of a single store. For a stripe, it is only what the settings say. */
uint64_t disk_entry_size_bytes(const struct disk_entry *entry);
int disk_entry_control_fd(const struct disk_entry *entry);

/* Writes the log's line for the disk's start. The cause completes "started ...". */
void disk_entry_log_start(const struct disk_entry *entry, const char *cause);

/* Logs what the start found: a journal that was replayed, a read cache that is cold, a doubtful spill folder. */
void disk_entry_log_findings(const struct disk_entry *entry);

/* In the keeper, once a worker has served the disk: see resources_set_inherited. */
void disk_entry_set_inherited(struct disk_entry *entry);

/*
 * How far the removal of one disk among several has come. The last disk ends with its server, and stays DISK_SERVING.
 *
 * The state is in shared memory, and is set before anybody is told that the disk has stopped. So whenever a worker
 * dies, no later worker opens that disk again.
 */
enum disk_state {
    DISK_SERVING,
    DISK_CLOSING, /* it has stopped, but the worker may still be using its stores and its frames */
    DISK_CLOSED,  /* nothing in the worker uses its frames */
    DISK_STUCK,   /* a store did not close, and the kernel may still be writing frames to it */
};

enum disk_state disk_entry_state(const struct disk_entry *entry);

/* A disk never returns to DISK_SERVING. */
void disk_entry_set_state(struct disk_entry *entry, enum disk_state state);
