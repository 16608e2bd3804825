/* Finding or making the file system on a device. docs/guide/devices.md has the rules. */
#pragma once

#include "blockdev/attachment.h"
#include "store/contents/contents.h"

struct filesystem_disk {
    const char *description;          /* for a sentence */
    const struct signature *contents; /* what it held when the server started */
    bool in_memory, read_only;
    bool is_new; /* a memory disk, or files that were just created */
};

/* Returns a lasting copy of the name, or NULL if that type cannot be made. */
const char *filesystem_find_type(const char *name);

/* Sets attachment->filesystem and ->options, ready to mount. */
int filesystem_prepare(struct attachment *attachment, const struct device_settings *settings,
                       const struct filesystem_disk *disk, struct failure *failure);

/* Once it is mounted: gives its top folder the owner and mode that were asked for. */
int filesystem_furnish(const struct device_settings *settings, const struct filesystem_disk *disk,
                       struct failure *failure);
