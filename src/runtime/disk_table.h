/* What engine_add_held_disk still needs in order to build. Nothing calls that, and this file goes with it. */
#pragma once

#include "runtime/disk_thread.h"
#include "runtime/run_folder/run_folder.h"

#ifdef DISK_TABLE_IS_OPAQUE
struct disk_entry;
#else
struct disk_entry {
    struct name_claim claim;
    struct resources resources;
    struct disk_thread_shapes *shapes;
};
#endif
