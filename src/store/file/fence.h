/* Tells when the I/O that an earlier process sent to a file or a device has ended. Private to the file store. */
#pragma once

#include "store/file/target.h"

/* A writer's claim locks the bytes before this one, and its fence may lock this one. No store is so long. */
#define FILE_FENCE_BYTE ((int64_t)1 << 62)

/* See `fence` in store.h. */
int file_fence_try(const struct file_target *target);
