#include "seed_runs.h"

#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

/* It is global so that a failed assertion in the layer can name its seed. */
static char replay_hint[200];

static void name_seed(int signal_number)
{
    (void)signal_number;
    (void)!write(STDERR_FILENO, replay_hint, strlen(replay_hint));
}

static void failed(const char *text)
{
    fprintf(stderr, "FAILED: %s\n%s", text, replay_hint);
    _exit(EXIT_FAILURE);
}

struct seed_runs seed_runs_begin(int argc, char **argv, bool has_mode)
{
    int first_word = 1 + has_mode;
    bool is_tracing = argc > first_word && strcmp(argv[first_word], "--trace") == 0;
    char **numbers = argv + first_word + is_tracing;
    if (!numbers[0]) {
        fprintf(stderr, "usage: %s [--trace] FIRST_SEED [COUNT]\n", argv[0]);
        _exit(EXIT_USAGE);
    }
    setlinebuf(stdout);
    signal(SIGABRT, name_seed);
    /* Memory that goes back to the kernel between seeds costs more than the seeds do. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 256 * MIB);
    return (struct seed_runs){
        .program = argv[0],
        .mode = has_mode ? argv[1] : "",
        .first = strtoull(numbers[0], NULL, 10),
        .count = numbers[1] ? strtoull(numbers[1], NULL, 10) : 1,
        .is_tracing = is_tracing,
    };
}

void seed_runs_init_world(const struct seed_runs *runs, struct world *world, uint64_t seed)
{
    snprintf(replay_hint, sizeof replay_hint, "  replay it with: %.100s %.20s --trace %" PRIu64 "\n", runs->program,
             runs->mode, seed);
    world_init(world, seed, failed);
    world->tracing = runs->is_tracing;
}
