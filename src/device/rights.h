/* What the process that serves a block device needs to be allowed. */
#pragma once

#include <stdbool.h>

bool rights_allow_devices(void);

/*
 * To free memory, the kernel may wait for writes to the device, so the server must never be the one made to wait, or
 * to die. Call it before any thread starts. Returns false if that is not allowed: it takes CAP_SYS_RESOURCE.
 */
bool rights_shield_from_reclaim(void);
