/* What a device writes next. */
#pragma once

#include "core/writeback/pipeline.h"

/* Sends all that is due and that the device's window and rate allow. Returns when time alone will allow more. */
uint64_t flusher_run(struct device *device, uint64_t now_ns);

/* Hands the frames that page-out wants cleaned to the devices that have finished their sweep. */
void flusher_take_laundry(struct writeback *writeback);

/* cluster.c: sends the member's page with its unsent neighbours, up to write_bytes. Returns whether it did. */
bool flusher_send_cluster(struct device *device, uint64_t member_page, uint64_t write_bytes, uint64_t now_ns);

/* cluster.c: the frame that is waiting to be written to this page of the member, or NO_FRAME. */
uint32_t flusher_unsent_frame(const struct device *device, uint64_t member_page);
