#include "server/progress.h"

#include "base/units.h"

#include <stdio.h>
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

void progress_draw(struct progress *progress, uint64_t left_bytes, uint64_t bytes_per_second)
{
    progress->total_bytes = MAX(progress->total_bytes, left_bytes);
    uint64_t percent = 100 - divide_up(100 * left_bytes, MAX(progress->total_bytes, 1));
    char time_left[64] = "";
    if (bytes_per_second > 0 && left_bytes > 0)
        (void)snprintf(time_left, sizeof time_left, ", about %s",
                       units_format_duration(divide_up(left_bytes, bytes_per_second) * SECOND_NS).text);

    char line[160];
    (void)snprintf(line, sizeof line, "writing %3u%% [%-*.*s] %s left%s", (unsigned)percent, BAR_COLUMNS,
                   (int)(percent * BAR_COLUMNS / 100), full_bar, units_format_size(left_bytes).text, time_left);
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
