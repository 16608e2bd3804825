/* Any bytes as the list of --warm-start: the runs that come out are in order, and survive being written again. */
#include "runtime/warm_list.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct bytes {
    char *data;
    size_t size;
};

/* Writes the runs that can be read as a new list, and returns whether the old one was whole. */
static bool rewrite(struct bytes old, struct bytes *new)
{
    FILE *from = fmemopen(old.data, old.size, "r"), *to = open_memstream(&new->data, &new->size);
    assert(from && to);
    struct warm_list reading, writing = warm_list_begin(to);
    struct cached_run run;
    int result = warm_list_rewind(&reading, from);
    for (uint64_t end_page = 0; result >= 0 && (result = warm_list_next(&reading, &run)) > 0;) {
        assert(run.pages.start >= end_page && run.pages.start < run.pages.end && run.heat < HEAT_LEVELS);
        assert(run.pages.end <= DISK_MAX_BYTES / FRAME_BYTES);
        end_page = run.pages.end;
        warm_list_add(&writing, run);
    }
    warm_list_end(&writing);
    (void)fclose(from);
    (void)fclose(to);
    return result == 0;
}

static bool are_equal(struct bytes one, struct bytes other)
{
    return one.size == other.size && memcmp(one.data, other.data, one.size) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes given = {(char *)data, size}, first, second;
    bool is_whole = rewrite(given, &first);
    assert(is_whole == are_equal(given, first));
    /* No mutation would get past the checksum, but the list that was written again has the right one. */
    is_whole = rewrite(first, &second);
    assert(is_whole && are_equal(first, second));
    free(first.data);
    free(second.data);
    return 0;
}
