/* A table for people, filled cell by cell. Odd characters are escaped. Errors are kept until table_print. */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <stddef.h>

struct column {
    const char *heading; /* if the first column has none, no headings are shown */
    bool right_aligned;
};

struct table {
    struct libscols_table *table;
    struct libscols_line *row;
    size_t next_column;
    bool broken;
};

void table_begin(struct table *table, const struct column *columns, size_t count);

/* Begins a row, with its first cell. */
void table_row(struct table *table, const char *text);
__attribute__((format(printf, 2, 3))) void table_cell(struct table *table, const char *format, ...);

/* Prints the table and frees it. */
int table_print(struct table *table, struct failure *failure);
