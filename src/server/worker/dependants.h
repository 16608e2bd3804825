/*
 * The snapshots of one disk, and the dependants that hold them. It all belongs to the worker's first thread.
 *
 *   a link arrives --its wish--> waiting --the file systems are still--> holding a snapshot --they are thawed-->
 * granted
 *
 * A disk with no block device takes the last two steps at once. The keeper gets a link's descriptors just before the
 * grant. So a worker that dies earlier only closes the link, and the command asks again.
 */
#pragma once

#include "base/base.h"
#include "server/ipc/ipc.h"

#include <jansson.h>

struct served_disk;
struct dependants;

/* Takes on the links that earlier workers left with the keeper. Call it before any frontend serves the disk. */
int dependants_open(struct served_disk *served, struct descriptor_store *descriptors, struct dependants **result,
                    struct failure *failure);

/* Call it once the disk thread has ended. The snapshots stay true, since the disk changes no more. NULL is allowed. */
void dependants_close(struct dependants *all);

/* Takes the source's end of a new link. Returns a negative errno if the dependant is turned away. */
int dependants_admit(struct dependants *all, int socket_fd, struct failure *failure);

/* Returns -EBUSY, and names them, if the disk has dependants. `verb` is what cannot be done to it, such as "stop". */
int dependants_check_none(const struct dependants *all, const char *verb, struct failure *failure);

/* Their names. */
json_t *dependants_describe(const struct dependants *all);
