/* Measures disks in the style of bonnie and dd, as the command `weir bench`. */
#pragma once

#include "cli/arguments/arguments.h"

extern const struct command command_bench;
