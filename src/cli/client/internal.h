/* What the files of the client module share. */
#pragma once

#include "cli/client/client.h"

/* client.c */

/*
 * A request is sent again if the worker died before it replied, which is safe for every request. The bound is for a
 * request that kills every worker.
 */
enum { MAX_ATTEMPTS = 10 };

struct client {
    struct run_folder folder;
    struct disk_name name;
    int watch_fd;   /* from name_watch: it shows when this disk's server lets go of the name */
    int timeout_ms; /* for an answer that should come at once */
};

/* For a request that is answered at once: it gives up after client->timeout_ms. It releases the request. */
int client_ask(const struct client *client, json_t *request, json_t **reply, struct failure *failure);

/* The same for a command that comes with a descriptor, which stays the caller's. It is sent only once. */
int client_pass(const struct client *client, const char *command, int passed_fd, struct failure *failure);

/* attached.c */

/* Returns false unless a running disk of that name has a block device now. */
bool attached_find_device_of(const struct run_folder *folder, const char *name, struct attached *found);

/* Returns -ENOENT, with the message for a name or path that stands for no running disk. */
int attached_refuse_unknown(const char *target, struct failure *failure);

/* Removes all that killed servers of that name have left: mounts, devices and files in the run folder. */
int attached_clear_up(const struct run_folder *folder, const char *name, bool force, struct failure *failure);

/* The same for a server of one disk that has been killed, but is stuck in the kernel and still holds its locks. */
int attached_evict(const struct run_folder *folder, const char *name, struct failure *failure);

/* Appends the statuses of the disks that are down to those of the running disks. */
void down_append(const struct run_folder *folder, json_t *statuses);

/* Returns the status of the disk that is down and has that name, device or mount point, or NULL. */
json_t *down_find(const struct run_folder *folder, const char *target);
