/* Prints the results of `weir bench`, as tables or as JSON. */
#include "cli/bench/internal.h"

#include "base/base.h"
#include "cli/status/status.h"
#include "server/control/control.h"

#include <stdio.h>
#include <string.h>

enum { LINE_COLUMNS = 79 };

static void add_percent(struct table *table, uint64_t cpu_ns, uint64_t elapsed_ns)
{
    if (cpu_ns == COUNT_UNKNOWN)
        table_cell(table, "-");
    else
        table_cell(table, "%.0f", 100 * (double)cpu_ns / (double)elapsed_ns);
}

/* The cell is at most 5 columns wide, and shows "0" only if the count is exactly 0. */
static void add_ratio(struct table *table, uint64_t count, double mebibytes)
{
    double ratio = (double)count / mebibytes;
    if (count == COUNT_UNKNOWN)
        table_cell(table, "%5s", "-");
    else if (count > 0 && ratio < 0.01)
        table_cell(table, "%5s", "<.01");
    else if (ratio >= 99999)
        table_cell(table, "%4.0fk", ratio / 1000);
    else
        table_cell(table, "%5.*f", count > 0 && ratio < 10 ? 2 : 0, ratio);
}

static void add_row(struct table *table, const char *subject, const struct phase *phase, const struct row *row)
{
    const struct counters *counted = &row->counters;
    double mebibytes = (double)(row->blocks * phase->block_bytes) / (double)MIB;
    double speed = mebibytes * (double)SECOND_NS / (double)counted->elapsed_ns;
    table_row(table, subject);
    table_cell(table, "%6.*f", speed < 100 ? 2 : 0, speed);
    add_percent(table, counted->client.cpu_ns, counted->elapsed_ns);
    add_percent(table, counted->server.cpu_ns, counted->elapsed_ns);
    const uint64_t counts[] = {counted->client.switches, counted->server.switches, counted->machine_switches,
                               counted->client.faults,   counted->server.faults,   counted->machine_shootdowns};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        add_ratio(table, counts[i], mebibytes);
}

static int print_phase(const struct plan *plan, const struct trial *trials, size_t phase, struct failure *failure)
{
    char title[32];
    (void)snprintf(title, sizeof title, "%-15s", phases[phase].title);
    const struct column columns[] = {{title, false}, {"MiB/s", true}, {"CPU%", true},  {"srv", true}, {"CSW", true},
                                     {"srv", true},  {"all*", true},  {"FAULT", true}, {"srv", true}, {"TLB*", true}};
    struct table *table = table_begin(columns, COUNT_OF(columns));
    bool is_empty = true;
    for (size_t i = 0; i < plan->subject_count; i++) {
        const struct row *row = &trials[i].measurements.rows[phase];
        if (row->blocks > 0) {
            add_row(table, plan->subjects[i].name, &phases[phase], row);
            is_empty = false;
        }
    }
    int error = table_print(table, failure);
    if (!is_empty)
        putchar('\n');
    return error;
}

/* Control characters, which a file's name may hold, count as spaces. */
static void print_wrapped(const char *text)
{
    for (int column = 0; *text;) {
        int length = 0;
        while ((unsigned char)text[length] > ' ')
            length++;
        if (column > 0)
            column = column + 1 + length > LINE_COLUMNS ? printf("\n  ") - 1 : column + printf(" ");
        column += printf("%.*s", length, text);
        text += length + (text[length] != '\0');
    }
    putchar('\n');
}

static void print_note(const struct plan *plan, const char *subject, const struct trial *trial)
{
    char note[sizeof trial->reason.text + 64];
    uint64_t span_bytes = trial->measurements.rows[PHASE_COUNT - 1].span_bytes;
    if (trial->state != TRIAL_MEASURED)
        (void)snprintf(note, sizeof note, "%s %s: %s", subject,
                       trial->state == TRIAL_SKIPPED ? "was skipped" : "stopped early", trial->reason.text);
    else if (plan->target)
        (void)snprintf(note, sizeof note, "%s used %s, on the first %s.", subject, trial->method,
                       units_format_size(span_bytes).text);
    else
        return;
    print_wrapped(note);
}

int results_print_table(const struct plan *plan, const struct trial *trials, struct failure *failure)
{
    for (size_t phase = 0; phase < PHASE_COUNT; phase++) {
        int error = print_phase(plan, trials, phase, failure);
        if (error)
            return error;
    }
    puts("CSW (context switches), FAULT (page faults) and TLB (shootdowns) are per MiB.\n"
         "srv: the same for the server.  *: for the whole machine.  -: not available.\n"
         "Blocks are 64 KiB for dd, and otherwise 8 KiB: 1 MiB/s is 128 seeks a second.");
    if (!plan->target)
        printf("Each subject had %s to itself.\n", units_format_size(plan->size_bytes).text);
    if (!plan->writes)
        puts("Nothing was written; --write adds the phases that overwrite the target.");
    for (size_t i = 0; i < plan->subject_count; i++)
        print_note(plan, plan->subjects[i].name, &trials[i]);
    return 0;
}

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
