#include "scratch.h"

#include "base/base.h"

#include <errno.h>
#include <string.h>

typedef int parser(const char *text, uint64_t *value, struct failure *failure);

static void expect_parsed(parser *parse, const char *text, uint64_t expected)
{
    struct failure failure = {""};
    uint64_t value = 1;
    int error = parse(text, &value, &failure);
    assert_string_equal(failure.text, "");
    assert_int_equal(error, 0);
    assert_int_equal(value, expected);
}

static void expect_refusal(parser *parse, const char *text, int code, const char *cause)
{
    struct failure failure = {""};
    uint64_t value = 7;
    assert_int_equal(parse(text, &value, &failure), -code);
    assert_int_equal(value, 7);
    assert_contains(failure.text, cause);
    assert_int_equal(strncmp(failure.text + 1, text, MIN(strlen(text), 64)), 0);
}

static void sizes_are_exact(void **state)
{
    (void)state;
    expect_parsed(units_parse_size, "0", 0);
    expect_parsed(units_parse_size, "010", 10);
    expect_parsed(units_parse_size, "512B", 512);
    expect_parsed(units_parse_size, "64k", 64 * KIB);
    expect_parsed(units_parse_size, "64MB", 64 * MIB);
    expect_parsed(units_parse_size, "1.5gIb", 1536 * MIB);
    expect_parsed(units_parse_size, "8 TiB", 8192 * GIB);
    expect_parsed(units_parse_size, ".5K", 512);
    expect_parsed(units_parse_size, "1.1K", 1126);
    expect_parsed(units_parse_size, "0.99999999999999999999999999T", 1024 * GIB - 1);
    expect_parsed(units_parse_size, "8388607.9999999999999999T", INT64_MAX);
}

static void bad_sizes_name_their_cause(void **state)
{
    (void)state;
    const char *junk[] = {"",       ".",   "G",   "banana", "1e3", "0x10", "1,5G",
                          "1.2.3M", "1GG", "1Gi", " 1",     "1 ",  "+1",   "50%"};
    for (size_t i = 0; i < COUNT_OF(junk); i++)
        expect_refusal(units_parse_size, junk[i], EINVAL, "is not a size");
    expect_refusal(units_parse_size, "-1G", EINVAL, "negative");
    expect_refusal(units_parse_size, "1.5", EINVAL, "fraction of a byte");
    expect_refusal(units_parse_size, "0.0001K", ERANGE, "less than a byte");
    expect_refusal(units_parse_size, "8388608T", ERANGE, "too large");
    expect_refusal(units_parse_size, "16777216T", ERANGE, "too large");
    expect_refusal(units_parse_size, "18446744073709551617", ERANGE, "too large");
    char digits[5000] = "";
    memset(digits, '9', sizeof digits - 1);
    expect_refusal(units_parse_size, digits, ERANGE, "too large");
}

static int share_of_8g(const char *text, uint64_t *bytes, struct failure *failure)
{
    return units_parse_share(text, 8 * GIB, bytes, failure);
}

static int share_of_most(const char *text, uint64_t *bytes, struct failure *failure)
{
    return units_parse_share(text, UINT64_MAX, bytes, failure);
}

static void shares_are_sizes_or_percentages(void **state)
{
    (void)state;
    expect_parsed(share_of_8g, "12.5%", GIB);
    expect_parsed(share_of_8g, "33%", 8 * GIB * 33 / 100);
    expect_parsed(share_of_8g, "100.0%", 8 * GIB);
    expect_parsed(share_of_8g, "16G", 16 * GIB);
    expect_parsed(share_of_most, "100%", UINT64_MAX);
    expect_parsed(share_of_most, "50%", UINT64_MAX / 2);
    expect_refusal(share_of_8g, "100.01%", ERANGE, "at most 100%");
    expect_refusal(share_of_8g, "0.0000000001%", ERANGE, "less than a byte");
    expect_refusal(share_of_8g, "-5%", EINVAL, "negative");
    expect_refusal(share_of_8g, "%", EINVAL, "25%");
}

static void bare_durations_are_seconds(void **state)
{
    (void)state;
    expect_parsed(units_parse_duration, "5", 5 * SECOND_NS);
    expect_parsed(units_parse_duration, "0.1", 100 * MILLISECOND_NS);
    expect_parsed(units_parse_duration, "200ms", 200 * MILLISECOND_NS);
    expect_parsed(units_parse_duration, "1.5s", 1500 * MILLISECOND_NS);
    expect_parsed(units_parse_duration, "2m", 120 * SECOND_NS);
    expect_parsed(units_parse_duration, "1h", 3600 * SECOND_NS);
    expect_refusal(units_parse_duration, "5G", EINVAL, "is not a duration");
    expect_refusal(units_parse_duration, "-1s", EINVAL, "negative");
    expect_refusal(units_parse_duration, "9999999999", ERANGE, "too large");
}

static void figures_are_rounded_for_people(void **state)
{
    (void)state;
    assert_string_equal(units_format_size(0).text, "0 B");
    assert_string_equal(units_format_size(1023).text, "1023 B");
    assert_string_equal(units_format_size(1536).text, "1.5 KiB");
    assert_string_equal(units_format_size(MIB - 1).text, "1 MiB");
    assert_string_equal(units_format_size(256 * MIB).text, "256 MiB");
    assert_string_equal(units_format_size(UINT64_MAX).text, "16 EiB");
    assert_string_equal(units_format_duration(0).text, "0s");
    assert_string_equal(units_format_duration(200 * MILLISECOND_NS).text, "200ms");
    assert_string_equal(units_format_duration(SECOND_NS - 1).text, "1s");
    assert_string_equal(units_format_duration(1500 * MILLISECOND_NS).text, "1.5s");
    assert_string_equal(units_format_duration(125 * SECOND_NS).text, "2m 5s");
    assert_string_equal(units_format_duration(3600 * SECOND_NS).text, "1h");
    assert_string_equal(units_format_duration(UINT64_MAX).text, "213503d 23h");
}

static void a_backoff_doubles_up_to_its_longest_pause(void **state)
{
    (void)state;
    assert_int_equal(backoff_next_ns(0, 10, 50), 10);
    assert_int_equal(backoff_next_ns(10, 10, 50), 20);
    assert_int_equal(backoff_next_ns(40, 10, 50), 50);
    assert_int_equal(backoff_next_ns(0, 10, 5), 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_exact),
        cmocka_unit_test(bad_sizes_name_their_cause),
        cmocka_unit_test(shares_are_sizes_or_percentages),
        cmocka_unit_test(bare_durations_are_seconds),
        cmocka_unit_test(figures_are_rounded_for_people),
        cmocka_unit_test(a_backoff_doubles_up_to_its_longest_pause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
