/* Mounting an attachment's device on its directory. The device must still be the attachment's own. */
#pragma once

#include "blockdev/attachment.h"

/* What a list of options comes to, where the last of ro and rw wins, and the last of discard and nodiscard. */
bool mounting_options_are_read_only(const char *options);
bool mounting_options_discard(const char *options);

int mounting_mount(const struct attachment *attachment, struct failure *failure);

/* The same, with options that follow the attachment's own, such as "remount"; NULL for none. */
int mounting_mount_with(const struct attachment *attachment, const char *last_options, struct failure *failure);

/*
 * Returns 1 if it unmounted, or 0 if the device was not mounted there. A mount that is in use is refused with -EBUSY;
 * with `force` it is taken out of sight instead, and ends with its last user. page_cache.h explains `loss`.
 */
int mounting_unmount(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);

/* Returns -EBUSY, and says where, if the device is mounted. */
int mounting_check_unused(const struct attachment *attachment, struct failure *failure);

bool mounting_is_at(const struct attachment *attachment, const char *real_path);

/* Writes down and flushes what the kernel caches for each layer of the disk (layers.h), and its file system. */
int mounting_sync(const char *device, struct failure *failure);
