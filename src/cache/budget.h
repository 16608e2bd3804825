/* The memory that the disks of one server share. Safe to use from any thread. */
#pragma once

#include <stdint.h>

struct budget;

/*
 * `bytes` counts data; descriptors and indexes add under 2%. Each of the disk_count disks gets a floor that the others
 * cannot take, so `bytes` is at least DISK_MIN_MEMORY_BYTES for each. Returns NULL when out of memory.
 */
struct budget *budget_create(uint64_t bytes, unsigned disk_count);
void budget_destroy(struct budget *budget);
