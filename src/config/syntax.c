/*
 * Reads an INI file as headings and keys, without knowing what they mean.
 *
 * The inih library gets its lines from next_line, which hides three things from it. It hides headings, because inih
 * cuts long ones short and does not report empty sections. It hides indentation, which inih takes to continue a value.
 * And it hides comments, because inih would also find them inside quotes.
 */
#include "config/private.h"

#include <errno.h>
#include <ini.h>
#include <string.h>

#define SPACES " \t\f\v"
#define NO_BREAK_SPACE "\xc2\xa0" /* which text copied from a web page often has */
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Bounds the time that a wrong file, or an endless one, can take. */
enum { MAX_LINES = 100000 };

struct parser {
    FILE *file;
    struct config_listener *listener;
    struct failure *failure;
    int error;
};

static bool is_quote(char letter)
{
    return letter == '"' || letter == '\'';
}

static char *skip_spaces(char *text)
{
    for (text += strspn(text, SPACES); strncmp(text, NO_BREAK_SPACE, 2) == 0; text += strspn(text, SPACES))
        text += 2;
    return text;
}

static char *trim(char *text)
{
    text = skip_spaces(text);
    char *end = text;
    for (char *at = text; *at; at = skip_spaces(end))
        end = at + 1;
    *end = '\0';
    return text;
}

char *config_unwrap(char *text)
{
    text = trim(text);
    size_t length = strlen(text);
    if (length < 2 || !is_quote(text[0]) || text[length - 1] != text[0])
        return text;
    text[length - 1] = '\0';
    return text + 1;
}

/* A comment begins at a # or ; that starts the line or follows a space, unless that is inside a quoted value. */
static int cut_comment(char *line, struct failure *failure)
{
    char *separator = line + strcspn(line, "=:");
    const char *value = *separator ? skip_spaces(separator + 1) : NULL;
    for (char *at = line; *at; at++) {
        if (at == value && is_quote(*at)) {
            at = strchr(at + 1, *at);
            if (!at)
                return fail(failure, EINVAL, "the quote is not closed; end the value with %c", *value);
            char next = *skip_spaces(at + 1);
            if (next && next != '#' && next != ';')
                return fail(failure, EINVAL, "text follows the closing quote; put quotes round the whole value");
            at[1] = '\0';
        } else if ((*at == '#' || *at == ';') && (at == line || strchr(SPACES "]", at[-1]))) {
            *at = '\0';
            break;
        }
    }
    return 0;
}

/* A line ends with LF, CRLF or CR. */
static int read_line(FILE *file, char line[CONFIG_LINE_MAX + 1], struct failure *failure)
{
    size_t length = 0;
    for (int byte; (byte = getc(file)) != EOF && byte != '\n'; line[length++] = (char)byte) {
        if (byte == '\r') {
            if ((byte = getc(file)) != '\n')
                (void)ungetc(byte, file);
            break;
        }
        if (byte == '\0')
            return fail(failure, EINVAL, "this is UTF-16, or not text at all; save the file as UTF-8");
        if (length == CONFIG_LINE_MAX)
            return fail(failure, EINVAL, "the line is longer than %d bytes; shorten it", CONFIG_LINE_MAX);
    }
    line[length] = '\0';
    return ferror(file) ? fail(failure, EIO, "cannot read it: %s", strerror(errno)) : 0;
}

static int take_heading(const struct parser *parser, char *text)
{
    char *end = strchr(text, ']');
    if (!end || end[1])
        return fail(parser->failure, EINVAL, "\"%.200s\" is not a heading; write [weir] or [disk NAME] on a line alone",
                    text);
    *end = '\0';
    return parser->listener->heading(parser->listener, trim(text + 1), parser->failure);
}

static int prepare_line(const struct parser *parser, char *result, size_t room)
{
    if (++parser->listener->line > MAX_LINES)
        return fail(parser->failure, EINVAL, "the file has more than %d lines; check that it is the right one",
                    MAX_LINES);
    char line[CONFIG_LINE_MAX + 1] = "";
    int error = read_line(parser->file, line, parser->failure);
    if (error)
        return error;
    char *text = line + (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) ? 0 : strlen(BYTE_ORDER_MARK));
    text = skip_spaces(text);
    error = cut_comment(text, parser->failure);
    text = trim(text);
    (void)snprintf(result, room, "%s\n", *text == '[' ? "" : text);
    return error || *text != '[' ? error : take_heading(parser, text);
}

static char *next_line(char *line, int room, void *context)
{
    struct parser *parser = context;
    if (parser->error || feof(parser->file))
        return NULL;
    parser->error = prepare_line(parser, line, (size_t)room);
    return parser->error ? NULL : line;
}

static int take_pair(void *context, const char *section, const char *key, const char *value)
{
    (void)section;
    struct parser *parser = context;
    char name[CONFIG_LINE_MAX + 1], copy[CONFIG_LINE_MAX + 1];
    (void)snprintf(name, sizeof name, "%s", key);
    (void)snprintf(copy, sizeof copy, "%s", value ? value : "");
    parser->error =
        parser->listener->key(parser->listener, trim(name), value ? config_unwrap(copy) : NULL, parser->failure);
    return !parser->error;
}

int config_parse(FILE *file, struct config_listener *listener, struct failure *failure)
{
    ini_max_line = CONFIG_LINE_MAX + sizeof "\r\n";
    ini_allow_inline_comments = false;
    ini_allow_no_value = true;
    struct parser parser = {.file = file, .listener = listener, .failure = failure};
    if (ini_parse_stream(next_line, &parser, take_pair, &parser) != 0 && !parser.error)
        return fail(failure, EINVAL, "cannot make sense of the file; write each line as KEY = VALUE");
    return parser.error;
}
