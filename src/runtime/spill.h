/* The store of a memory disk with --spill: a sparse file with no name, which ends with its last descriptor. */
#pragma once

#include "base/base.h"
#include "config/config.h"

/* Returns a descriptor for spill_open, or a negative errno. */
int spill_create(const struct disk_settings *settings, struct failure *failure);

int spill_open(const struct disk_settings *settings, int fd, struct loop *loop, struct store **store,
               struct failure *failure);

/* Returns true, with a warning, if the file may not do what its user hopes. */
bool spill_is_doubtful(const struct disk_settings *settings, int fd, struct failure *warning);
