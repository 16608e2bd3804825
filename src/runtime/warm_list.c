/* Encoding and decoding the list of --warm-start. Nothing that is decoded is trusted. */
#include "runtime/warm_list.h"

#include <endian.h>
#include <xxhash.h>

#define MAGIC UINT64_C(0x4d52415752494557) /* "WEIRWARM" */

/* A run is one word: from the lowest bit, its first page, its number of pages and its heat. A word of 0 ends them. */
enum { VERSION = 1, PAGE_BITS = 40, COUNT_BITS = 22, MOST_RUN_PAGES = (1 << COUNT_BITS) - 1 };

#define PAGES_END (UINT64_C(1) << PAGE_BITS)

_Static_assert(DISK_MAX_BYTES / FRAME_BYTES <= PAGES_END, "a run can start at any page");
_Static_assert(HEAT_LEVELS == 1 << (64 - PAGE_BITS - COUNT_BITS), "the bits that are left hold exactly the heats");

static void put_word(struct warm_list *list, uint64_t value)
{
    uint64_t word = htole64(value);
    list->checksum = XXH3_64bits_withSeed(&word, sizeof word, list->checksum);
    (void)fwrite(&word, sizeof word, 1, list->file);
}

static bool get_word(struct warm_list *list, uint64_t *value)
{
    uint64_t word;
    if (fread(&word, sizeof word, 1, list->file) != 1)
        return false;
    list->checksum = XXH3_64bits_withSeed(&word, sizeof word, list->checksum);
    *value = le64toh(word);
    return true;
}

struct warm_list warm_list_begin(FILE *file)
{
    struct warm_list list = {.file = file};
    put_word(&list, MAGIC);
    put_word(&list, VERSION);
    return list;
}

void warm_list_add(struct warm_list *list, struct cached_run run)
{
    ASSERT(run.pages.start >= list->end_page && run.pages.end <= PAGES_END);
    list->end_page = run.pages.end;
    for (uint64_t page = run.pages.start; page < run.pages.end; page += MOST_RUN_PAGES) {
        uint64_t count = MIN(run.pages.end - page, MOST_RUN_PAGES);
        put_word(list, page | count << PAGE_BITS | (uint64_t)run.heat << (PAGE_BITS + COUNT_BITS));
    }
}

void warm_list_end(struct warm_list *list)
{
    put_word(list, 0);
    put_word(list, list->checksum);
}

int warm_list_rewind(struct warm_list *list, FILE *file)
{
    *list = (struct warm_list){.file = file};
    uint64_t magic, version;
    if (fseek(file, 0, SEEK_SET) || !get_word(list, &magic) || magic != MAGIC || !get_word(list, &version))
        return -EBADMSG;
    if (version > VERSION)
        return -EPROTONOSUPPORT;
    return version == VERSION ? 0 : -EBADMSG;
}

static bool has_sound_end(struct warm_list *list)
{
    uint64_t expected = list->checksum, checksum;
    return get_word(list, &checksum) && checksum == expected && fgetc(list->file) == EOF;
}

int warm_list_next(struct warm_list *list, struct cached_run *run)
{
    uint64_t word;
    if (!get_word(list, &word))
        return -EBADMSG;
    if (!word)
        return has_sound_end(list) ? 0 : -EBADMSG;
    uint64_t page = word % PAGES_END, count = word >> PAGE_BITS & MOST_RUN_PAGES;
    if (!count || page < list->end_page || page + count > PAGES_END)
        return -EBADMSG;
    list->end_page = page + count;
    *run = (struct cached_run){{page, page + count}, (enum heat)(word >> (PAGE_BITS + COUNT_BITS))};
    return 1;
}
