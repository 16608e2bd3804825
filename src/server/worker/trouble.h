/* Telling people why a disk's data cannot reach its stores: one fails, or this worker has not been able to open it. */
#pragma once

#include "runtime/runtime.h"

#include <jansson.h>

/* After a sync failed with `error`: a clause that says why. */
struct failure trouble_explain_sync(const struct disk_thread *disk_thread, int error);

/* The same, as the whole message for a stop that is refused. */
struct failure trouble_explain_stop(const struct disk_thread *disk_thread, int error);

/* Amends a disk's status with the stores that are not open, of which the disk itself knows nothing. */
void trouble_describe(const struct disk_thread *disk_thread, json_t *status);
