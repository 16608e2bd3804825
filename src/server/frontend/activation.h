/* Listening sockets that were handed over by systemd, or by a client that started the server, as nbdcopy does. */
#pragma once

#include "runtime/run_folder/run_folder.h"

/*
 * Returns how many listeners it filled in, 0 without LISTEN_FDS, or a negative errno. Closing them removes no file.
 * `exposed` lets them reach beyond loopback.
 */
int activation_take(struct listener *listeners, unsigned room, bool exposed, struct failure *failure);
