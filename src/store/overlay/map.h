/*
 * The map of an overlay: where each page's bytes are.
 *
 *   one byte for each chunk | a table for each chunk, with two bits for each of its pages
 *
 * A *chunk* is as many pages as 4 KiB of table describe. A chunk's byte is the state of all its pages, or says that its
 * table must be consulted. So only chunks that are partly changed take memory, and trimming a terabyte takes 16 KiB.
 *
 * One thread changes the map. Any thread may ask for a page that is not being changed. The map makes sense after each
 * single write to it, so a worker may die anywhere.
 */
#pragma once

#include "base/base.h"

#define MAP_PAGE_BYTES (4 * KIB)

enum page_state { PAGE_BASE, PAGE_ZERO, PAGE_WRITTEN };

struct map {
    _Atomic uint8_t *chunks; /* the start of the mapping */
    _Atomic uint8_t *tables;
    uint64_t page_count, mapped_bytes;
    _Atomic uint64_t written_pages; /* any thread may read it */

    void (*before_store)(void *context); /* optional */
    void *context;
};

/* `map` is zeroed, apart from its last two fields. Returns 0 or a negative errno. */
int map_open(struct map *map, int fd, uint64_t size_bytes);

/* The map may be zeroed. */
void map_close(struct map *map);

enum page_state map_get(const struct map *map, uint64_t page);

/* The first page after `first`, and at most `end`, whose state differs from that of `first`. */
uint64_t map_run_end(const struct map *map, uint64_t first, uint64_t end);

/* Sets the pages from `first` up to but not including `end`. */
void map_set(struct map *map, uint64_t first, uint64_t end, enum page_state state);
