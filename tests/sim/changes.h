/* What "weir set" does to a running machine: a new budget, a new pace, and a larger disk. Call these from an event. */
#pragma once

#include "machine.h"

/* The budget may be anything up to the one in the settings, for which the arenas were made. */
void change_budget(struct machine *machine, uint64_t budget_bytes);

/* Picks a budget in which the data of the memory disks fits, and changes to that. */
void change_budget_at_random(struct machine *machine);

/* Gives the disk another delay, cap on its rate, and timeout. */
void change_pace_at_random(struct host *host);

/*
 * Takes the next of the two steps of growing: first the store grows, and then the disk. So the worker may die, or the
 * power fail, between the two. It does nothing to a disk that cannot grow.
 */
void change_size_at_random(struct host *host);
