/* Shows the disks live on a terminal, with graphs, as the command `weir top`. */
#pragma once

#include "cli/arguments/arguments.h"

extern const struct command command_top;
