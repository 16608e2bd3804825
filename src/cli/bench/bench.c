/* Reads the options of `weir bench`, works out which subjects to measure, and runs a trial of each. */
#include "cli/bench/bench.h"

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/bench/internal.h"
#include "cli/client/client.h"
#include "server/frontend/frontend.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <weir.h>

/* This is far more than most CPUs' caches hold, and yet is filled in a moment. */
#define USUAL_SIZE_BYTES (256 * MIB)

/* A comparison has about a hundred phases to get through, and a target about ten. */
#define COMPARISON_PHASE_NS (200 * MILLISECOND_NS)
#define TARGET_PHASE_NS SECOND_NS

static struct subject *add(struct plan *plan, const char *name, enum access access, const char *place)
{
    ASSERT(plan->subject_count < SUBJECTS_MAX);
    struct subject *subject = &plan->subjects[plan->subject_count++];
    *subject = (struct subject){.name = name, .access = access};
    (void)snprintf(subject->place, sizeof subject->place, "%s", place);
    return subject;
}

static void add_mappings(struct plan *plan, const char *disk)
{
    add(plan, "direct", ACCESS_CLIENT, disk)->mapping = WEIR_MAP_DIRECT;
    add(plan, "window", ACCESS_CLIENT, disk)->mapping = WEIR_MAP_WINDOW;
    add(plan, "ephemeral", ACCESS_CLIENT, disk)->mapping = WEIR_MAP_EPHEMERAL;
}

static int plan_comparison(struct plan *plan, struct failure *failure)
{
    struct memory_limit limit = memory_limit_find();
    if (plan->size_bytes > limit.bytes / 2)
        return fail(failure, EINVAL, "--size: %s is over half of %s; give at most %s",
                    units_format_size(plan->size_bytes).text, limit.source, units_format_size(limit.bytes / 2).text);
    if (plan->size_bytes == 0)
        plan->size_bytes = MIN(USUAL_SIZE_BYTES, round_down(limit.bytes / 4, MIB));
    plan->writes = true;

    add(plan, "memcpy", ACCESS_MEMORY, "");
    add(plan, "pread", ACCESS_PAGE_CACHE, "");
    add(plan, "embedded", ACCESS_EMBEDDED, "");
    add(plan, "embedded-wired", ACCESS_EMBEDDED, "")->wired = true;
    add_mappings(plan, "");
    add(plan, "direct-wired", ACCESS_CLIENT, "")->wired = true;
    add(plan, "nbd", ACCESS_NBD, "");
    add(plan, "nbd-wired", ACCESS_NBD, "")->wired = true;
    for (size_t i = 0; driver_at(i) && plan->subject_count < SUBJECTS_MAX; i++)
        add(plan, driver_at(i)->name, ACCESS_PATH, "")->driver = driver_at(i)->name;
    return 0;
}

static int plan_running_disk(struct plan *plan, const struct client *client, struct failure *failure)
{
    if (plan->writes && access(plan->target, F_OK) == 0)
        return fail(failure, EINVAL, "\"%s\" is both a running disk and a file; give ./%s, or run from another folder",
                    plan->target, plan->target);
    json_t *status;
    int error = client_status(client, &status, failure);
    if (error)
        return error;
    const struct driver *driver = driver_find(report_text(status, "route"));
    const char *uri = report_uri(status);
    bool is_served = !driver || !driver->in_kernel;
    (void)snprintf(plan->device, sizeof plan->device, "%s", report_text(status, "device"));
    if (is_served)
        add_mappings(plan, plan->target);
    if (*uri)
        add(plan, "nbd", ACCESS_NBD, uri);
    if (plan->device[0])
        add(plan, "device", ACCESS_PATH, plan->device);
    for (size_t i = 0; i < plan->subject_count; i++)
        plan->subjects[i].server_pid = (pid_t)report_count(status, "worker_pid");
    /* A disk without a worker does not say whether it is mounted, so it is not safe to measure. */
    if (!report_has_answered(status))
        error = fail(failure, EAGAIN, "the disk \"%s\" has no worker now; see \"weir status %s\"", plan->target,
                     plan->target);
    else if (plan->writes && report_is(status, "read_only"))
        error = fail(failure, EROFS, "the disk \"%s\" is read-only; leave --write out", plan->target);
    json_decref(status);
    return error;
}

static int plan_target(struct plan *plan, struct failure *failure)
{
    const char *target = plan->target;
    if (plan->size_bytes == 0)
        plan->size_bytes = USUAL_SIZE_BYTES;
    if (strlen(target) >= PATH_MAX)
        return fail(failure, EINVAL, "the target is too long; give under %d bytes", PATH_MAX);
    if (strncmp(target, "nbd", strlen("nbd")) == 0 && strstr(target, "://")) {
        add(plan, "nbd", ACCESS_NBD, target);
        return 0;
    }
    struct client *client;
    int error = disk_name_is_valid(target) ? client_open(target, &client, failure) : -ENOENT;
    if (!error) {
        error = plan_running_disk(plan, client, failure);
        client_close(client);
        return error;
    }
    if (error != -ENOENT)
        return error;
    struct stat entry;
    if (stat(target, &entry) < 0)
        return fail(failure, ENOENT, "cannot open %.500s: %s; give a file, a device, an NBD URI or a running disk",
                    target, strerror(errno));
    if (!S_ISREG(entry.st_mode) && !S_ISBLK(entry.st_mode))
        return fail(failure, ENOTBLK, "cannot measure %.500s: it is not a file or a block device; name one", target);
    add(plan, S_ISBLK(entry.st_mode) ? "device" : "file", ACCESS_PATH, target);
    return 0;
}

static int refuse_subject(const struct plan *plan, const char *word, size_t length, struct failure *failure)
{
    char names[256] = "";
    for (size_t i = 0; i < plan->subject_count; i++)
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "",
                       plan->subjects[i].name);
    return fail(failure, EINVAL, "--only: \"%.*s\" is not a subject here; choose from %s", (int)MIN(length, 200), word,
                names);
}

static int keep_only(struct plan *plan, const char *list, struct failure *failure)
{
    bool wanted[SUBJECTS_MAX] = {false};
    do {
        size_t length = strcspn(list, ","), i = 0;
        while (i < plan->subject_count &&
               (strlen(plan->subjects[i].name) != length || strncmp(plan->subjects[i].name, list, length) != 0))
            i++;
        if (i == plan->subject_count)
            return refuse_subject(plan, list, length, failure);
        wanted[i] = true;
        list += length;
    } while (*list++);

    size_t kept = 0;
    for (size_t i = 0; i < plan->subject_count; i++)
        if (wanted[i])
            plan->subjects[kept++] = plan->subjects[i];
    plan->subject_count = kept;
    return 0;
}

/* Lists the subjects, and gives defaults to a size or time of 0. `only` is NULL, or names with commas between. */
static int plan_finish(struct plan *plan, const char *only, struct failure *failure)
{
    if (plan->phase_ns == 0)
        plan->phase_ns = plan->target ? TARGET_PHASE_NS : COMPARISON_PHASE_NS;
    int error = plan->target ? plan_target(plan, failure) : plan_comparison(plan, failure);
    return error || !only ? error : keep_only(plan, only, failure);
}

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
