#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/bench/results.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

struct request {
    struct plan plan;
    const char *only;
    bool as_json;
};

static int take_size(struct plan *plan, const char *value, struct failure *failure)
{
    struct failure cause;
    if (units_parse_size(value, &plan->size_bytes, &cause) < 0)
        return fail(failure, EINVAL, "--size: %s", cause.text);
    if (plan->size_bytes < MIB)
        return fail(failure, EINVAL, "--size: %s is too little to measure; give at least 1M",
                    units_format_size(plan->size_bytes).text);
    plan->size_bytes = round_down(plan->size_bytes, DD_BLOCK_BYTES);
    return 0;
}

static int take_time(struct plan *plan, const char *value, struct failure *failure)
{
    struct failure cause;
    if (units_parse_duration(value, &plan->phase_ns, &cause) < 0)
        return fail(failure, EINVAL, "--time: %s", cause.text);
    return plan->phase_ns ? 0 : fail(failure, EINVAL, "--time: a phase needs some time; give one such as 100ms");
}

static int take_flag(void *context, const char *name, const char *value, struct failure *failure)
{
    struct request *request = context;
    if (strcmp(name, "size") == 0)
        return take_size(&request->plan, value, failure);
    if (strcmp(name, "time") == 0)
        return take_time(&request->plan, value, failure);
    if (strcmp(name, "only") == 0)
        request->only = value;
    else if (strcmp(name, "write") == 0)
        request->plan.writes = true;
    else if (strcmp(value, "json") == 0 || strcmp(value, "table") == 0)
        request->as_json = strcmp(value, "json") == 0;
    else
        return fail(failure, EINVAL, "--format: \"%.200s\" is not a format; choose table or json", value);
    return 0;
}

static int run_trials(const struct request *request, struct trial *trials, struct failure *failure)
{
    const struct plan *plan = &request->plan;
    bool any_began = false;
    for (size_t i = 0; i < plan->subject_count; i++) {
        int error = trial_run(plan, i, &trials[i], failure);
        if (error)
            return error;
        any_began |= trials[i].state != TRIAL_SKIPPED;
    }
    if (!any_began)
        return fail(failure, EIO, "%s", trials[0].reason.text);
    int error = (request->as_json ? results_print_json : results_print_table)(plan, trials, failure);
    for (size_t i = 0; i < plan->subject_count && !error; i++)
        if (trials[i].state == TRIAL_FAILED)
            error = fail(failure, EIO, "%s: %s", plan->subjects[i].name, trials[i].reason.text);
    return error;
}

static int run_bench(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {
        {"size", "SIZE", "how much of each disk to use (default 256M)"},
        {"time", "TIME", "for each phase (default 200ms; 1s with a TARGET)"},
        {"only", "LIST", "the subjects to measure, such as direct,pread"},
        {"write", NULL, "also run the phases that OVERWRITE the TARGET"},
        {"format", "FORMAT", "table (default) or json"},
    };
    struct request request = {0};
    struct arguments arguments = {&command_bench, flags, COUNT_OF(flags), take_flag, .context = &request};
    int error = arguments_parse_names(&arguments, argc, argv, 0, 1, failure);
    if (error)
        return error;
    request.plan.target = arguments.operand_count ? arguments.operands[0] : NULL;
    error = plan_finish(&request.plan, request.only, failure);
    if (error)
        return error;

    size_t trials_bytes = SUBJECTS_MAX * sizeof(struct trial);
    struct trial *trials = mmap(NULL, trials_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (trials == MAP_FAILED)
        return fail_out_of_memory(failure);
    error = run_trials(&request, trials, failure);
    munmap(trials, trials_bytes);
    return error;
}

const struct command command_bench = {
    .name = "bench",
    .synopsis = "[TARGET] [options]",
    .summary = "measure disks in the style of bonnie and dd",
    .examples = "  weir bench                            compare every way to reach a disk\n"
                "  weir bench --only direct,pread        just these two\n"
                "  weir bench weir0                      read a running disk\n",
    .details = "Reports throughput, CPU, context switches, page faults and TLB shootdowns. With\n"
               "no TARGET it makes temporary memory disks, and as root block devices too. A\n"
               "TARGET is a running disk's name, an NBD URI, a file or a block device. It is\n"
               "only read, unless --write allows its data to be destroyed.\n",
    .run = run_bench,
};
