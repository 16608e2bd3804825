/* Choosing a server's budget, and cutting it into pools. docs/reference/config.md explains the result. */
#pragma once

#include "config/settings.h"

/* Fills in the server's memory_bytes, and each disk's `share`. */
int settings_plan_budget(struct settings *settings, struct failure *failure);
