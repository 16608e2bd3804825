#include "store/stripe/label_search.h"

/* These bound the search, which costs a spinning drive a few seconds, once, when it joins a new stripe. */
enum { MAX_ROUND_SIZES = 1024, MAX_EXTENT_QUERIES = 256, READS_AT_ONCE = 16 };

/* Sets *end_bytes to an offset from which the store is known to hold only zeroes; its size, if it cannot tell. */
static int find_end_of_data(struct sync_store *store, uint64_t *end_bytes, struct failure *failure)
{
    uint64_t size_bytes = sync_store_source(store)->size_bytes;
    uint64_t offset = 0;
    *end_bytes = 0;
    for (unsigned query = 0; query < MAX_EXTENT_QUERIES && offset < size_bytes; query++) {
        struct extent extent;
        int error = sync_store_extent(store, offset, size_bytes - offset, &extent, failure);
        if (error)
            return error;
        if (!extent.length)
            break;
        offset += extent.length;
        if (!(extent.flags & EXTENT_ZERO))
            *end_bytes = offset;
    }
    if (offset < size_bytes)
        *end_bytes = size_bytes;
    return 0;
}

/* Tries `count` earlier sizes, from `first_bytes` on and `step_bytes` apart. Returns as label_search does. */
static int try_sizes(struct sync_store *store, uint64_t first_bytes, uint64_t step_bytes, size_t count,
                     struct label *label, struct failure *failure)
{
    _Alignas(LABEL_BLOCK_BYTES) uint8_t blocks[READS_AT_ONCE][LABEL_BLOCK_BYTES];
    struct sync_io reads[READS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        reads[i] = (struct sync_io){
            .io = {.op = STORE_READ, .offset = label_offset(first_bytes + i * step_bytes), .length = LABEL_BLOCK_BYTES},
            .buffer = blocks[i],
        };
    int error = sync_store_run_batch(store, reads, count, failure);
    if (error)
        return error;
    for (size_t i = 0; i < count; i++)
        if (label_decode(blocks[i], label) == LABEL_VALID && label->complete &&
            label_offset(label->member_bytes[label->index]) == reads[i].io.offset)
            return 1;
    return 0;
}

int label_search(struct sync_store *store, struct label *label, struct failure *failure)
{
    uint64_t end_bytes;
    int found = find_end_of_data(store, &end_bytes, failure);
    if (found || end_bytes < LABEL_BLOCK_BYTES)
        return found;
    found = try_sizes(store, end_bytes, 0, 1, label, failure);

    uint64_t step_bytes = MIB;
    while (end_bytes / step_bytes > MAX_ROUND_SIZES)
        step_bytes *= 2;
    uint64_t count = end_bytes / step_bytes;
    for (uint64_t done = 0; done < count && !found; done += READS_AT_ONCE)
        found = try_sizes(store, (done + 1) * step_bytes, step_bytes, MIN(count - done, READS_AT_ONCE), label, failure);
    return found;
}
