/* Keeps the state of each page of an overlay in shared memory. map.h has the layout. */
#include "store/overlay/map.h"

#include "store/overlay/overlay.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STATE_BITS = 2, STATE_MASK = 3, PAGES_PER_BYTE = 4 };
#define TABLE_BYTES (4 * KIB)
#define CHUNK_PAGES (TABLE_BYTES * PAGES_PER_BYTE)

/* A chunk's byte is an enum page_state, or this. */
enum { CHUNK_HAS_TABLE = PAGE_WRITTEN + 1 };

static uint64_t count_chunks(uint64_t size_bytes)
{
    return divide_up(size_bytes, CHUNK_PAGES * MAP_PAGE_BYTES);
}

static uint64_t tables_offset(uint64_t size_bytes)
{
    return round_up(count_chunks(size_bytes), TABLE_BYTES);
}

uint64_t overlay_map_bytes(uint64_t size_bytes)
{
    return tables_offset(size_bytes) + count_chunks(size_bytes) * TABLE_BYTES;
}

int overlay_create_map(uint64_t size_bytes, struct failure *failure)
{
    int fd = memfd_make("weir-overlay-map", overlay_map_bytes(size_bytes), NULL, 0);
    if (fd < 0)
        return fail(failure, EIO, "--overlay: cannot make the map of changed pages: %s", strerror(-fd));
    return fd;
}

/* Acquire: a table is filled in before its chunk's byte leads to it. */
static uint8_t load(const _Atomic uint8_t *byte)
{
    return atomic_load_explicit(byte, memory_order_acquire);
}

static void store(const struct map *map, _Atomic uint8_t *byte, uint8_t value)
{
    if (map->before_store)
        map->before_store(map->context);
    atomic_store_explicit(byte, value, memory_order_release);
}

static unsigned shift_of(uint64_t page)
{
    return page % PAGES_PER_BYTE * STATE_BITS;
}

static uint64_t chunk_end(const struct map *map, uint64_t page)
{
    return MIN(round_down(page, CHUNK_PAGES) + CHUNK_PAGES, map->page_count);
}

enum page_state map_get(const struct map *map, uint64_t page)
{
    ASSERT_SLOW(page < map->page_count);
    uint8_t chunk = load(&map->chunks[page / CHUNK_PAGES]);
    return chunk == CHUNK_HAS_TABLE ? load(&map->tables[page / PAGES_PER_BYTE]) >> shift_of(page) & STATE_MASK : chunk;
}

uint64_t map_run_end(const struct map *map, uint64_t first, uint64_t end)
{
    enum page_state state = map_get(map, first);
    uint64_t page = first;
    while (page < end && map_get(map, page) == state)
        page = load(&map->chunks[page / CHUNK_PAGES]) == CHUNK_HAS_TABLE ? page + 1 : chunk_end(map, page);
    return MIN(page, end);
}

static uint64_t count_written(const struct map *map, uint64_t first, uint64_t end)
{
    uint64_t count = 0;
    for (uint64_t next; first < end; first = next) {
        next = map_run_end(map, first, end);
        count += map_get(map, first) == PAGE_WRITTEN ? next - first : 0;
    }
    return count;
}

int map_open(struct map *map, int fd, uint64_t size_bytes)
{
    void *bytes = mmap(NULL, overlay_map_bytes(size_bytes), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return -errno;
    map->chunks = bytes;
    map->tables = map->chunks + tables_offset(size_bytes);
    map->mapped_bytes = overlay_map_bytes(size_bytes);
    map->page_count = divide_up(size_bytes, MAP_PAGE_BYTES);
    map->written_pages = count_written(map, 0, map->page_count);
    return 0;
}

void map_close(struct map *map)
{
    if (map->chunks)
        munmap((void *)map->chunks, map->mapped_bytes);
}

static void set_whole_chunk(struct map *map, uint64_t chunk, enum page_state state)
{
    uint8_t old = load(&map->chunks[chunk]);
    if (old != state)
        store(map, &map->chunks[chunk], (uint8_t)state);
    /* This only saves memory. A table that stays is filled in afresh before its next use. */
    if (old == CHUNK_HAS_TABLE)
        (void)madvise((void *)&map->tables[chunk * TABLE_BYTES], TABLE_BYTES, MADV_REMOVE);
}

static void set_part_of_chunk(struct map *map, uint64_t first, uint64_t end, enum page_state state)
{
    uint64_t chunk = first / CHUNK_PAGES;
    uint8_t old = load(&map->chunks[chunk]);
    if (old == state)
        return;
    if (old != CHUNK_HAS_TABLE) {
        const uint8_t four_pages = old * 0x55;
        for (uint64_t at = 0; at < TABLE_BYTES; at++)
            atomic_store_explicit(&map->tables[chunk * TABLE_BYTES + at], four_pages, memory_order_relaxed);
        store(map, &map->chunks[chunk], CHUNK_HAS_TABLE);
    }
    for (uint64_t page = first; page < end; page++) {
        _Atomic uint8_t *byte = &map->tables[page / PAGES_PER_BYTE];
        unsigned others = load(byte) & ~((unsigned)STATE_MASK << shift_of(page));
        store(map, byte, (uint8_t)(others | state << shift_of(page)));
    }
}

void map_set(struct map *map, uint64_t first, uint64_t end, enum page_state state)
{
    ASSERT(first <= end && end <= map->page_count);
    uint64_t written_pages = map->written_pages - count_written(map, first, end);
    map->written_pages = written_pages + (state == PAGE_WRITTEN ? end - first : 0);
    for (uint64_t next; first < end; first = next) {
        next = MIN(chunk_end(map, first), end);
        if (first % CHUNK_PAGES == 0 && next == chunk_end(map, first))
            set_whole_chunk(map, first / CHUNK_PAGES, state);
        else
            set_part_of_chunk(map, first, next, state);
    }
}
