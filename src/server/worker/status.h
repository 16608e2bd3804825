/* How a disk is doing. docs/reference/monitoring.md lists the keys. */
#pragma once

#include "server/worker/worker.h"

/* Returns NULL when out of memory. */
json_t *status_describe(const struct served_disk *served);

/* What is not yet durable, and how quickly the stores take it. */
struct backlog {
    uint64_t data_bytes, zeroing_bytes, bytes_per_second;
    uint64_t sync_ns; /* how long a sync should take, zeroes included; NEVER_NS if that is not known */
};

struct backlog status_backlog(const struct disk_thread *disk_thread);

/* After a sync failed with `error`: a clause that says how much is unwritten, to which store, and why. */
struct failure status_explain_unwritten(const struct disk_thread *disk_thread, int error);
