#pragma once

#include "base/base.h"

/*
 * Runs a system program to its end, with no shell and no input. It is sought on PATH and then in the sbin folders.
 * Returns -ENOENT if it is not installed. A failure's text has the start of what the program printed.
 */
int program_run(const char *const *words, struct failure *failure);
