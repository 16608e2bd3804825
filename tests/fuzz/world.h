/* A memory disk and a loop for the targets that fuzz a way in, all on one thread. */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"

struct world {
    struct disk_host host;
    struct budget *budget;
    int arena_fd;
    struct disk *disk;
    struct loop *loop;
};

void require(bool condition, const char *what);

void world_open(struct world *world, bool read_only);
void world_turn(struct world *world);
void world_close(struct world *world);
