/*
 * Runs the workloads, which are dd's and those of Tim Bray's bonnie, and reads the kernel's counters around each. A
 * thread keeps one request outstanding.
 */
#include "cli/bench/internal.h"

#include "base/base.h"

#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <pthread.h>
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

/* A server_pid of 0 leaves the server's counts unknown. The client's are read last, to leave this reading out. */
static void counters_start(struct counters *counters, pid_t server_pid)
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

/* Turns the counters into what was counted since counters_start. */
static void counters_stop(struct counters *counters, pid_t server_pid)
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

/* Reading the clock would cost a tenth as much as the quickest steps, so those are taken in batches. */
#define QUICK_STEP_NS (10 * MICROSECOND_NS)
enum { QUICK_BATCH = 64 };

enum { SEEKS_PER_UPDATE = 10, PAGE_ALIGNMENT = 4096 };

struct workload {
    _Alignas(PAGE_ALIGNMENT) unsigned char block[DD_BLOCK_BYTES];
    char stream_buffer[BONNIE_BLOCK_BYTES];
    const struct medium *medium;
    bool may_write;
    uint64_t span_bytes, block_bytes, offset, blocks;
    unsigned short seed[3];
    FILE *stream;
    int stream_error;
};

static int write_block(struct workload *workload)
{
    return workload->medium->write(workload->medium, workload->block, workload->block_bytes, workload->offset);
}

static int read_block(struct workload *workload)
{
    return workload->medium->read(workload->medium, workload->block, workload->block_bytes, workload->offset);
}

static int rewrite_block(struct workload *workload)
{
    int error = read_block(workload);
    workload->block[workload->blocks % workload->block_bytes]++;
    return error ? error : write_block(workload);
}

static int seek_block(struct workload *workload)
{
    uint64_t block_count = workload->span_bytes / workload->block_bytes;
    workload->offset = (uint64_t)(erand48(workload->seed) * (double)block_count) * workload->block_bytes;
    bool updates = workload->may_write && workload->blocks % SEEKS_PER_UPDATE == 0;
    return updates ? rewrite_block(workload) : read_block(workload);
}

/* A step fills or drains the stream's buffer exactly once, so these two move the step's block. */
static ssize_t stream_write(void *cookie, const char *buffer, size_t length)
{
    struct workload *workload = cookie;
    workload->stream_error = workload->medium->write(workload->medium, buffer, length, workload->offset);
    return workload->stream_error ? 0 : (ssize_t)length;
}

static ssize_t stream_read(void *cookie, char *buffer, size_t length)
{
    struct workload *workload = cookie;
    workload->stream_error = workload->medium->read(workload->medium, buffer, length, workload->offset);
    return workload->stream_error ? -1 : (ssize_t)length;
}

/* These use the unlocked calls, or only a subject with threads of its own would pay for stdio's lock. */
static int put_characters(struct workload *workload)
{
    FILE *stream = workload->stream;
    for (size_t i = 0; i < BONNIE_BLOCK_BYTES; i++)
        (void)putc_unlocked(workload->block[i], stream);
    (void)fflush(stream);
    return workload->stream_error;
}

static int get_characters(struct workload *workload)
{
    FILE *stream = workload->stream;
    for (size_t i = 0; i < BONNIE_BLOCK_BYTES; i++) {
        int character = getc_unlocked(stream);
        if (character == EOF)
            break;
        workload->block[i] = (unsigned char)character;
    }
    return workload->stream_error;
}

/* dd comes first, because only one phase can find the disk untouched. */
const struct phase phases[PHASE_COUNT] = {
    {"dd_write_first", "dd write, first", write_block, DD_BLOCK_BYTES, .writes = true, .is_first_pass = true},
    {"dd_write_later", "dd write, later", write_block, DD_BLOCK_BYTES, .writes = true},
    {"dd_read_first", "dd read, first", read_block, DD_BLOCK_BYTES, .is_first_pass = true},
    {"dd_read_later", "dd read, later", read_block, DD_BLOCK_BYTES, .writes = false},
    {"dd_two_readers", "dd, two readers", read_block, DD_BLOCK_BYTES, .has_partner = true},
    {"char_output", "char output", put_characters, BONNIE_BLOCK_BYTES, .writes = true},
    {"block_output", "block output", write_block, BONNIE_BLOCK_BYTES, .writes = true},
    {"rewrite", "rewrite", rewrite_block, BONNIE_BLOCK_BYTES, .writes = true},
    {"char_input", "char input", get_characters, BONNIE_BLOCK_BYTES, .writes = false},
    {"block_input", "block input", read_block, BONNIE_BLOCK_BYTES, .writes = false},
    {"random_seeks", "random seeks", seek_block, BONNIE_BLOCK_BYTES, .writes = false},
};

static int take_steps(struct workload *workload, const struct phase *phase, uint64_t limit_ns)
{
    uint64_t start_ns = clock_now_ns();
    for (uint64_t next_look = 1;;) {
        int error = phase->step(workload);
        if (error)
            return error;
        workload->blocks++;
        workload->offset += phase->block_bytes;
        if (workload->offset == workload->span_bytes) {
            if (phase->is_first_pass)
                return 0;
            workload->offset = 0;
        }
        if (workload->blocks < next_look)
            continue;
        uint64_t elapsed_ns = clock_now_ns() - start_ns;
        if (elapsed_ns >= limit_ns)
            return 0;
        next_look += elapsed_ns / workload->blocks < QUICK_STEP_NS ? QUICK_BATCH : 1;
    }
}

struct partner {
    struct workload workload;
    const struct phase *phase;
    uint64_t limit_ns;
    int error;
};

static void *run_partner(void *argument)
{
    struct partner *partner = argument;
    partner->error = take_steps(&partner->workload, partner->phase, partner->limit_ns);
    return NULL;
}

/* The partner starts half way, so that neither finds the other's data in the CPU's cache. */
static int take_steps_in_pair(struct workload *workload, const struct phase *phase, uint64_t limit_ns)
{
    struct partner partner = {*workload, phase, limit_ns, 0};
    partner.workload.offset = round_down(workload->span_bytes / 2, phase->block_bytes);
    pthread_t thread;
    int error = -pthread_create(&thread, NULL, run_partner, &partner);
    if (error)
        return error;
    error = take_steps(workload, phase, limit_ns);
    pthread_join(thread, NULL);
    workload->blocks += partner.workload.blocks;
    if (!error)
        workload->offset = partner.workload.offset;
    return error ? error : partner.error;
}

static int run_phase(struct workload *workload, const struct phase *phase, uint64_t limit_ns, pid_t server_pid,
                     struct row *row)
{
    workload->block_bytes = phase->block_bytes;
    workload->offset = workload->blocks = 0;
    /* The data is random, because a target that leaves zeroes out would look faster than it is. */
    for (size_t i = 0; i < sizeof workload->block; i++)
        workload->block[i] = (unsigned char)nrand48(workload->seed);
    workload->stream = fopencookie(workload, phase->writes ? "w" : "r",
                                   (cookie_io_functions_t){.read = stream_read, .write = stream_write});
    if (!workload->stream)
        return -ENOMEM;
    (void)setvbuf(workload->stream, workload->stream_buffer, _IOFBF, sizeof workload->stream_buffer);

    counters_start(&row->counters, server_pid);
    int error = (phase->has_partner ? take_steps_in_pair : take_steps)(workload, phase, limit_ns);
    counters_stop(&row->counters, server_pid);
    (void)fclose(workload->stream);
    if (error)
        return error;
    /*
     * Later phases keep to the range that the first pass reached, so that none of them touches data for the first time.
     */
    if (phase->is_first_pass)
        workload->span_bytes = workload->blocks * phase->block_bytes;
    row->span_bytes = workload->span_bytes;
    row->blocks = workload->blocks;
    return 0;
}

int phases_run(const struct plan *plan, const struct medium *medium, pid_t server_pid,
               struct measurements *measurements, struct failure *failure)
{
    struct workload workload = {.medium = medium,
                                .may_write = plan->writes,
                                .span_bytes = round_down(MIN(plan->size_bytes, medium->size_bytes), DD_BLOCK_BYTES)};
    for (unsigned i = 0; i < PHASE_COUNT; i++) {
        const struct phase *phase = &phases[i];
        if (phase->writes && !plan->writes)
            continue;
        measurements->current_phase = i;
        /* A comparison is fair only if every subject works on the same amount of data. */
        uint64_t limit_ns = phase->is_first_pass && !plan->target ? NEVER_NS : plan->phase_ns;
        int error = run_phase(&workload, phase, limit_ns, server_pid, &measurements->rows[i]);
        if (error)
            return fail(failure, EIO, "\"%s\" failed at byte %" PRIu64 ": %s", phase->title, workload.offset,
                        strerror(-error));
    }
    return 0;
}
