/* An overlay's map against a plain array, across the edges of its chunks. */
#include "store/overlay/map.h"
#include "store/overlay/overlay.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

enum { CHUNK_PAGES = 16384, PAGES = 3 * CHUNK_PAGES + 77 };
#define SIZE_BYTES (PAGES * MAP_PAGE_BYTES - 100)

/* A page at or beside the edge of a chunk, or anywhere. */
static uint64_t choose_page(unsigned *seed)
{
    uint64_t edge = (uint64_t)rand_r(seed) % 5 * CHUNK_PAGES;
    const uint64_t choices[] = {edge, edge, edge + 1, edge - MIN(edge, 1), (uint64_t)rand_r(seed) % PAGES};
    uint64_t page = choices[(size_t)rand_r(seed) % COUNT_OF(choices)];
    return MIN(page, PAGES);
}

static void expect_same(const struct map *map, const uint8_t *model)
{
    uint64_t written_pages = 0;
    for (uint64_t page = 0, end; page < PAGES; page = end) {
        for (end = page; end < PAGES && model[end] == model[page];)
            end++;
        assert_int_equal(map_get(map, page), model[page]);
        assert_int_equal(map_run_end(map, page, PAGES), end);
        written_pages += model[page] == PAGE_WRITTEN ? end - page : 0;
    }
    assert_int_equal(map->written_pages, written_pages);
}

static void test_it_matches_an_array_and_outlasts_its_mapping(void **state)
{
    (void)state;
    static uint8_t model[PAGES];
    struct failure failure;
    struct map map = {0};
    int fd = overlay_create_map(SIZE_BYTES, &failure);
    assert_int_equal(map_open(&map, fd, SIZE_BYTES), 0);
    unsigned seed = 1;
    for (int round = 0; round < 100; round++) {
        uint64_t one = choose_page(&seed), other = choose_page(&seed);
        enum page_state new_state = (unsigned)rand_r(&seed) % 3;
        map_set(&map, MIN(one, other), MAX(one, other), new_state);
        memset(model + MIN(one, other), (int)new_state, MAX(one, other) - MIN(one, other));
        if (round % 10 == 0) {
            map_close(&map);
            assert_int_equal(map_open(&map, fd, SIZE_BYTES), 0);
        }
        expect_same(&map, model);
    }

    /* Only the page of the chunks' own bytes is left once no chunk needs a table. */
    struct stat file;
    map_set(&map, 0, PAGES, PAGE_BASE);
    assert_int_equal(fstat(fd, &file), 0);
    assert_in_range(file.st_blocks * 512, 0, sysconf(_SC_PAGESIZE));
    map_close(&map);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_it_matches_an_array_and_outlasts_its_mapping)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
