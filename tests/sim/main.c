/* Runs seeds in child processes, so that a crash or a hang in the core still names its seed. */
#include "deferred.h"
#include "snapshots.h"
#include "workload.h"

#include <ctype.h>
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_FAILURES = 10, MAX_JOBS = 1024, SEED_CPU_SECONDS = 30, EXIT_USAGE = 2 };

/* So many deferred seeds cut the power at every point many times over. */
enum { COVERING_SEEDS = 1000 };

/* So many seeds reach all that is counted of snapshots and of layers. */
enum { REACHING_SEEDS = 200 };

static const char *const kind_options[] = {
    [RUN_USUAL] = "", [RUN_DEFERRED] = " --deferred", [RUN_SNAPSHOTS] = " --snapshots", [RUN_STACKS] = " --stacks"};

struct job {
    pid_t pid;
    uint64_t seed; /* the one that it runs now */
    struct tally tally;
};

/* Shared with the children. */
struct run {
    bool tracing;
    enum run_kind kind;
    uint64_t first, count, job_count;
    _Atomic uint64_t taken, passed, failures;
    struct job jobs[MAX_JOBS];
};

static void failed(const char *text)
{
    printf("%s\n", text);
    _exit(EXIT_FAILURE);
}

static void add_tally(struct tally *total, const struct tally *tally)
{
    for (size_t i = 0; i < sizeof *total / sizeof(uint64_t); i++)
        ((uint64_t *)total)[i] += ((const uint64_t *)tally)[i];
}

static void simulate(const struct run *run, struct job *job)
{
    struct world world;
    struct settings settings;
    struct machine machine;
    world_init(&world, job->seed, failed);
    world.tracing = run->tracing;
    settings_choose(&settings, &world, run->kind);
    machine_init(&machine, &world, &settings);
    if (settings.has_snapshots)
        snapshots_begin(&machine);
    workload_run(&machine);
    if (settings.has_snapshots)
        snapshots_finish();
    machine_destroy(&machine);
    add_tally(&job->tally, &world.tally);
}

static void start_job(struct run *run, struct job *job)
{
    pid_t child = fork();
    if (child < 0)
        err(EXIT_FAILURE, "cannot fork");
    if (child) {
        job->pid = child;
        return;
    }
    for (uint64_t index; run->failures < MAX_FAILURES && (index = run->taken++) < run->count; run->passed++) {
        job->seed = run->first + index;
        setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = SEED_CPU_SECONDS}, NULL);
        simulate(run, job);
    }
    exit(EXIT_SUCCESS);
}

static void run_jobs(struct run *run, const char *program)
{
    for (uint64_t i = 0; i < run->job_count; i++)
        start_job(run, &run->jobs[i]);
    int status;
    for (pid_t child; (child = wait(&status)) > 0;) {
        struct job *job = run->jobs;
        while (job->pid != child)
            job++;
        job->pid = 0;
        if (!status)
            continue;
        if (WIFSIGNALED(status))
            printf("%s\n", strsignal(WTERMSIG(status)));
        printf("  seed %" PRIu64 " failed; replay it with: %s%s --trace %" PRIu64 "\n", job->seed, program,
               kind_options[run->kind], job->seed);
        if (++run->failures < MAX_FAILURES)
            start_job(run, job);
    }
}

/* Returns false if the run should have come to this, and never did. */
static bool report_count(uint64_t count, const char *what, bool is_due)
{
    printf("%10" PRIu64 " %s%s\n", count, what, count || !is_due ? "" : ": FAILED, there must be some");
    return count || !is_due;
}

static bool report_layers(const struct run *run, const struct tally *total)
{
    bool is_due = run->passed >= REACHING_SEEDS;
    bool is_covered = report_count(total->snapshots, "snapshots", is_due);
    is_covered &= report_count(total->snapshot_bytes, "bytes read from snapshots", is_due);
    is_covered &= report_count(total->snapshot_deaths, "worker deaths under a snapshot", is_due);
    is_covered &= report_count(total->snapshot_cuts, "power cuts under a snapshot", is_due);
    is_covered &= report_count(total->snapshot_spills, "spills of snapshots", is_due);
    is_covered &= report_count(total->full_snapshots, "snapshots that ran out of room", is_due);
    if (run->kind != RUN_STACKS)
        return is_covered;
    is_covered &= report_count(total->cache_hit_bytes, "bytes served by read caches", is_due);
    is_covered &= report_count(total->log_replays, "replays of write logs", is_due);
    is_covered &= report_count(total->failed_logs, "write logs that failed", is_due);
    is_covered &= report_count(total->resets, "resets of overlays", is_due);
    is_covered &= report_count(total->compressed_bytes, "bytes held compressed as a worker ended", is_due);
    is_covered &= report_count(total->spilled_record_bytes, "compressed bytes in spill files then",
                               run->passed >= COVERING_SEEDS);
    return is_covered;
}

/* Returns whether the runs reached all that they should. */
static bool report(const struct run *run)
{
    struct tally total = {0};
    for (uint64_t i = 0; i < run->job_count; i++)
        add_tally(&total, &run->jobs[i].tally);
    printf("%" PRIu64 " of %" PRIu64 " seeds passed: %" PRIu64 " requests (%" PRIu64 " failed), %" PRIu64
           " store operations (%" PRIu64 " failed, %" PRIu64 " landed late), %" PRIu64 " worker deaths (and %" PRIu64
           " in the rebuild), %" PRIu64 " power cuts, %" PRIu64 " journal replays\n",
           run->passed, run->passed + run->failures, total.requests, total.request_errors, total.store_operations,
           total.store_errors, total.late_operations, total.deaths, total.rebuild_deaths, total.power_cuts,
           total.replays);
    printf("%" PRIu64 " store operations waited on purpose, %" PRIu64
           " flushes ended in a log, and a log was full %" PRIu64 " times\n",
           total.pressed_operations, total.logged_flushes, total.full_logs);
    bool is_covered = run->kind == RUN_SNAPSHOTS || run->kind == RUN_STACKS ? report_layers(run, &total) : true;
    for (int point = 0; run->kind == RUN_DEFERRED && run->passed >= COVERING_SEEDS && point < CUT_POINT_COUNT;
         point++) {
        printf("%10" PRIu64 " cuts in %s%s\n", total.cuts[point], cut_point_names[point],
               total.cuts[point] ? "" : ": FAILED, there must be some");
        is_covered &= total.cuts[point] > 0;
    }
    return is_covered;
}

static bool parse_number(const char *text, uint64_t *number)
{
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

static bool parse_arguments(struct run *run, int argc, char **argv)
{
    static const struct option options[] = {
        {"trace", no_argument, NULL, 't'},
        {"deferred", no_argument, NULL, RUN_DEFERRED},
        {"snapshots", no_argument, NULL, RUN_SNAPSHOTS},
        {"stacks", no_argument, NULL, RUN_STACKS},
        {"jobs", required_argument, NULL, 'j'},
        {0},
    };
    run->count = run->job_count = 1;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        run->tracing |= option == 't';
        if (option <= RUN_STACKS)
            run->kind = (enum run_kind)option;
        if (option == '?' || (option == 'j' && !parse_number(optarg, &run->job_count)))
            return false;
    }
    run->job_count = clamp(run->job_count, 1, MAX_JOBS);
    int left = argc - optind;
    return (left == 1 || (left == 2 && parse_number(argv[optind + 1], &run->count))) &&
           parse_number(argv[optind], &run->first);
}

int main(int argc, char **argv)
{
    struct run *run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map memory");
    if (!parse_arguments(run, argc, argv)) {
        fprintf(stderr, "usage: %s [--deferred | --snapshots | --stacks] [--trace] [--jobs N] FIRST_SEED [COUNT]\n",
                argv[0]);
        return EXIT_USAGE;
    }
    setlinebuf(stdout);
    /* Giving memory back to the kernel and faulting it in again would take longer than the seeds do. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 256 * MIB);
    run_jobs(run, argv[0]);
    return report(run) && !run->failures ? EXIT_SUCCESS : EXIT_FAILURE;
}
