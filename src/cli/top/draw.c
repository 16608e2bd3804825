#include "cli/top/draw.h"

#include "base/base.h"

#include <langinfo.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

enum { EIGHTHS = 8, LEGEND_COLUMNS = 20, NARROW_LEGEND_COLUMNS = 11, NARROW_COLUMNS = 60 };

void draw_prepare_inks(void)
{
    const char *refusal = getenv("NO_COLOR");
    if ((refusal && *refusal) || !has_colors() || start_color() == ERR || use_default_colors() == ERR)
        return;
    init_pair(INK_DIRTY, COLOR_YELLOW, -1);
    init_pair(INK_WRITE, COLOR_CYAN, -1);
    init_pair(INK_READ, COLOR_GREEN, -1);
    init_pair(INK_ALARM, COLOR_RED, -1);
}

void draw_text(int row, int column, attr_t style, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (move(row, column) == ERR)
        return;

    attr_set(style & ~A_COLOR, (short)PAIR_NUMBER(style), NULL);
    for (const char *rest = text; *rest;) {
        wchar_t letter;
        size_t length = mbrtowc(&letter, rest, strlen(rest), &(mbstate_t){0});
        bool is_valid = length <= MB_CUR_MAX;
        if (!is_valid || !iswprint((wint_t)letter))
            letter = L'?';
        column += wcwidth(letter);
        if (column > COLS)
            break;
        addnwstr(&letter, 1);
        rest += is_valid ? length : 1;
    }
    attrset(A_NORMAL);
}

static int plot_columns(void)
{
    return MAX(1, COLS - (COLS < NARROW_COLUMNS ? NARROW_LEGEND_COLUMNS : LEGEND_COLUMNS));
}

uint64_t draw_graph_peak(const struct disk_history *disk, enum series series)
{
    uint64_t peak = 0;
    for (int age = 0; age < plot_columns(); age++)
        peak = MAX(peak, history_sample(disk, series, (uint64_t)age));
    return peak;
}

/* In eighths of a row, rounded up so that nothing above zero is invisible. */
static int height_of(const struct graph *graph, uint64_t value, int rows)
{
    return (int)divide_up(value * (uint64_t)rows * EIGHTHS, MAX(graph->top_value, 1));
}

static const char *cell_text(int eighths, bool is_marked, bool is_base)
{
    static const char *const blocks[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    static const char *const letters[] = {".", ".", ":", ":", ":", "#", "#", "#"};
    bool is_unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
    if (eighths > 0)
        return (is_unicode ? blocks : letters)[MIN(eighths, EIGHTHS) - 1];
    if (is_marked)
        return is_unicode ? "┄" : "-";
    return is_base ? "_" : " ";
}

static const struct mark *mark_on(const struct graph *graph, int level, int rows)
{
    for (const struct mark *mark = graph->marks; mark && mark < graph->marks + graph->mark_count; mark++)
        if (mark->value > 0 && (height_of(graph, mark->value, rows) - 1) / EIGHTHS == level)
            return mark;
    return NULL;
}

void draw_graph(const struct graph *graph, int first_row, int rows)
{
    int columns = plot_columns();
    for (int level = 0; level < rows; level++) {
        int row = first_row + rows - 1 - level;
        const struct mark *mark = mark_on(graph, level, rows);
        for (int age = 0; age < columns; age++) {
            uint64_t value = history_sample(graph->disk, graph->series, (uint64_t)age);
            int eighths = height_of(graph, value, rows) - level * EIGHTHS;
            draw_text(row, columns - 1 - age, eighths > 0 ? (attr_t)COLOR_PAIR(graph->ink) : A_DIM, "%s",
                      cell_text(eighths, mark, level == 0));
        }
        if (mark)
            draw_text(row, columns + 1, A_NORMAL, "%s %s", mark->name,
                      COLS < NARROW_COLUMNS ? "" : units_format_size(mark->value).text);
        else if (level == rows - 1 && graph->top_value > 0)
            draw_text(row, columns + 1, A_NORMAL, "%s%s", units_format_size(graph->top_value).text,
                      graph->series == SERIES_DIRTY || COLS < NARROW_COLUMNS ? "" : "/s");
    }
}
