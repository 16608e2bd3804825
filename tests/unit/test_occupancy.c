/* The record of which chunks hold frames, against a plain list of pages. */
#include "core/cache/state.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { FRAMES = 300, STEPS = 20000 };

static uint64_t random_below(uint64_t bound)
{
    return ((uint64_t)random() << 31 | (uint64_t)random()) % bound;
}

/* Pages bunch at every scale, so that the trees of some regions grow deep. */
static uint64_t random_page(uint64_t disk_pages)
{
    return random_below((disk_pages >> random_below(40)) + 1) % disk_pages;
}

static struct span expected_next(const uint64_t *pages, size_t count, struct span range)
{
    uint64_t first = UINT64_MAX;
    for (size_t at = 0; at < count; at++)
        if (round_down(pages[at], CHUNK_PAGES) + CHUNK_PAGES > range.start)
            first = MIN(first, round_down(pages[at], CHUNK_PAGES));
    if (first >= range.end)
        return (struct span){range.end, range.end};
    return (struct span){MAX(first, range.start), MIN(first + CHUNK_PAGES, range.end)};
}

/* Half way through, the disk grows to grown_pages. */
static void churn(uint64_t disk_pages, uint64_t grown_pages)
{
    struct occupancy occupancy;
    assert_true(occupancy_open(&occupancy, disk_pages, FRAMES));
    uint64_t pages[FRAMES];
    size_t count = 0;
    for (int step = 0; step < STEPS; step++) {
        if (step == STEPS / 2) {
            disk_pages = grown_pages;
            assert_true(occupancy_grow(&occupancy, disk_pages, FRAMES));
        }
        if (random_below(FRAMES) >= count) {
            pages[count] = random_page(disk_pages);
            occupancy_add(&occupancy, pages[count++]);
        } else {
            size_t at = random_below(count);
            occupancy_remove(&occupancy, pages[at]);
            pages[at] = pages[--count];
        }
        uint64_t start = random_page(disk_pages);
        struct span range = {start, start + 1 + random_page(disk_pages - start)};
        struct span found = occupancy_next(&occupancy, range), expected = expected_next(pages, count, range);
        assert_int_equal(found.start, expected.start);
        assert_int_equal(found.end, expected.end);
    }
    assert_in_range(occupancy.used_nodes, 1, FRAMES);
    occupancy_close(&occupancy);
}

static void finds_the_first_chunk_that_has_a_frame(void **state)
{
    (void)state;
    srandom(1);
    for (uint64_t disk_pages = 1; disk_pages <= UINT64_C(1) << 40; disk_pages *= 32) {
        churn(disk_pages, disk_pages);
        churn(disk_pages + 77, disk_pages + 77 + MIN(999 * disk_pages, UINT64_C(1) << 39));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(finds_the_first_chunk_that_has_a_frame)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
