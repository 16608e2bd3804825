/* Printing the trials, of which there is one for each of the plan's subjects. */
#pragma once

#include "cli/bench/trial.h"

int results_print_table(const struct plan *plan, const struct trial *trials, struct failure *failure);
int results_print_json(const struct plan *plan, const struct trial *trials, struct failure *failure);
