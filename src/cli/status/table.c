/* Prints tables for people, through libsmartcols. */
#include "cli/status/status.h"

#include <libsmartcols.h>
#include <stdarg.h>
#include <stdlib.h>

struct table {
    struct libscols_table *table;
    struct libscols_line *row;
    size_t next_column;
    bool broken; /* something failed, which table_print will report */
};

struct table *table_begin(const struct column *columns, size_t count)
{
    ASSERT(count > 0);
    struct table *table = malloc(sizeof *table);
    if (!table)
        return NULL;
    *table = (struct table){.table = scols_new_table()};
    table->broken = !table->table || scols_table_enable_noheadings(table->table, !columns[0].heading) < 0 ||
                    scols_table_set_column_separator(table->table, "  ") < 0 ||
                    /* A URI that was cut to fit the terminal could not be copied. */
                    scols_table_set_termforce(table->table, SCOLS_TERMFORCE_NEVER) < 0;
    for (size_t i = 0; i < count && !table->broken; i++)
        table->broken = !scols_table_new_column(table->table, columns[i].heading ? columns[i].heading : "", 0,
                                                columns[i].right_aligned ? SCOLS_FL_RIGHT : 0);
    return table;
}

void table_row(struct table *table, const char *text)
{
    if (!table)
        return;
    table->row = table->broken ? NULL : scols_table_new_line(table->table, NULL);
    table->next_column = 0;
    table_cell(table, "%s", text);
}

void table_cell(struct table *table, const char *format, ...)
{
    if (!table)
        return;
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0 || !table->row || scols_line_set_data(table->row, table->next_column++, text) < 0)
        table->broken = true;
    if (length >= 0)
        free(text);
}

int table_print(struct table *table, struct failure *failure)
{
    if (!table)
        return fail_out_of_memory(failure);
    bool broken = table->broken || scols_print_table(table->table) < 0;
    scols_unref_table(table->table);
    free(table);
    return broken ? fail_out_of_memory(failure) : 0;
}
