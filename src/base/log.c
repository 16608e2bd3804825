/* Messages for people: the text of a failure, and lines on standard error. */
#include "base/base.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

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
