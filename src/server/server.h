#pragma once

#include "engine/settings.h"

/*
 * Serves until it is stopped, and takes over the process's signals. The settings are finished. An error means that it
 * never began and has left nothing behind; -EINVAL is wrong usage.
 */
int server_run(const struct settings *settings, struct failure *failure);
