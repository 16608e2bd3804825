/* The loop of `weir top`: it samples the disks, reads keys, and redraws. */
#include "cli/top/top.h"

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "cli/client/client.h"
#include "cli/top/internal.h"

#include <curses.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <term.h>
#include <unistd.h>

#define LEAST_INTERVAL_NS (50 * MILLISECOND_NS)
#define MOST_INTERVAL_NS (3600 * SECOND_NS)

/* How long to wait for a server. It is short, because keys are not read meanwhile. */
enum { TIMEOUT_MS = 500 };

struct top {
    uint64_t interval_ns;
    struct history history;
    char wanted[NAME_MAX]; /* the chosen disk, by name, so that it stays chosen while others come and go */
};

static int take_interval(void *context, const char *name, const char *value, struct failure *failure)
{
    struct top *top = context;
    struct failure cause;
    if (units_parse_duration(value, &top->interval_ns, &cause) < 0)
        return fail(failure, EINVAL, "--%s: %s", name, cause.text);
    if (top->interval_ns < LEAST_INTERVAL_NS || top->interval_ns > MOST_INTERVAL_NS)
        return fail(failure, EINVAL, "--%s: \"%.200s\" is out of range; give from 50ms to 1h", name, value);
    return 0;
}

static size_t chosen_index(const struct top *top)
{
    size_t index = history_find(&top->history, top->wanted);
    return index < top->history.count ? index : 0;
}

static void choose(struct top *top, size_t index)
{
    if (index < top->history.count)
        (void)snprintf(top->wanted, sizeof top->wanted, "%s", report_text(top->history.disks[index]->status, "name"));
}

static int take_sample(struct top *top, struct failure *failure)
{
    json_t *statuses;
    int error = client_survey_within(TIMEOUT_MS, &statuses, failure);
    if (error)
        return error;
    bool updated = history_update(&top->history, statuses, clock_now_ns());
    json_decref(statuses);
    choose(top, chosen_index(top));
    return updated ? 0 : fail_out_of_memory(failure);
}

/* Waits for keys or a change of the window size, at most until the deadline. Returns false when top should end. */
static bool take_keys(struct top *top, uint64_t deadline_ns)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    uint64_t now_ns = clock_now_ns();
    if (poll(&input, 1, (int)divide_up(deadline_ns - MIN(deadline_ns, now_ns), MILLISECOND_NS)) > 0 &&
        input.revents != POLLIN)
        return false;
    for (int key; (key = getch()) != ERR;) {
        if (key == 'q' || key == 'Q')
            return false;
        if (key == KEY_DOWN || key == 'j')
            choose(top, chosen_index(top) + 1);
        else if (key == KEY_UP || key == 'k')
            choose(top, chosen_index(top) - 1);
        else if (key == '\f')
            clearok(curscr, true);
    }
    return true;
}

static int watch(struct top *top, struct failure *failure)
{
    cbreak();
    noecho();
    nodelay(stdscr, true);
    keypad(stdscr, true);
    curs_set(0);
    view_prepare_colors();
    uint64_t due_ns = 0;
    do {
        if (clock_now_ns() >= due_ns) {
            int error = take_sample(top, failure);
            if (error)
                return error;
            due_ns = clock_now_ns() + top->interval_ns;
        }
        view_draw(&top->history, chosen_index(top));
    } while (take_keys(top, due_ns));
    return 0;
}

static bool can_move_cursor(void)
{
    int ignored;
    if (setupterm(NULL, STDOUT_FILENO, &ignored) != OK)
        return false;
    bool can = tigetstr("cup");
    del_curterm(cur_term);
    return can;
}

static int watch_on_terminal(struct top *top, struct failure *failure)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return fail(failure, ENOTTY, "top needs a terminal; in a script or a pipe, use \"weir status\"");
    SCREEN *screen = can_move_cursor() ? newterm(NULL, stdout, stdin) : NULL;
    const char *type = getenv("TERM");
    if (!screen)
        return fail(failure, ENOTSUP,
                    "cannot draw on a terminal of the type \"%.200s\"; set TERM, or use \"weir status\"",
                    type ? type : "");
    int error = watch(top, failure);
    endwin();
    delscreen(screen);
    return error;
}

static int run_top(int argc, char **argv, struct failure *failure)
{
    static const struct flag flags[] = {{"interval", "TIME", "between samples (1s)"}};
    struct top top = {.interval_ns = SECOND_NS};
    struct arguments arguments = {&command_top, flags, COUNT_OF(flags), take_interval, .context = &top};
    int error = arguments_parse_names(&arguments, argc, argv, 0, 1, failure);
    if (!error && arguments.operand_count > 0)
        error = client_name_of(arguments.operands[0], top.wanted, sizeof top.wanted, failure);
    if (!error)
        error = watch_on_terminal(&top, failure);
    history_free(&top.history);
    return error;
}

const struct command command_top = {
    .name = "top",
    .synopsis = "[NAME] [options]",
    .summary = "watch the disks live, with graphs",
    .examples = "  weir top\n"
                "  weir top weir0 --interval 200ms\n",
    .details = "Lists every disk, and graphs one: its unwritten data against the marks that\n"
               "govern it, and its throughput. The arrow keys choose a disk, and q quits.\n",
    .run = run_top,
};
