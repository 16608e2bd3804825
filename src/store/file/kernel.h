/* What /proc and /sys know about files and devices. Private to the file store. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct descriptor_path {
    char text[32];
};

/* A path that opens the very file behind a descriptor, whatever has become of its name. */
struct descriptor_path file_descriptor_path(int fd);

/* Reads the attribute at the formatted path, less its last newline. */
__attribute__((format(printf, 3, 4))) bool file_read_attribute(char *value, size_t room, const char *format, ...);

/* Whether the file goes when its last descriptor closes. Asks no server, so it does not block. */
bool file_is_deleted(int fd);

/* The length of a regular file or a block device, or a negative errno. Asks no server, so it does not block. */
int64_t file_length(int fd, bool device);
