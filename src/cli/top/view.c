/* Draws the screen of `weir top`: a row for each disk, and below them the chosen disk in full, with its graphs. */
#include "cli/top/internal.h"

#include "base/base.h"
#include "cli/client/client.h"
#include "cli/status/status.h"

#include <curses.h>
#include <langinfo.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

enum { EIGHTHS = 8, LEGEND_COLUMNS = 20, NARROW_LEGEND_COLUMNS = 11, NARROW_COLUMNS = 60 };

/* The numbers of the color pairs of curses. */
enum ink { INK_PLAIN, INK_DIRTY, INK_WRITE, INK_READ, INK_ALARM };

/* A level that is drawn across a graph as a labelled line. */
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

void view_prepare_colors(void)
{
    const char *refusal = getenv("NO_COLOR");
    if ((refusal && *refusal) || !has_colors() || start_color() == ERR || use_default_colors() == ERR)
        return;
    init_pair(INK_DIRTY, COLOR_YELLOW, -1);
    init_pair(INK_WRITE, COLOR_CYAN, -1);
    init_pair(INK_READ, COLOR_GREEN, -1);
    init_pair(INK_ALARM, COLOR_RED, -1);
}

/* What does not fit is cut off, and what the terminal would not show as text becomes a question mark. */
__attribute__((format(printf, 4, 5))) static void draw_text(int row, int column, attr_t style, const char *format, ...)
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

/* The highest sample that a graph would show. */
static uint64_t draw_graph_peak(const struct disk_history *disk, enum series series)
{
    uint64_t peak = 0;
    for (int age = 0; age < plot_columns(); age++)
        peak = MAX(peak, history_sample(disk, series, (uint64_t)age));
    return peak;
}

/* Returns the height in eighths of a row, rounded up so that nothing above zero is invisible. */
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

/* A graph is as wide as the screen, with the latest sample on the right. */
static void draw_graph(const struct graph *graph, int first_row, int rows)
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

enum field { STATE, UNWRITTEN, SYNC, WRITE, DRAIN, READ, HITS, IN_RAM, AGE, SIZE, FIELD_COUNT };

/* The columns of the list of disks. A narrow screen loses them from the right. */
static const struct {
    const char *heading;
    int width;
} fields[FIELD_COUNT] = {
    [STATE] = {"STATE", 12},   [UNWRITTEN] = {"UNWRITTEN", 11}, [SYNC] = {"TO SYNC", 9}, [WRITE] = {"WRITE/s", 11},
    [DRAIN] = {"DRAIN/s", 11}, [READ] = {"READ/s", 11},         [HITS] = {"HITS", 6},    [IN_RAM] = {"IN RAM", 11},
    [AGE] = {"OLDEST", 9},     [SIZE] = {"SIZE", 11},
};

enum { LABEL_COLUMNS = 11, MOST_STORE_ROWS = 4 };

static struct units_text latest(const struct disk_history *disk, enum series series)
{
    return units_format_size(history_sample(disk, series, 0));
}

/* For a server that does not count recent reads, the ratio comes from the last two samples instead. */
static struct units_text hits_text(const struct disk_history *disk)
{
    struct units_text text = {"-"};
    uint64_t read_rate = history_sample(disk, SERIES_READ, 0);
    double percent = report_hit_percent(disk->status, "recent_hit_bytes", "recent_miss_bytes");
    if (!report_has_recent_reads(disk->status) && read_rate > 0)
        percent = 100 * (double)history_sample(disk, SERIES_HIT, 0) / (double)read_rate;
    if (percent >= 0)
        (void)snprintf(text.text, sizeof text.text, "%u%%", (unsigned)percent);
    return text;
}

static struct units_text field_text(const struct disk_history *disk, enum field field)
{
    const json_t *status = disk->status;
    struct units_text text = {"-"};
    if (field == STATE)
        (void)snprintf(text.text, sizeof text.text, "%s", report_text(status, "state"));
    if (!report_has_answered(status))
        return text;
    switch (field) {
    case UNWRITTEN:
        return report_is_durable(status) ? report_size(status, "dirty_bytes") : text;
    case SYNC:
        return json_is_number(json_object_get(status, "sync_seconds")) ? report_duration(status, "sync_seconds") : text;
    case AGE:
        return report_is_durable(status) ? report_duration(status, "oldest_dirty_seconds") : text;
    case WRITE:
        return latest(disk, SERIES_WRITTEN);
    case DRAIN:
        return report_has_stores(status) ? latest(disk, SERIES_STORED) : text;
    case READ:
        return latest(disk, SERIES_READ);
    case HITS:
        return hits_text(disk);
    case IN_RAM:
        return report_size(status, "resident_bytes");
    case SIZE:
        return report_size(status, "size_bytes");
    default:
        return text;
    }
}

/* With no disk, it draws the headings. */
static void draw_row(int row, const struct disk_history *disk, int name_columns, attr_t style)
{
    draw_text(row, 0, style, "%-*.*s", COLS, name_columns, disk ? report_text(disk->status, "name") : "DISK");
    int column = name_columns;
    for (enum field field = 0; field < FIELD_COUNT && column + fields[field].width <= COLS; field++) {
        draw_text(row, column, style, "%*s", fields[field].width,
                  disk ? field_text(disk, field).text : fields[field].heading);
        column += fields[field].width;
    }
}

static attr_t alarm_if(bool alarming)
{
    return alarming ? (attr_t)COLOR_PAIR(INK_ALARM) | A_BOLD : A_NORMAL;
}

/* This function, and each below that returns an int, returns the next free row. */
static int draw_list(const struct history *history, size_t chosen)
{
    int name_columns = (int)strlen("DISK");
    for (size_t i = 0; i < history->count; i++)
        name_columns = MAX(name_columns, MIN((int)strlen(report_text(history->disks[i]->status, "name")), COLS / 3));
    size_t shown = MIN(history->count, (size_t)MAX(1, LINES / 4));
    size_t first = MIN(chosen - MIN(chosen, shown / 2), history->count - shown);
    draw_row(0, NULL, name_columns, A_BOLD);
    for (size_t i = first; i < first + shown; i++) {
        const struct disk_history *disk = history->disks[i];
        attr_t style = alarm_if(strcmp(report_text(disk->status, "state"), "serving") != 0);
        draw_row(1 + (int)(i - first), disk, name_columns, style | (i == chosen ? A_REVERSE : A_NORMAL));
    }
    return 1 + (int)shown;
}

static int draw_fact(int row, const char *label, struct words words)
{
    if (!*words.text)
        return row;
    draw_text(row, 0, A_BOLD, "%s", label);
    draw_text(row, LABEL_COLUMNS, A_NORMAL, "%s", words.text);
    return row + 1;
}

static int draw_store(int row, const char *label, const json_t *store)
{
    if (!json_is_object(store))
        return row;
    bool is_failing = *report_text(store, "error");
    draw_text(row, 0, A_BOLD, "%s", label);
    draw_text(row, LABEL_COLUMNS, alarm_if(is_failing), "%s  %s",
              (is_failing ? words_for_health : words_for_window)(store).text, report_text(store, "name"));
    return row + 1;
}

static int draw_stores(int row, const json_t *status)
{
    const json_t *stores = json_object_get(status, "stores");
    int end_row = row + MAX(MOST_STORE_ROWS, LINES / 6);
    /* Stores that are failing come first, in case not all fit. */
    for (int pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < json_array_size(stores) && row < end_row; i++)
            if ((*report_text(json_array_get(stores, i), "error") == '\0') == pass)
                row = draw_store(row, words_for_store_role(status), json_array_get(stores, i));
    return draw_store(row, "journal", json_object_get(status, "journal"));
}

static int draw_tiers(int row, const json_t *status)
{
    const json_t *tiers = json_object_get(status, "tiers");
    for (size_t i = 0; i < json_array_size(tiers); i++, row++) {
        const json_t *tier = json_array_get(tiers, i);
        bool is_failing = *report_text(tier, "error");
        draw_text(row, 0, A_BOLD, "%s", words_for_role(tier));
        draw_text(row, LABEL_COLUMNS, alarm_if(is_failing), "%s  %s",
                  (is_failing ? words_for_tier_health : words_for_tier_use)(tier).text, report_text(tier, "name"));
    }
    return row;
}

/* Rows that come and go are kept blank, so that the graphs do not jump. */
static int draw_facts(int row, const json_t *status)
{
    row = draw_fact(row, "unwritten", words_for_unwritten(status));
    if (json_is_object(json_object_get(status, "journal")))
        draw_fact(row++, "oldest", words_for_age(status));
    row = draw_fact(row, "stop", words_for_stop(status));
    row = draw_fact(row, "memory", words_for_memory(status));
    row = draw_fact(row, "held as", words_for_compression(status));
    row = draw_fact(row, "warning", words_for_filling(status));
    row = draw_fact(row, "preload", words_for_preload(status));
    row = draw_fact(row, "warm start", words_for_warm_start(status));
    for (size_t i = 0; i < COUNT_OF(report_operations); i++) {
        struct words latency = words_for_latency(status, report_operations[i]);
        row = draw_fact(row, report_operations[i], *latency.text ? latency : (struct words){"-"});
    }
    return draw_tiers(draw_stores(row, status), status);
}

static int draw_titled(const struct graph *graph, const char *title, int row, int rows)
{
    if (rows < 2)
        return row;
    draw_text(row, 0, A_BOLD, "%s: %s%s", title, latest(graph->disk, graph->series).text,
              graph->series == SERIES_DIRTY ? "" : "/s");
    draw_graph(graph, row + 1, rows - 1);
    return row + rows;
}

static int draw_level(const struct disk_history *disk, int row, int rows)
{
    const json_t *status = disk->status;
    const struct mark budget = {"budget", report_count(status, "memory_bytes")};
    const struct mark marks[] = {
        {"limit", report_count(status, "dirty_limit_bytes")},
        {"high", report_count(status, "dirty_high_bytes")},
        {"throttle", report_count(status, "dirty_throttle_bytes")},
        {"low", report_count(status, "dirty_low_bytes")},
    };
    bool is_durable = report_is_durable(status);
    struct graph graph = {
        disk, SERIES_DIRTY, INK_DIRTY, 0, is_durable ? marks : &budget, is_durable ? COUNT_OF(marks) : 1};
    graph.top_value = MAX(graph.marks[0].value, draw_graph_peak(disk, SERIES_DIRTY));
    return draw_titled(&graph, is_durable ? "Unwritten" : "In RAM", row, rows);
}

static void draw_graphs(const struct disk_history *disk, int row, int rows)
{
    bool has_stores = report_has_stores(disk->status);
    int rate_count = has_stores ? 3 : 2;
    int rate_rows = rows >= 2 * rate_count + 3 ? MAX(2, rows / (rate_count + 2)) : 0;
    row = draw_level(disk, row, rows - rate_count * rate_rows);

    /* Both graphs of writes have one scale, to show whether the stores keep up. */
    uint64_t write_peak = MAX(draw_graph_peak(disk, SERIES_WRITTEN), draw_graph_peak(disk, SERIES_STORED));
    struct graph writes = {.disk = disk, .series = SERIES_WRITTEN, .ink = INK_WRITE, .top_value = write_peak};
    row = draw_titled(&writes, "Written by clients", row, rate_rows);
    writes.series = SERIES_STORED;
    row = draw_titled(&writes, "Written to stores", row, has_stores ? rate_rows : 0);
    const struct graph reads = {
        .disk = disk, .series = SERIES_READ, .ink = INK_READ, .top_value = draw_graph_peak(disk, SERIES_READ)};
    draw_titled(&reads, "Read by clients", row, rate_rows);
}

static void draw_chosen(const struct disk_history *disk, int row)
{
    if (!report_has_answered(disk->status)) {
        const char *trouble = report_text(disk->status, "trouble");
        draw_text(row, 0, alarm_if(true), "%s",
                  *trouble ? trouble : "Its worker does not answer; it may be starting, or suspended.");
        return;
    }
    row = draw_facts(row, disk->status);
    draw_graphs(disk, row, LINES - 1 - row);
}

void view_draw(const struct history *history, size_t chosen)
{
    erase();
    if (history->count == 0) {
        draw_text(0, 0, A_NORMAL, "No disk is running; \"weir mount\" or \"weir serve\" starts one.");
        draw_text(MAX(LINES - 1, 1), 0, A_DIM, "q: quit");
    } else {
        draw_chosen(history->disks[chosen], draw_list(history, chosen) + 1);
        draw_text(MAX(LINES - 1, 2), 0, A_DIM, "q: quit   up, down: disk %zu of %zu%*s", chosen + 1, history->count,
                  COLS, "");
    }
    refresh();
}
