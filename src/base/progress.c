/* Draws the progress bar of a sync or a stop. */
#include "base/base.h"

#include <sys/ioctl.h>
#include <unistd.h>

#define ERASE_REST_OF_LINE "\033[K"

static const char full_bar[] = "########################";
enum { BAR_COLUMNS = sizeof full_bar - 1, USUAL_COLUMNS = 80 };

bool progress_is_wanted(void)
{
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    return isatty(STDERR_FILENO) && (foreground < 0 || foreground == getpgrp());
}

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : USUAL_COLUMNS;
}

/* By time where that is known, since a byte of zeroes may cost nothing, or as much as a byte of data. */
static unsigned percent_done(struct progress *progress, const struct progress_left *left)
{
    uint64_t left_bytes = left->data_bytes + left->zeroing_bytes;
    progress->most_bytes = MAX(progress->most_bytes, left_bytes);
    if (left->sync_ns == NEVER_NS || left->sync_ns == 0)
        return (unsigned)(100 - divide_up(100 * left_bytes, MAX(progress->most_bytes, 1)));
    progress->longest_ns = MAX(progress->longest_ns, left->sync_ns);
    return (unsigned)(100 - 100 * ((double)left->sync_ns / (double)progress->longest_ns));
}

void progress_draw(struct progress *progress, const struct progress_left *left)
{
    unsigned percent = percent_done(progress, left);
    char zeroes[64] = "", time_left[64] = "";
    if (left->zeroing_bytes > 0)
        (void)snprintf(zeroes, sizeof zeroes, " and %s of zeroes", units_format_size(left->zeroing_bytes).text);
    if (left->sync_ns != NEVER_NS && left->sync_ns > 0)
        (void)snprintf(time_left, sizeof time_left, ", about %s",
                       units_format_duration(round_up(left->sync_ns, SECOND_NS)).text);

    /* The bar gives way to the words, so that the time still fits on a terminal of the usual width. */
    int bar_columns = left->zeroing_bytes > 0 ? BAR_COLUMNS / 3 : BAR_COLUMNS;
    char line[256];
    (void)snprintf(line, sizeof line, "writing %3u%% [%-*.*s] %s%s left%s", percent, bar_columns,
                   (int)percent * bar_columns / 100, full_bar, units_format_size(left->data_bytes).text, zeroes,
                   time_left);
    /* A line that wrapped could not be drawn over. */
    (void)fprintf(stderr, "\r%.*s" ERASE_REST_OF_LINE, terminal_columns() - 1, line);
    progress->drawn = true;
}

void progress_erase(struct progress *progress)
{
    if (progress->drawn)
        (void)fputs("\r" ERASE_REST_OF_LINE, stderr);
    progress->drawn = false;
}
