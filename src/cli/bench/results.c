#include "cli/bench/results.h"

#include "base/base.h"
#include "cli/status/status.h"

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

/* At most 5 columns wide, and "0" only for none at all. */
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
    struct table table;
    table_begin(&table, columns, COUNT_OF(columns));
    for (size_t i = 0; i < plan->subject_count; i++)
        if (trials[i].measurements.rows[phase].blocks > 0)
            add_row(&table, plan->subjects[i].name, &phases[phase], &trials[i].measurements.rows[phase]);
    bool is_empty = !table.row;
    int error = table_print(&table, failure);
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
