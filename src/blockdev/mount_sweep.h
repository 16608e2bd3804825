/* Unmounting at shutdown, when the mounts that others made of a device must go too. */
#pragma once

/* Unmounts the device's file systems, those of its partitions, and all that is mounted inside them. Busy ones stay. */
void mount_sweep(const char *device);
