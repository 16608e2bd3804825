#include "mapping.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct mapping mapping_find(int fd)
{
    struct mapping mapping = {.fd = fd};
    struct stat status;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps || fstat(fd, &status))
        abort();
    char line[512];
    while (fgets(line, sizeof line, maps)) {
        void *start, *end;
        char inode[32];
        if (!strstr(line, "/memfd:") || sscanf(line, "%p-%p %*s %*s %*s %31s", &start, &end, inode) != 3 ||
            strtoumax(inode, NULL, 10) != status.st_ino)
            continue;
        /* Advice about huge pages splits one mapping into several lines. */
        if (!mapping.start)
            mapping.start = start;
        mapping.length = (char *)end - mapping.start;
    }
    fclose(maps);
    return mapping;
}

off_t mapping_offset(const struct mapping *mapping, const void *address)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)mapping->start;
    return offset < mapping->length ? (off_t)offset : -1;
}
