#include "cli/bench/phases.h"

#include "base/base.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reading the clock would be a tenth of the quickest steps, so those are taken in batches. */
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

/* Unlocked, or a subject with threads of its own would pay for stdio's lock and the others would not. */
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
    /* Zeroes would flatter a target that leaves them out. */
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
    /* What a first pass had no time for could not have a later one. */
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
