/* Text and graphs on the curses screen. Whatever does not fit is cut off. */
#pragma once

#include "cli/top/history.h"

#include <curses.h>

enum ink { INK_PLAIN, INK_DIRTY, INK_WRITE, INK_READ, INK_ALARM };

void draw_prepare_inks(void);

/* Anything that the terminal would not show as text becomes a question mark. */
__attribute__((format(printf, 4, 5))) void draw_text(int row, int column, attr_t style, const char *format, ...);

struct mark {
    const char *name;
    uint64_t value;
};

struct graph {
    const struct disk_history *disk;
    enum series series;
    enum ink ink;
    uint64_t top_value;
    const struct mark *marks; /* where two fall on one row, the earlier is drawn */
    size_t mark_count;
};

/* The highest sample that a graph would show. */
uint64_t draw_graph_peak(const struct disk_history *disk, enum series series);

/* As wide as the screen, with the latest sample on the right. */
void draw_graph(const struct graph *graph, int first_row, int rows);
