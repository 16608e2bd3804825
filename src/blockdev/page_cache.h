/*
 * The kernel's page cache above a device, as the device is taken away. Neither an unmount nor a last close reports a
 * failed write-back, so a stop has to ask.
 *
 * Such an error is no reason to keep the device: the kernel has dropped the data, and reports that only once. So it
 * does not fail a step. It goes into a `loss`, whose text starts empty, for the stop to report at its end.
 */
#pragma once

#include "base/base.h"

void page_cache_note_loss(struct failure *loss, const char *path, int code);

/* Writes the dirty pages of the device and of its partitions down to the disk, with no flush. */
void page_cache_write_out(const char *device, struct failure *loss);

/* A loop device keeps an earlier user's write-back error, and would report it to the next program that asks. */
void page_cache_forget_errors(int device_fd);
