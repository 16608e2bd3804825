/* Runs seeds, each in a process of its own, so that a crash or a hang in the engine still names its seed. */
#include "workload.h"

#include <ctype.h>
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_FAILURES = 10, SEED_CPU_SECONDS = 30, EXIT_USAGE = 2 };

static void failed(const char *text)
{
    printf("%s\n", text);
    _exit(EXIT_FAILURE);
}

static void add_tally(struct tally *total, const struct tally *tally)
{
    total->requests += tally->requests;
    total->request_errors += tally->request_errors;
    total->store_operations += tally->store_operations;
    total->store_errors += tally->store_errors;
    total->deaths += tally->deaths;
    total->rebuild_deaths += tally->rebuild_deaths;
    total->late_operations += tally->late_operations;
    total->power_cuts += tally->power_cuts;
}

static void simulate(uint64_t seed, bool tracing, struct tally *total)
{
    struct world world;
    struct settings settings;
    struct machine machine;
    world_init(&world, seed, failed);
    world.tracing = tracing;
    settings_choose(&settings, &world);
    machine_init(&machine, &world, &settings);
    workload_run(&machine);
    machine_destroy(&machine);
    add_tally(total, &world.tally);
}

static bool seed_passes(uint64_t seed, bool tracing, struct tally *total)
{
    pid_t child = fork();
    if (child < 0)
        err(EXIT_FAILURE, "cannot fork");
    if (!child) {
        setrlimit(RLIMIT_CPU, &(struct rlimit){SEED_CPU_SECONDS, SEED_CPU_SECONDS + 1});
        simulate(seed, tracing, total);
        exit(EXIT_SUCCESS);
    }
    int status;
    if (waitpid(child, &status, 0) < 0)
        err(EXIT_FAILURE, "cannot wait for seed %" PRIu64, seed);
    if (WIFSIGNALED(status))
        printf("%s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

static bool parse_number(const char *text, uint64_t *number)
{
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

int main(int argc, char **argv)
{
    bool tracing = argc > 1 && !strcmp(argv[1], "--trace");
    char **numbers = argv + 1 + tracing;
    int number_count = argc - 1 - tracing;
    uint64_t first, count = 1;
    if (number_count < 1 || number_count > 2 || !parse_number(numbers[0], &first) ||
        (number_count == 2 && !parse_number(numbers[1], &count))) {
        fprintf(stderr, "usage: %s [--trace] FIRST_SEED [COUNT]\n", argv[0]);
        return EXIT_USAGE;
    }
    setlinebuf(stdout);
    struct tally *total = mmap(NULL, sizeof *total, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (total == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map memory");

    uint64_t ran = 0, failures = 0;
    for (; ran < count && failures < MAX_FAILURES; ran++) {
        if (seed_passes(first + ran, tracing, total))
            continue;
        printf("  seed %" PRIu64 " failed; replay it with: %s --trace %" PRIu64 "\n", first + ran, argv[0],
               first + ran);
        failures++;
    }
    printf("%" PRIu64 " of %" PRIu64 " seeds passed: %" PRIu64 " requests (%" PRIu64 " failed), %" PRIu64
           " store operations (%" PRIu64 " failed, %" PRIu64 " landed late), %" PRIu64 " worker deaths (and %" PRIu64
           " in the rebuild), %" PRIu64 " power cuts\n",
           ran - failures, ran, total->requests, total->request_errors, total->store_operations, total->store_errors,
           total->late_operations, total->deaths, total->rebuild_deaths, total->power_cuts);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
