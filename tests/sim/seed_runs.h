/* What the programs that run one layer through many seeds share: their arguments, and naming the seed that fails. */
#pragma once

#include "world.h"

struct seed_runs {
    const char *program, *mode;
    uint64_t first, count;
    bool is_tracing;
};

/* Reads "[--trace] FIRST_SEED [COUNT]", or exits with the usage. With has_mode, a word of the caller's comes first. */
struct seed_runs seed_runs_begin(int argc, char **argv, bool has_mode);

/* Sets up the world of one seed. A failed check or assertion then says how to replay that seed. */
void seed_runs_init_world(const struct seed_runs *runs, struct world *world, uint64_t seed);
