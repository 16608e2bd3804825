/* Who uses a block device, for a driver that would remove it from under them. */
#pragma once

#include "base/base.h"

/*
 * Returns a descriptor that keeps others from mounting it. Fails with -EBUSY if it or a partition is mounted or claimed
 * anywhere, or open in a process that /proc shows.
 */
int users_claim_device(const char *device, struct failure *failure);
