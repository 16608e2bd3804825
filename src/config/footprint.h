/* The most memory that a server may use, given its budget. docs/internals/architecture.md has the table. */
#pragma once

#include "config/settings.h"

/* The budget, its bookkeeping, and the buffers of the server and of each disk. */
uint64_t footprint_bytes(const struct settings *settings, uint64_t budget_bytes);

/* What the NBD clients of one disk may hold in buffers. Many disks with a small budget get less each. */
uint64_t footprint_client_bytes(const struct settings *settings, uint64_t budget_bytes);
