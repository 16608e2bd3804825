#include "cli/bench/results.h"

#include "server/control/control.h"

static json_t *describe_count(uint64_t count)
{
    return count == COUNT_UNKNOWN ? json_null() : json_integer((json_int_t)count);
}

static json_t *describe_time(uint64_t duration_ns)
{
    return duration_ns == COUNT_UNKNOWN ? json_null() : json_real((double)duration_ns / (double)SECOND_NS);
}

static json_t *describe_process(const struct process_counts *counts)
{
    return json_pack("{so so so}", "cpu_seconds", describe_time(counts->cpu_ns), "context_switches",
                     describe_count(counts->switches), "page_faults", describe_count(counts->faults));
}

static json_t *describe_row(const struct phase *phase, const struct row *row)
{
    const struct counters *counted = &row->counters;
    uint64_t bytes = row->blocks * phase->block_bytes;
    return json_pack(
        "{so so so so sf so so s{so so}}", "bytes", describe_count(bytes), "blocks", describe_count(row->blocks),
        "span_bytes", describe_count(row->span_bytes), "seconds", describe_time(counted->elapsed_ns),
        "bytes_per_second", (double)bytes * (double)SECOND_NS / (double)counted->elapsed_ns, "client",
        describe_process(&counted->client), "server", describe_process(&counted->server), "machine", "context_switches",
        describe_count(counted->machine_switches), "tlb_shootdowns", describe_count(counted->machine_shootdowns));
}

static json_t *describe_trial(const char *subject, const struct trial *trial)
{
    static const char *const states[] = {
        [TRIAL_SKIPPED] = "skipped", [TRIAL_FAILED] = "failed", [TRIAL_MEASURED] = "measured"};
    json_t *rows = json_object();
    for (size_t i = 0; i < PHASE_COUNT; i++)
        if (trial->measurements.rows[i].blocks > 0)
            json_object_set_new(rows, phases[i].key, describe_row(&phases[i], &trial->measurements.rows[i]));
    return json_pack("{ss ss so ss? so}", "name", subject, "state", states[trial->state], "reason",
                     trial->state == TRIAL_MEASURED ? json_null() : json_text(trial->reason.text), "method",
                     trial->method, "phases", rows);
}

int results_print_json(const struct plan *plan, const struct trial *trials, struct failure *failure)
{
    json_t *subjects = json_array();
    for (size_t i = 0; i < plan->subject_count; i++)
        json_array_append_new(subjects, describe_trial(plan->subjects[i].name, &trials[i]));
    json_t *results = json_pack("{so sb so so so}", "target", plan->target ? json_text(plan->target) : json_null(),
                                "writes", plan->writes, "size_bytes", describe_count(plan->size_bytes), "phase_seconds",
                                describe_time(plan->phase_ns), "subjects", subjects);
    if (!results)
        return fail_out_of_memory(failure);
    (void)json_dumpf(results, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(results);
    return 0;
}
