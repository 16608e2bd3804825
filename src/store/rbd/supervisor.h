/* The process that keeps a client of the cluster running for one claimed image. */
#pragma once

#include "store/rbd/wire.h"

/* How long a client may take to let go of the image, once the door is shut. */
enum { RBD_FAREWELL_MS = 5000 };

/* For a child that has just been forked, with every signal blocked. It closes all descriptors but the door. */
_Noreturn void rbd_supervisor_run(struct rbd_remote *remote, int door_fd);
