#include "cli/bench/counters.h"

#include "base/base.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* Adds up the numbers that follow the label, on each line that has it. */
static uint64_t sum_after(const char *path, const char *label)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return COUNT_UNKNOWN;
    uint64_t sum = COUNT_UNKNOWN;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, file) > 0;) {
        char *end = strstr(line, label), *at;
        if (!end)
            continue;
        end += strlen(label);
        sum = sum == COUNT_UNKNOWN ? 0 : sum;
        do {
            at = end;
            sum += strtoull(at, &end, 10);
        } while (end != at);
    }
    free(line);
    (void)fclose(file);
    return sum;
}

static uint64_t switches_of(pid_t pid)
{
    char pattern[64];
    (void)snprintf(pattern, sizeof pattern, "/proc/%d/task/*/status", pid);
    glob_t threads;
    if (glob(pattern, GLOB_NOSORT, NULL, &threads) != 0)
        return COUNT_UNKNOWN;
    uint64_t sum = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        uint64_t switches = sum_after(threads.gl_pathv[i], "voluntary_ctxt_switches:"); /* and nonvoluntary */
        sum += switches == COUNT_UNKNOWN ? 0 : switches;
    }
    globfree(&threads);
    return sum;
}

static uint64_t faults_of(pid_t pid)
{
    /* The numbers are those of proc(5). The name, field 2, may itself hold spaces and brackets. */
    enum { AFTER_NAME = 3, MINOR_FAULTS = 10, MAJOR_FAULTS = 12 };
    char path[64], line[512];
    (void)snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return COUNT_UNKNOWN;
    const char *at = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    (void)fclose(file);
    uint64_t sum = 0;
    for (int field = AFTER_NAME; at && field <= MAJOR_FAULTS; field++) {
        at = strchr(at + 1, ' ');
        if (at && (field == MINOR_FAULTS || field == MAJOR_FAULTS))
            sum += strtoull(at, NULL, 10);
    }
    return at ? sum : COUNT_UNKNOWN;
}

static uint64_t cpu_ns_of(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) < 0)
        return COUNT_UNKNOWN;
    return clock_ns_of(used);
}

static void read_others(struct counters *counters, pid_t server_pid)
{
    counters->server =
        server_pid ? (struct process_counts){cpu_ns_of(server_pid), switches_of(server_pid), faults_of(server_pid)}
                   : (struct process_counts){COUNT_UNKNOWN, COUNT_UNKNOWN, COUNT_UNKNOWN};
    counters->machine_switches = sum_after("/proc/stat", "ctxt ");
    counters->machine_shootdowns = sum_after("/proc/interrupts", "TLB:"); /* only x86 has the line */
}

static void read_own(struct counters *counters)
{
    struct rusage usage = {0};
    (void)getrusage(RUSAGE_SELF, &usage);
    counters->client = (struct process_counts){cpu_ns_of(0), (uint64_t)(usage.ru_nvcsw + usage.ru_nivcsw),
                                               (uint64_t)(usage.ru_minflt + usage.ru_majflt)};
    counters->elapsed_ns = clock_now_ns();
}

void counters_start(struct counters *counters, pid_t server_pid)
{
    read_others(counters, server_pid);
    read_own(counters);
}

/* A sum goes backwards if a thread has ended, and taken its count with it. */
static uint64_t growth(uint64_t before, uint64_t after)
{
    return after == COUNT_UNKNOWN || before > after ? COUNT_UNKNOWN : after - before;
}

static struct process_counts process_growth(struct process_counts before, struct process_counts after)
{
    return (struct process_counts){growth(before.cpu_ns, after.cpu_ns), growth(before.switches, after.switches),
                                   growth(before.faults, after.faults)};
}

void counters_stop(struct counters *counters, pid_t server_pid)
{
    struct counters now;
    read_own(&now);
    read_others(&now, server_pid);
    *counters = (struct counters){
        .elapsed_ns = MAX(now.elapsed_ns - counters->elapsed_ns, 1),
        .client = process_growth(counters->client, now.client),
        .server = process_growth(counters->server, now.server),
        .machine_switches = growth(counters->machine_switches, now.machine_switches),
        .machine_shootdowns = growth(counters->machine_shootdowns, now.machine_shootdowns),
    };
}
