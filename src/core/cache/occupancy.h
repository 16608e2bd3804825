/*
 * Which parts of the disk have live frames, so that a search of a long range costs time for the data in it and not for
 * its length. The index cannot tell, because it is a hash table.
 *
 * The disk is cut into *chunks* of 64 pages, and each chunk that has a frame has one node, which counts them. A table
 * holds a digital search tree of nodes for each *region* of the disk. In such a tree the bits of a chunk's number, from
 * the highest, choose the way down, and a node may sit anywhere on its own way. So no tree is deeper than a chunk's
 * number is long, and none is ever rebalanced.
 */
#pragma once

#include "core/cache/ranges.h"

enum { CHUNK_PAGES = 64 };

struct occupancy {
    uint32_t *roots;          /* by region; a node's number, or 0 */
    struct chunk_node *nodes; /* from number 1; only those that were ever used take memory */
    uint32_t used_nodes, first_free;
    unsigned region_bits; /* a region has 2 to this power of chunks */
};

/* Returns false when out of memory. Close it either way. */
bool occupancy_open(struct occupancy *occupancy, uint64_t disk_pages, uint32_t most_frames);
void occupancy_close(struct occupancy *occupancy);

/* The page has gained, or lost, a live frame. */
void occupancy_add(struct occupancy *occupancy, uint64_t page);
void occupancy_remove(struct occupancy *occupancy, uint64_t page);

/* The part of `pages` that lies in the first of its chunks to have a frame. If none has, it is empty, at their end. */
struct span occupancy_next(const struct occupancy *occupancy, struct span pages);
