/* Messages for people: the text of a failure, and lines on standard error. */
#include "base/base.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

/* How long a line of a server's log waits for room in standard error. */
enum { LOG_TIMEOUT_MS = 100 };

/* A log limit allows this many lines at once, and after that one line in each period. */
enum { LIMIT_BURST = 6 };
#define LIMIT_PERIOD_NS (10 * SECOND_NS)

int fail(struct failure *failure, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(failure->text, sizeof failure->text, format, arguments);
    va_end(arguments);
    return -code;
}

int fail_out_of_memory(struct failure *failure)
{
    return fail(failure, ENOMEM, "out of memory");
}

/* UTF-8 has control characters of its own, U+0080 to U+009F, and terminals obey them. */
static bool starts_wide_control(const unsigned char *text)
{
    return text[0] == 0xc2 && text[1] >= 0x80 && text[1] <= 0x9f;
}

/* Copies one byte or control character to `out`, which has room for its longest escape, and moves *text past it. */
static size_t escape_next(const unsigned char **text, char *out, size_t room)
{
    bool wide = starts_wide_control(*text);
    unsigned char byte = (*text)[wide];
    *text += 1 + wide;
    if (wide)
        return (size_t)snprintf(out, room, "\\u%04x", byte);
    if (byte == '\n' || byte == '\t')
        return (size_t)snprintf(out, room, "\\%c", byte == '\n' ? 'n' : 't');
    if (byte < ' ' || byte == 0x7f)
        return (size_t)snprintf(out, room, "\\x%02x", byte);
    *out = (char)byte;
    return 1;
}

void log_line(const char *format, ...)
{
    int saved_errno = errno;
    char message[PIPE_BUF];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    char line[PIPE_BUF] = "weir: ";
    size_t length = strlen(line);
    const unsigned char *rest = (const unsigned char *)message;
    while (*rest && length + sizeof "\\u0000...\n" <= sizeof line)
        length += escape_next(&rest, line + length, sizeof line - length);
    length += (size_t)snprintf(line + length, sizeof line - length, "%s\n", *rest ? "..." : "");

    /* If standard error is gone there is nowhere to say so. */
    (void)TEMP_FAILURE_RETRY(write(STDERR_FILENO, line, length));
    errno = saved_errno;
}

__attribute__((format(printf, 3, 0))) static void log_for_disk(const char *disk_name, const char *mark,
                                                               const char *format, va_list arguments)
{
    int saved_errno = errno;
    char message[PIPE_BUF];
    (void)vsnprintf(message, sizeof message, format, arguments);

    struct timespec now;
    struct tm parts;
    char date[32];
    clock_gettime(CLOCK_REALTIME, &now);
    (void)strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    unsigned milliseconds = (unsigned)((uint64_t)now.tv_nsec / MILLISECOND_NS);
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, LOG_TIMEOUT_MS) != 0)
        log_line("%s.%03uZ %s: %s%s", date, milliseconds, disk_name, mark, message);
    errno = saved_errno;
}

void log_event(const char *disk_name, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_for_disk(disk_name, "", format, arguments);
    va_end(arguments);
}

void log_warning(const char *disk_name, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_for_disk(disk_name, LOG_WARNING_MARK, format, arguments);
    va_end(arguments);
}

uint64_t log_limit_due_ns(const struct log_limit *limit)
{
    return limit->paid_until_ns - MIN(limit->paid_until_ns, (LIMIT_BURST - 1) * LIMIT_PERIOD_NS);
}

void log_limit_count(struct log_limit *limit, uint64_t now_ns)
{
    limit->paid_until_ns = MAX(limit->paid_until_ns, now_ns) + LIMIT_PERIOD_NS;
}

bool log_limit_allows(struct log_limit *limit)
{
    uint64_t now_ns = clock_now_ns();
    if (now_ns < log_limit_due_ns(limit))
        return false;
    log_limit_count(limit, now_ns);
    return true;
}
