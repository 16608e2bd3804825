/* Finds users of a store that take no file lock. Private to the file store; a user is -EBUSY. */
#pragma once

#include "store/file/file_inner.h"

#include <sys/stat.h>

/* Refuses a store that a loop device is using, unless both only read. */
int file_refuse_looped(const struct file_options *options, int fd, const struct stat *status, struct failure *failure);

/* Says who has a block device that could not be opened exclusively. */
int file_blame_holder(const struct file_options *options, dev_t device, struct failure *failure);
