#include "scratch.h"

#include "base/base.h"
#include "store/store.h"

#include <stdlib.h>

enum { MAX_PIECES = 12, SEEDS = 500 };

static void expect_equal(uint64_t actual, uint64_t expected, unsigned seed)
{
    if (actual != expected)
        print_error("seed %u\n", seed);
    assert_int_equal(actual, expected);
}

/* `dealt` is how much each member held before the piece that starts at disk_start. */
static void check_byte(const struct layout *layout, const uint64_t *dealt, unsigned member, uint64_t disk_start,
                       uint64_t within, unsigned seed)
{
    struct place place = layout_locate(layout, disk_start + within);
    expect_equal(place.member, member, seed);
    expect_equal(place.offset, dealt[member] + within, seed);
    expect_equal(place.run_bytes, layout->stripe_bytes - within, seed);
    expect_equal(layout_disk_offset(layout, member, place.offset), disk_start + within, seed);
    for (unsigned other = 0; other < layout->member_count; other++)
        expect_equal(layout_bytes_before(layout, other, disk_start + within),
                     dealt[other] + (other == member ? within : 0), seed);
}

/* The model deals pieces round the table, passing over members that are full. */
static void check_seed(unsigned seed)
{
    unsigned short random[3] = {0, 0, (unsigned short)seed};
    unsigned count = 2 + nrand48(random) % (seed % 8 ? 4 : LAYOUT_MAX_MEMBERS - 1);
    uint64_t stripe_bytes = (seed % 3 ? 4 * KIB : 64 * GIB) * (1 + nrand48(random) % 7);
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS] = {0};
    for (unsigned member = 0; member < count; member++)
        member_bytes[member] = stripe_bytes * (1 + nrand48(random) % MAX_PIECES) + nrand48(random) % stripe_bytes;
    struct layout layout;
    layout_init(&layout, member_bytes, count, stripe_bytes);

    uint64_t dealt[LAYOUT_MAX_MEMBERS] = {0};
    uint64_t disk_bytes = 0;
    for (unsigned turn = 0; turn < MAX_PIECES * count; turn++) {
        unsigned member = turn % count;
        if (dealt[member] + stripe_bytes > member_bytes[member])
            continue;
        const uint64_t samples[] = {0, (uint64_t)(erand48(random) * (double)stripe_bytes), stripe_bytes - 1};
        for (size_t i = 0; i < COUNT_OF(samples); i++)
            check_byte(&layout, dealt, member, disk_bytes, samples[i], seed);
        dealt[member] += stripe_bytes;
        disk_bytes += stripe_bytes;
    }
    expect_equal(layout.size_bytes, disk_bytes, seed);
    for (unsigned member = 0; member < count; member++)
        expect_equal(layout_bytes_before(&layout, member, disk_bytes), dealt[member], seed);
}

static void stripes_match_dealing_by_turns(void **state)
{
    (void)state;
    for (unsigned seed = 0; seed < SEEDS; seed++)
        check_seed(seed);
}

static void one_store_is_the_disk_to_its_last_byte(void **state)
{
    (void)state;
    const uint64_t bytes = 10001;
    struct layout layout;
    layout_init(&layout, &bytes, 1, 4096);
    assert_int_equal(layout.size_bytes, bytes);
    for (uint64_t offset = 0; offset < bytes; offset++)
        check_byte(&layout, (const uint64_t[LAYOUT_MAX_MEMBERS]){0}, 0, 0, offset, 0);
    assert_int_equal(layout_bytes_before(&layout, 0, bytes), bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stripes_match_dealing_by_turns),
        cmocka_unit_test(one_store_is_the_disk_to_its_last_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
