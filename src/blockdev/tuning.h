/* A block device's attributes in sysfs. Where /sys cannot be written, as in many containers, they stay as they are. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct attribute {
    char text[128]; /* empty if it cannot be read */
};

struct attribute tuning_read(const char *device, const char *name);

/* 0 leaves one alone. */
struct tuning_limits {
    uint64_t request_bytes;
    unsigned queue_depth; /* of the driver's own queues, with no scheduler before them; it cannot be restored */
    uint64_t dirty_bytes; /* in the page cache above the device; it takes Linux 6.2 */
};

void tuning_apply(const char *device, const struct tuning_limits *limits);

/*
 * A loop device keeps "write through" from an earlier user, and the kernel then drops every flush. Returns whether
 * flushes will reach the device now. It is never put back, since the last flush comes as the device is detached.
 */
bool tuning_pass_flushes(const char *device);

/* What tuning_apply changes. A loop device would keep it for its next user. */
struct tuning_state {
    struct attribute values[3];
};

struct tuning_state tuning_save(const char *device);
void tuning_restore(const char *device, const struct tuning_state *state);
