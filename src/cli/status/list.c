#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"
#include "cli/status/table.h"

static const struct column columns[] = {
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

static void add_disk(struct table *table, const json_t *status)
{
    table_row(table, report_text(status, "name"));
    table_cell(table, "%s", report_text(status, "state"));
    if (down_is(status)) {
        for (size_t column = 2; column < COUNT_OF(columns) - 1; column++)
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

/* On standard error, so that the output stays one line for each disk. */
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

    struct table table;
    table_begin(&table, columns, COUNT_OF(columns));
    for (size_t i = 0; i < json_array_size(statuses); i++)
        add_disk(&table, json_array_get(statuses, i));
    error = table_print(&table, failure);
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
