/*
 * Reads as much of a disk as it takes to tell what it holds.
 *
 * Formats are recognised at a disk's two ends. libblkid reads only descriptors, so it is shown a sparse copy of those.
 * If both ends are blank, the rest is searched for data, at a cost that does not grow with the disk's size.
 */
#include "store/contents/contents.h"

#include "base/base.h"
#include "store/contents/formats.h"
#include "store/label/label.h"

#include <stdlib.h>
#include <unistd.h>

#define PAGE_BYTES (4 * KIB)
#define END_BYTES (3 * MIB)
#define SAMPLE_BYTES (256 * KIB)

/* These bound each of the search's two passes. A sample costs a seek, so a pass takes half a second on a slow drive. */
enum { SAMPLE_COUNT = 32, MAX_EXTENT_QUERIES = 128 };

struct examination {
    struct sync_store *const *members;
    const char *name; /* of the first member, for messages */
    const struct layout *layout;
    struct disk_copy copy;
    char *buffer; /* of END_BYTES */
    bool found_data;
    struct failure *failure;
};

struct range {
    uint64_t offset, length;
};

/* The head is empty if the tail is the whole disk. */
static void find_ends(uint64_t size_bytes, struct range *head, struct range *tail)
{
    uint64_t tail_offset = round_up(size_bytes - MIN(size_bytes, END_BYTES), PAGE_BYTES);
    *head = (struct range){0, MIN(tail_offset, END_BYTES)};
    *tail = (struct range){tail_offset, size_bytes - tail_offset};
}

/* A label from an interrupted first start stands for no data (see stripe.c), so it is read as zeroes. */
static void hide_incomplete_label(struct examination *examination, struct range range)
{
    uint64_t size_bytes = examination->copy.size_bytes;
    uint64_t at = label_offset(size_bytes) - range.offset;
    if (size_bytes < LABEL_BLOCK_BYTES || at >= range.length)
        return;
    struct label label;
    if (label_decode((uint8_t *)examination->buffer + at, &label) == LABEL_VALID && !label.complete)
        memset(examination->buffer + at, 0, LABEL_BYTES);
}

/* Reads a range of the disk into the buffer, and notes whether there is data in it. */
static int read_range(struct examination *examination, struct range range)
{
    for (uint64_t done = 0; done < range.length;) {
        struct place place = layout_locate(examination->layout, range.offset + done);
        uint64_t length = MIN(range.length - done, place.run_bytes);
        int error = sync_store_run(examination->members[place.member], STORE_READ, place.offset, length,
                                   examination->buffer + done, examination->failure);
        if (error)
            return error;
        done += length;
    }
    hide_incomplete_label(examination, range);
    examination->found_data |= !is_all_zero(examination->buffer, range.length);
    return 0;
}

static int copy_range(struct examination *examination, struct range range)
{
    int error = read_range(examination, range);
    if (!error && !is_all_zero(examination->buffer, range.length) &&
        pwrite(examination->copy.fd, examination->buffer, range.length, (off_t)range.offset) != (ssize_t)range.length)
        return fail_out_of_memory(examination->failure);
    return error;
}

static struct range sample_at(uint64_t offset, uint64_t size_bytes)
{
    offset = round_down(offset, PAGE_BYTES);
    return (struct range){offset, MIN(SAMPLE_BYTES, size_bytes - offset)};
}

static int copy_ends_and_clues(struct examination *examination)
{
    uint64_t size_bytes = examination->copy.size_bytes;
    struct range head, tail;
    find_ends(size_bytes, &head, &tail);
    int error = copy_range(examination, head);
    if (!error)
        error = copy_range(examination, tail);
    uint64_t clues[SIGNATURE_MAX_CLUES];
    unsigned clue_count = signature_list_clues(&examination->copy, clues);
    for (unsigned i = 0; i < clue_count && !error; i++)
        if (clues[i] < size_bytes)
            error = copy_range(examination, sample_at(clues[i], size_bytes));
    return error;
}

/*
 * Samples each extent of a member that the store does not know to be zero. Sets *all_seen if that left nothing unread,
 * as in a sparse file. A store that cannot tell its extents is no error.
 */
static int follow_extents(struct examination *examination, unsigned member, bool *all_seen)
{
    uint64_t member_bytes = examination->layout->member_bytes[member], offset = 0;
    uint64_t samples_left = divide_up(SAMPLE_COUNT, examination->layout->member_count);
    for (unsigned query = 0; query < MAX_EXTENT_QUERIES && offset < member_bytes && samples_left > 0; query++) {
        struct extent extent;
        int error = sync_store_extent(examination->members[member], offset, member_bytes - offset, &extent,
                                      examination->failure);
        if (error)
            return error;
        if (!extent.length)
            break;
        uint64_t end = offset + extent.length;
        if (!(extent.flags & EXTENT_ZERO)) {
            uint64_t disk_offset = layout_disk_offset(examination->layout, member, offset);
            struct range sample = sample_at(disk_offset, examination->copy.size_bytes);
            error = read_range(examination, sample);
            if (error || examination->found_data)
                return error;
            samples_left--;
            *all_seen &= end <= layout_bytes_before(examination->layout, member, sample.offset + sample.length);
        }
        offset = end;
    }
    *all_seen &= offset >= member_bytes;
    return 0;
}

static int search_for_data(struct examination *examination)
{
    bool all_seen = true;
    int error = 0;
    for (unsigned i = 0; i < examination->layout->member_count && !error && !examination->found_data; i++)
        error = follow_extents(examination, i, &all_seen);
    uint64_t size_bytes = examination->copy.size_bytes;
    for (unsigned i = 1; i < SAMPLE_COUNT && !all_seen && !error && !examination->found_data; i++)
        error = read_range(examination, sample_at(size_bytes / SAMPLE_COUNT * i, size_bytes));
    return error;
}

static int examine(struct examination *examination, journal_test *is_journal, struct signature *signature)
{
    int error = copy_ends_and_clues(examination);
    if (!error && !examination->found_data)
        error = search_for_data(examination);
    if (error)
        return error;
    if (!examination->found_data)
        *signature = (struct signature){SIGNATURE_BLANK, "", "nothing", SIGNATURE_MOST_SECTOR_BYTES};
    else if (signature_name_format(&examination->copy, is_journal, signature) < 0)
        return fail(examination->failure, EIO, "cannot tell what %s holds: libblkid failed", examination->name);
    return 0;
}

static int examine_members(struct sync_store *const *members, const struct layout *layout, journal_test *is_journal,
                           struct signature *signature, struct failure *failure)
{
    struct examination examination = {
        .members = members,
        .name = sync_store_source(members[0])->options.text,
        .layout = layout,
        .buffer = aligned_alloc(PAGE_BYTES, END_BYTES),
        .copy = {memfd_make("signatures", layout->size_bytes, NULL, 0), layout->size_bytes},
        .failure = failure,
    };
    int error;
    if (!examination.buffer)
        error = fail_out_of_memory(failure);
    else if (examination.copy.fd < 0)
        error = fail(failure, EIO, "cannot tell what %s holds: %s", examination.name, strerror(-examination.copy.fd));
    else
        error = examine(&examination, is_journal, signature);
    if (examination.copy.fd >= 0)
        close(examination.copy.fd);
    free(examination.buffer);
    return error;
}

int signature_of_sources(const struct source *sources, const struct layout *layout, uint64_t timeout_ns,
                         journal_test *is_journal, struct signature *signature, struct failure *failure)
{
    ASSERT(layout->member_count > 0);
    struct sync_store *members[LAYOUT_MAX_MEMBERS] = {0};
    int error = 0;
    for (unsigned i = 0; i < layout->member_count && !error; i++)
        error = sync_store_open(&sources[i], timeout_ns, &members[i], failure);
    if (!error)
        error = examine_members(members, layout, is_journal, signature, failure);
    for (unsigned i = 0; i < layout->member_count; i++)
        sync_store_close(members[i]);
    return error;
}

int signature_find(struct sync_store *store, journal_test *is_journal, struct signature *signature,
                   struct failure *failure)
{
    struct layout layout;
    layout_init(&layout, &sync_store_source(store)->size_bytes, 1, 0);
    return examine_members(&store, &layout, is_journal, signature, failure);
}

int signature_erase(struct sync_store *store, struct failure *failure)
{
    char *zeroes = aligned_alloc(PAGE_BYTES, END_BYTES);
    if (!zeroes)
        return fail_out_of_memory(failure);
    memset(zeroes, 0, END_BYTES);
    struct range head, tail;
    find_ends(sync_store_source(store)->size_bytes, &head, &tail);
    int error = head.length ? sync_store_run(store, STORE_WRITE, head.offset, head.length, zeroes, failure) : 0;
    if (!error)
        error = sync_store_run(store, STORE_WRITE, tail.offset, tail.length, zeroes, failure);
    free(zeroes);
    return error;
}
