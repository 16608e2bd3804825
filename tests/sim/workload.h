/* Random requests and faults, in proportions that the seed picks. */
#pragma once

#include "machine.h"

/* Runs a workload, then ends the faults and checks that the machine settles. */
void workload_run(struct machine *machine);
