#include "core/arena/cold_copy.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { MARGIN_BYTES = 128, MOST_BYTES = COLD_LONG_BYTES + 300, ROOM_BYTES = MOST_BYTES + 2 * MARGIN_BYTES };

static void copies_exactly_its_range_at_every_length(void **state)
{
    (void)state;
    char from[ROOM_BYTES], to[ROOM_BYTES], expected[ROOM_BYTES];
    unsigned seed = 1;
    for (size_t at = 0; at < ROOM_BYTES; at++)
        from[at] = (char)(rand_r(&seed) | 1);
    for (size_t length = 0; length <= MOST_BYTES; length++) {
        size_t source = (size_t)rand_r(&seed) % MARGIN_BYTES, target = (size_t)rand_r(&seed) % MARGIN_BYTES;
        memset(to, 0, sizeof to);
        memset(expected, 0, sizeof expected);
        memcpy(expected + target, from + source, length);
        cold_copy(to + target, from + source, length);
        assert_int_equal(memcmp(to, expected, sizeof to), 0);
    }
}

static void copies_long_runs(void **state)
{
    (void)state;
    static char from[8 * COLD_LONG_BYTES], to[sizeof from];
    unsigned seed = 1;
    for (size_t at = 0; at < sizeof from; at++)
        from[at] = (char)(rand_r(&seed) | 1);
    for (size_t length = COLD_LONG_BYTES; length < sizeof from - 1; length += 1021) {
        memset(to, 0, sizeof to);
        cold_copy(to, from + 1, length);
        assert_int_equal(memcmp(to, from + 1, length), 0);
        assert_int_equal(to[length], 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(copies_exactly_its_range_at_every_length),
                                       cmocka_unit_test(copies_long_runs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
