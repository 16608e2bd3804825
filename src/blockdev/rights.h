/* What the process that serves a block device needs to be allowed. */
#pragma once

#include "config/config.h"

bool rights_allow_devices(void);

/*
 * To free memory, the kernel may wait for writes to the device, so the server must never be the one made to wait, or
 * to die. Call it before any thread starts. Returns false if that is not allowed: it takes CAP_SYS_RESOURCE.
 */
bool rights_shield_from_reclaim(void);

/*
 * Does what can be done without that right, if a cgroup limits memory. There, a server that takes memory can be made to
 * wait for a dirty page of its own device, for ever. So the server's promise includes room for the page cache, of
 * which few pages may be dirty, and reclaim finds others first. And a cache, which would fill its budget anyway, takes
 * it now. The settings are finished, and have one disk.
 */
void rights_plan_without_shield(struct settings *settings, struct device_settings *device);
