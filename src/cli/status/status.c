/* The commands status, which shows all about a disk, and list, which shows a line for each. */
#include "cli/status/status.h"

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"
#include "cli/status/prometheus.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

static void add_fact(struct table *table, const char *label, struct words words)
{
    if (!*words.text)
        return;
    table_row(table, label);
    table_cell(table, "%s", words.text);
}

static void add_traffic(struct table *table, const json_t *status)
{
    uint64_t read_bytes = report_count(status, "hit_bytes") + report_count(status, "miss_bytes");
    table_row(table, "clients");
    table_cell(table, "%s read, %s written; NBD connections: %" PRIu64, units_format_size(read_bytes).text,
               report_size(status, "written_bytes").text, report_count(status, "connections"));
    add_fact(table, "  hit ratio", words_for_hit_ratio(status));
    for (size_t i = 0; i < COUNT_OF(report_operations); i++) {
        char label[16];
        (void)snprintf(label, sizeof label, "  %s", report_operations[i]);
        add_fact(table, label, words_for_latency(status, report_operations[i]));
    }
}

static void add_store(struct table *table, const char *label, const json_t *store)
{
    if (!json_is_object(store))
        return;
    table_row(table, label);
    table_cell(table, "%s (%s)", report_text(store, "name"), report_text(store, "method"));
    add_fact(table, "  health", words_for_health(store));
    add_fact(table, "  window", words_for_window(store));
    table_row(table, "  traffic");
    table_cell(table, "%s read, %s written; flushes: %" PRIu64 ", errors: %" PRIu64,
               report_size(store, "read_bytes").text, report_size(store, "written_bytes").text,
               report_count(store, "flushes"), report_count(store, "errors"));
}

static void add_tier(struct table *table, const json_t *tier)
{
    table_row(table, words_for_role(tier));
    table_cell(table, "%s", report_text(tier, "name"));
    add_fact(table, "  health", words_for_tier_health(tier));
    add_fact(table, "  in use", words_for_tier_use(tier));
    table_row(table, "  traffic");
    table_cell(table, "%s read, %s written; errors: %" PRIu64, report_size(tier, "read_bytes").text,
               report_size(tier, "written_bytes").text, report_count(tier, "errors"));
}

static void add_device(struct table *table, const json_t *status)
{
    if (*report_text(status, "device")) {
        table_row(table, "device");
        table_cell(table, "%s, via %s", report_text(status, "device"), report_text(status, "route"));
    }
    if (*report_text(status, "mount_point")) {
        table_row(table, "mounted on");
        table_cell(table, "%s", report_text(status, "mount_point"));
    }
}

static void add_frontends(struct table *table, const json_t *status)
{
    const json_t *uris = json_object_get(status, "uris");
    for (size_t i = 0; i < json_array_size(uris); i++) {
        table_row(table, "uri");
        table_cell(table, "%s", json_string_value(json_array_get(uris, i)));
    }
    add_device(table, status);
}

static void add_dependants(struct table *table, const json_t *status)
{
    enum { MOST_NAMED = 4 };
    const json_t *names = json_object_get(status, "dependants");
    size_t count = json_array_size(names), used = 0;
    struct words words = {""};
    for (size_t i = 0; i < MIN(count, MOST_NAMED); i++, used = strlen(words.text))
        (void)snprintf(words.text + used, sizeof words.text - used, "%s%s", i ? ", " : "",
                       json_string_value(json_array_get(names, i)));
    if (count > MOST_NAMED)
        (void)snprintf(words.text + used, sizeof words.text - used, " and %zu more", count - MOST_NAMED);
    add_fact(table, "source of", words);
}

static void add_disk(struct table *table, const json_t *status)
{
    table_row(table, "disk");
    if (!report_has_answered(status)) {
        const char *trouble = report_text(status, "trouble");
        table_cell(table, "%s, %s%s%s", report_text(status, "name"), report_text(status, "state"), *trouble ? ": " : "",
                   trouble);
        add_fact(table, "stop", words_for_stop(status));
        add_device(table, status);
        return;
    }
    table_cell(table, "%s, %s (pid %" PRIu64 ")", report_text(status, "name"), report_text(status, "state"),
               report_count(status, "worker_pid"));
    add_fact(table, "unwritten", words_for_unwritten(status));
    add_fact(table, "  oldest", words_for_age(status));
    add_fact(table, "stop", words_for_stop(status));
    add_fact(table, "memory", words_for_memory(status));
    add_fact(table, "  held as", words_for_compression(status));
    add_fact(table, "  warning", words_for_filling(status));
    add_fact(table, "  preload", words_for_preload(status));
    add_fact(table, "  warm start", words_for_warm_start(status));
    table_row(table, "size");
    table_cell(table, "%s%s", report_size(status, "size_bytes").text,
               report_is(status, "read_only") ? ", read-only" : "");
    if (*report_text(status, "derives_from")) {
        table_row(table, "derives from");
        table_cell(table, "%s, and holds %s alone", report_text(status, "derives_from"),
                   report_size(status, "own_bytes").text);
    }
    add_dependants(table, status);
    if (report_is_durable(status)) {
        table_row(table, "durability");
        table_cell(table, "%s", report_text(status, "durability"));
    }
    if (report_is(status, "program_replaced")) {
        table_row(table, "program");
        table_cell(table, "replaced; \"weir restart %s --upgrade\" moves to the new one", report_text(status, "name"));
    }
    add_frontends(table, status);
    add_traffic(table, status);
    const json_t *stores = json_object_get(status, "stores");
    for (size_t i = 0; i < json_array_size(stores); i++)
        add_store(table, words_for_store_role(status), json_array_get(stores, i));
    add_store(table, "journal", json_object_get(status, "journal"));
    const json_t *tiers = json_object_get(status, "tiers");
    for (size_t i = 0; i < json_array_size(tiers); i++)
        add_tier(table, json_array_get(tiers, i));
}

/* A report is one disk's status, or an array of them. */
static int print_tables(const json_t *report, struct failure *failure)
{
    static const struct column columns[] = {{NULL, false}, {NULL, false}};
    size_t count = json_is_array(report) ? json_array_size(report) : 1;
    if (count == 0)
        log_line("no disk is running; \"weir mount\" or \"weir serve\" starts one");
    int error = 0;
    for (size_t i = 0; i < count && !error; i++) {
        if (i > 0)
            putchar('\n');
        struct table *table = table_begin(columns, COUNT_OF(columns));
        add_disk(table, json_is_array(report) ? json_array_get(report, i) : report);
        error = table_print(table, failure);
    }
    return error;
}

static int print_json(const json_t *report, struct failure *failure)
{
    if (json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) < 0 || putchar('\n') == EOF)
        return fail(failure, EIO, "cannot write the output: %s", strerror(errno));
    return 0;
}

static int print_metrics(const json_t *report, struct failure *failure)
{
    json_t *statuses = json_pack(json_is_array(report) ? "O" : "[O]", report);
    if (!statuses)
        return fail_out_of_memory(failure);
    prometheus_print(statuses);
    json_decref(statuses);
    return 0;
}

static const struct format {
    const char *name;
    int (*print)(const json_t *report, struct failure *failure);
} formats[] = {{"table", print_tables}, {"json", print_json}, {"prometheus", print_metrics}};

static int take_format(void *chosen, const char *name, const char *value, struct failure *failure)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (strcmp(value, formats[i].name) == 0) {
            *(struct format *)chosen = formats[i];
            return 0;
        }
    }
    return fail(failure, EINVAL, "--%s: \"%.200s\" is not a format; choose table, json or prometheus", name, value);
}

static int run_status(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {{"format", "FORMAT", "table (default), json or prometheus"}};
    struct format format = formats[0];
    struct arguments arguments = {&command_status, flags, COUNT_OF(flags), take_format, .context = &format};
    int error = arguments_parse_names(&arguments, argc, argv, 0, 1, failure);
    if (error)
        return error;

    json_t *report = NULL;
    error = arguments.operand_count ? client_status_of(arguments.operands[0], &report, failure)
                                    : client_survey(&report, failure);
    /* Scripts take the exit status of a plain `weir status NAME` to say whether the disk runs. */
    if (!error && format.print == print_tables && down_is(report))
        error = down_refuse(report, failure);
    if (!error)
        error = format.print(report, failure);
    json_decref(report);
    return error;
}

const struct command command_status = {
    .name = "status",
    .synopsis = "[NAME] [options]",
    .summary = "show a disk's memory, unwritten data and stores",
    .examples = "  weir status\n"
                "  weir status /mnt/data\n"
                "  weir status weir0 --format json\n",
    .details = "Shows one disk, or with no NAME all of them. In JSON, one disk is an object\n"
               "and all of them are an array.\n",
    .run = run_status,
};

static const struct column list_columns[] = {
    {"NAME", false},     {"STATE", false}, {"SIZE", true},   {"IN RAM", true},
    {"UNWRITTEN", true}, {"STORE", false}, {"WHERE", false},
};

static const char *place_of(const json_t *status)
{
    const char *const places[] = {report_text(status, "mount_point"), report_text(status, "device"),
                                  report_uri(status)};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (*places[i])
            return places[i];
    return "-";
}

static void add_list_row(struct table *table, const json_t *status)
{
    table_row(table, report_text(status, "name"));
    table_cell(table, "%s", report_text(status, "state"));
    if (down_is(status)) {
        for (size_t column = 2; column < COUNT_OF(list_columns) - 1; column++)
            table_cell(table, "-");
        table_cell(table, "%s", place_of(status));
    }
    if (!report_has_answered(status))
        return;
    const json_t *store = json_array_get(json_object_get(status, "stores"), 0);
    table_cell(table, "%s", report_size(status, "size_bytes").text);
    table_cell(table, "%s", report_size(status, "resident_bytes").text);
    table_cell(table, "%s", report_is_durable(status) ? report_size(status, "dirty_bytes").text : "-");
    table_cell(table, "%s", store ? report_text(store, "name") : "-");
    table_cell(table, "%s", place_of(status));
}

/* This goes to standard error, so that the output stays one line for each disk. */
static void explain_down(const json_t *statuses)
{
    (void)fflush(stdout);
    for (size_t i = 0; i < json_array_size(statuses); i++) {
        const json_t *status = json_array_get(statuses, i);
        if (down_is(status))
            log_line("\"%s\" is down: %s", report_text(status, "name"), report_text(status, "trouble"));
    }
}

static int run_list(int argc, char **argv, struct failure *failure)
{
    struct arguments arguments = {.command = &command_list};
    json_t *statuses;
    int error = arguments_parse_names(&arguments, argc, argv, 0, 0, failure);
    if (!error)
        error = client_survey(&statuses, failure);
    if (error)
        return error;

    struct table *table = table_begin(list_columns, COUNT_OF(list_columns));
    for (size_t i = 0; i < json_array_size(statuses); i++)
        add_list_row(table, json_array_get(statuses, i));
    error = table_print(table, failure);
    explain_down(statuses);
    json_decref(statuses);
    return error;
}

const struct command command_list = {
    .name = "list",
    .synopsis = "[options]",
    .summary = "list the running disks",
    .examples = "  weir list\n",
    .details = "Prints a line for each of your running disks, and nothing if there are none.\n"
               "A disk whose server was killed is listed as down, until \"weir stop\" clears it.\n",
    .run = run_list,
};
