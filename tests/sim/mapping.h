/* Where the engine has mapped an arena, found from outside, so that the simulator need not know the arena's layout. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

struct mapping {
    int fd;
    char *start; /* the address of the file's first byte; NULL if it is not mapped */
    size_t length;
};

struct mapping mapping_find(int fd);

/* The file offset behind an address, or -1 for other memory. */
off_t mapping_offset(const struct mapping *mapping, const void *address);
