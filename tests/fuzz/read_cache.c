/*
 * Any bytes as the start of a read cache's SSD. A load must read only inside the stores, and must leave an index that
 * can be saved and loaded again.
 */
#include "store/read_cache/read_cache.h"

#include <endian.h>
#include <unistd.h>
#include <xxhash.h>

enum {
    PAGE_BYTES = 4096,
    SEGMENT_PAGES = 2,
    SSD_BYTES = 16 * PAGE_BYTES,
    MEMBER_BYTES = 8 * PAGE_BYTES + 512,
    STAMP = 7,

    /* Places in the header. */
    COUNT_AT = 28,
    SAVE_ID_AT = 32,
    CHECKSUM_AT = 504,
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct machine {
    struct read_cache_stores stores;
    uint8_t ssd[SSD_BYTES];
};

/* The members hold zeroes. */
static int run(struct read_cache_stores *stores, unsigned store, enum store_op op, uint64_t offset, uint64_t length,
               void *buffer)
{
    uint8_t *ssd = CONTAINER_OF(stores, struct machine, stores)->ssd;
    if (op == STORE_FLUSH)
        return 0;
    if (store != READ_CACHE_SSD) {
        assert(op == STORE_READ && store < stores->member_count && offset + length <= MEMBER_BYTES);
        memset(buffer, 0, length);
        return 0;
    }
    assert(offset + length <= SSD_BYTES);
    memcpy(op == STORE_READ ? buffer : ssd + offset, op == STORE_READ ? ssd + offset : buffer, length);
    return 0;
}

static int load_and_save(struct machine *machine)
{
    int index_fd = read_cache_create_index(SSD_BYTES, SEGMENT_PAGES, 1);
    int finding = read_cache_load(index_fd, &machine->stores, STAMP);
    assert(finding >= 0 && read_cache_save(index_fd, &machine->stores, STAMP) == 0);
    close(index_fd);
    return finding;
}

static void put_checksum(uint8_t *at, uint64_t checksum)
{
    checksum = htole64(checksum);
    memcpy(at, &checksum, sizeof checksum);
}

/* No mutation would get past the checksums, so a good header gets the input's count, and the index its other bytes. */
static void lay_input_over_save(struct machine *machine, const uint8_t *data, size_t size)
{
    uint8_t *header = machine->ssd, *chunk = header + PAGE_BYTES, *records = chunk + sizeof(uint64_t);
    const size_t record_bytes = PAGE_BYTES - sizeof(uint64_t);
    uint64_t save_id;
    memcpy(&save_id, header + SAVE_ID_AT, sizeof save_id);
    header[COUNT_AT] = data[0];
    put_checksum(header + CHECKSUM_AT, XXH3_64bits(header, CHECKSUM_AT));
    memcpy(records, data + 1, MIN(size - 1, record_bytes));
    put_checksum(chunk, XXH3_64bits_withSeed(records, record_bytes, le64toh(save_id) + PAGE_BYTES));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    struct machine machine = {
        .stores = {run, 2, {MEMBER_BYTES, MEMBER_BYTES}, .head_bytes = PAGE_BYTES, .sample_pages = size % 4}};
    memcpy(machine.ssd, data, MIN(size, SSD_BYTES));
    load_and_save(&machine);
    lay_input_over_save(&machine, data, size);
    load_and_save(&machine);
    machine.stores.sample_pages = 0;
    assert(load_and_save(&machine) == READ_CACHE_WARM);
    return 0;
}
