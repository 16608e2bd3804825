/*
 * Finds running disks and talks to them through their control sockets, on behalf of the commands.
 *
 * It also deals with servers that cannot answer: it reports a disk whose server was killed, clears up after it, and
 * ends a server that is stuck. Unless a call says otherwise, it returns 0 or a negative errno. The caller releases each
 * JSON value that it is given, with json_decref. docs/reference/monitoring.md describes a disk's status.
 */
#pragma once

#include "base/base.h"
#include "blockdev/blockdev.h"
#include "export/snapshot/snapshot.h"
#include "runtime/run_folder/run_folder.h"

#include <jansson.h>
#include <stdbool.h>

/* Talking to one disk */

struct client;

/*
 * The target is a disk's name or, if it has a slash in it, a mount point or a device. Returns -ENOENT if no such disk
 * is running. On success, end with client_close.
 */
int client_open(const char *target, struct client **client, struct failure *failure);
void client_close(struct client *client);

const char *client_name(const struct client *client);

/* Gives up with -ETIMEDOUT if the server does not answer within some seconds. */
int client_status(const struct client *client, json_t **status, struct failure *failure);

/* Sends a command such as "sync", and waits for its reply however long that takes. It shows progress on a terminal. */
int client_await(const struct client *client, const char *command, struct failure *failure);
int client_await_reply(const struct client *client, const char *command, json_t **reply, struct failure *failure);

/*
 * Takes a snapshot of the disk, which lasts until every process has closed the link. A mounted disk is frozen for it.
 * `spill_fd` is an empty file that stays the caller's, or is negative.
 */
int client_take_snapshot(const struct client *client, const struct snapshot_wish *wish, int spill_fd,
                         struct snapshot_link **link, struct failure *failure);

/* The same for a request with more than a command. It releases the request. */
int client_await_request(const struct client *client, json_t *request, json_t **reply, struct failure *failure);

/* Draws once how much the disk has left to write, if progress is wanted. */
void client_show_progress(const struct client *client, struct progress *progress);

/* Waits until the server has let go of the disk's name, and so of its stores and sockets. */
int client_await_release(const struct client *client, struct failure *failure);

/* Ends the disk and discards what it has not written. It may kill the server, but not one that has other disks. */
int client_force_stop(const struct client *client, struct failure *failure);

/*
 * Disks that may be down
 *
 * A disk is down if every process of its server was killed, and nobody has cleared up. Its status has `name`, `state`
 * and `trouble`, and the keys of a block device if one is left. If a new disk has taken the name, a device that is
 * left goes by its tag.
 */

/* These two take a target as client_open does, and also find a disk that is down. */
int client_status_of(const char *target, json_t **status, struct failure *failure);
int client_name_of(const char *target, char *name, size_t name_bytes, struct failure *failure);

/*
 * Gives an array with the status of every running disk, and then of those that are down. The status of a disk that does
 * not answer has only `name` and `state`. The timeout is for each disk.
 */
int client_survey(json_t **statuses, struct failure *failure);
int client_survey_within(int timeout_ms, json_t **statuses, struct failure *failure);

bool down_is(const json_t *status);

/* Returns -ENOENT, with the message for a command that needs the disk to be running. */
int down_refuse(const json_t *status, struct failure *failure);

/* Block devices and mounts */

struct attached {
    struct attachment record;
    bool abandoned; /* its server has gone */
};

/* Returns false unless the disk has a block device now. */
bool client_find_device(const struct client *client, struct attached *found);

bool attached_find_mounted(const struct run_folder *folder, const char *real_path, struct attached *found);

/* The path is the disk's device, or the folder on which it is or was mounted. */
bool attached_find_by_path(const struct run_folder *folder, const char *path, struct attached *found);

/*
 * Finds what `weir stop` is to stop. The target is a name, a tag, a directory or a device. Returns 1 with the name of a
 * running disk, or 0 if the target stood for what a killed server left, which has now been cleared up.
 */
int attached_resolve_stop(const char *target, bool force, struct disk_name *name, struct failure *failure);

/* Reading a status. A key that is missing, as from a server of another version, reads as 0 or "". */

/* The keys of `latency`. */
extern const char *const report_operations[3];

uint64_t report_count(const json_t *object, const char *key);
double report_seconds(const json_t *object, const char *key);
bool report_is(const json_t *object, const char *key);
const char *report_text(const json_t *object, const char *key);
struct units_text report_size(const json_t *object, const char *key);
struct units_text report_duration(const json_t *object, const char *key);

const char *report_uri(const json_t *status); /* the first of its URIs */
bool report_has_answered(const json_t *status);
bool report_has_stores(const json_t *status); /* the file of --spill counts */
bool report_is_durable(const json_t *status);

/* The percentage of the sum of these two counts that was hits. It is negative if nothing was read. */
double report_hit_percent(const json_t *status, const char *hit_key, const char *miss_key);
/* Whether the server counts recent reads. An older one does not, and also counts what it read ahead as hits. */
bool report_has_recent_reads(const json_t *status);
