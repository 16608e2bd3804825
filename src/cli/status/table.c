#include "cli/status/table.h"

#include <libsmartcols.h>
#include <stdarg.h>
#include <stdlib.h>

void table_begin(struct table *table, const struct column *columns, size_t count)
{
    *table = (struct table){.table = scols_new_table()};
    table->broken = !table->table || scols_table_enable_noheadings(table->table, !columns[0].heading) < 0 ||
                    scols_table_set_column_separator(table->table, "  ") < 0 ||
                    /* A URI that was cut to fit the terminal could not be copied. */
                    scols_table_set_termforce(table->table, SCOLS_TERMFORCE_NEVER) < 0;
    for (size_t i = 0; i < count && !table->broken; i++)
        table->broken = !scols_table_new_column(table->table, columns[i].heading ? columns[i].heading : "", 0,
                                                columns[i].right_aligned ? SCOLS_FL_RIGHT : 0);
}

void table_row(struct table *table, const char *text)
{
    table->row = table->broken ? NULL : scols_table_new_line(table->table, NULL);
    table->next_column = 0;
    table_cell(table, "%s", text);
}

void table_cell(struct table *table, const char *format, ...)
{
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
    bool broken = table->broken || scols_print_table(table->table) < 0;
    scols_unref_table(table->table);
    return broken ? fail_out_of_memory(failure) : 0;
}
