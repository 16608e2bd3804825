#include "scratch.h"

#include "base/base.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 4, LINES_EACH = 200 };

/* Returns what `speak` wrote to standard error. */
static FILE *capture(void *(*speak)(void *), const char *text, size_t thread_count)
{
    FILE *file = fopen("log", "a+");
    assert_non_null(file);
    int saved = dup(STDERR_FILENO);
    dup2(fileno(file), STDERR_FILENO);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < thread_count; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, speak, (void *)text), 0);
    for (size_t i = 0; i < thread_count; i++)
        pthread_join(threads[i], NULL);
    dup2(saved, STDERR_FILENO);
    close(saved);
    rewind(file);
    return file;
}

static void *say_once(void *text)
{
    log_line("%s", (const char *)text);
    return NULL;
}

static void *say_often(void *text)
{
    for (int i = 0; i < LINES_EACH; i++)
        say_once(text);
    return NULL;
}

static void control_characters_are_escaped(void **state)
{
    (void)state;
    FILE *file = capture(say_once, "a\nb\t\033[2J\177 \xc2\x9b caf\xc3\xa9 \xc2\xa3", 1);
    char line[128];
    assert_string_equal(fgets(line, sizeof line, file), "weir: a\\nb\\t\\x1b[2J\\x7f \\u009b caf\xc3\xa9 \xc2\xa3\n");
    fclose(file);
}

static void a_long_message_is_cut_to_one_write(void **state)
{
    (void)state;
    char text[3 * PIPE_BUF] = "";
    memset(text, '\1', sizeof text - 1);
    FILE *file = capture(say_once, text, 1);
    size_t length = fread(text, 1, sizeof text, file);
    fclose(file);
    assert_in_range(length, PIPE_BUF - 16, PIPE_BUF);
    assert_memory_equal(text + length - 8, "\\x01...\n", 8);
}

static void lines_stay_whole_under_threads(void **state)
{
    (void)state;
    FILE *file = capture(say_often, "one whole line", THREADS);
    int count = 0;
    for (char line[128]; fgets(line, sizeof line, file); count++)
        assert_string_equal(line, "weir: one whole line\n");
    fclose(file);
    assert_int_equal(count, THREADS * LINES_EACH);
}

static void errno_survives_a_closed_stream(void **state)
{
    (void)state;
    int saved = dup(STDERR_FILENO);
    close(STDERR_FILENO);
    errno = ENOSPC;
    log_line("unheard");
    int after = errno;
    dup2(saved, STDERR_FILENO);
    close(saved);
    assert_int_equal(after, ENOSPC);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(control_characters_are_escaped),
        SCRATCH_TEST(a_long_message_is_cut_to_one_write),
        SCRATCH_TEST(lines_stay_whole_under_threads),
        cmocka_unit_test(errno_survives_a_closed_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
