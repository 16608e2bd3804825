/*
 * Tracks which parts of the disk have live frames, so that the time to search a long range depends on the data in it
 * and not on its length. The index cannot tell, because it is a hash table.
 *
 * The disk is cut into *chunks* of 64 pages, and each chunk that has a frame has one node, which counts them. A table
 * holds a digital search tree of nodes for each *region* of the disk. In such a tree the bits of a chunk's number, from
 * the highest, choose the way down, and a node may sit anywhere on its own way. So no tree is deeper than a chunk's
 * number is long, and none is ever rebalanced.
 */
#include "core/cache/state.h"

#include <stdlib.h>

/* More regions make the trees shallower, and the table larger. */
enum { MAX_REGIONS = 16384 };

#define NO_KEY UINT32_MAX

struct chunk_node {
    uint32_t key; /* the chunk's number within its region */
    uint32_t frames;
    uint32_t children[2]; /* a free node's first child is the next free node */
};

bool occupancy_open(struct occupancy *occupancy, uint64_t disk_pages, uint32_t most_frames)
{
    uint64_t chunks = divide_up(disk_pages, CHUNK_PAGES);
    *occupancy = (struct occupancy){0};
    while (chunks >> occupancy->region_bits >= MAX_REGIONS)
        occupancy->region_bits++;
    occupancy->region_count = (uint32_t)(chunks >> occupancy->region_bits) + 1;
    occupancy->roots = calloc(occupancy->region_count, sizeof *occupancy->roots);
    occupancy->nodes = calloc(MIN(chunks, most_frames) + 1, sizeof *occupancy->nodes);
    return occupancy->roots && occupancy->nodes;
}

void occupancy_close(struct occupancy *occupancy)
{
    free(occupancy->roots);
    free(occupancy->nodes);
}

static uint32_t key_of(const struct occupancy *occupancy, uint64_t chunk)
{
    return (uint32_t)(chunk & ((UINT64_C(1) << occupancy->region_bits) - 1));
}

/* The link that leads to the chunk's node, or else the empty link where its node belongs. */
static uint32_t *find_link(const struct occupancy *occupancy, uint64_t chunk)
{
    uint32_t key = key_of(occupancy, chunk);
    uint32_t *link = &occupancy->roots[chunk >> occupancy->region_bits];
    for (unsigned bit = occupancy->region_bits; *link && occupancy->nodes[*link].key != key;)
        link = &occupancy->nodes[*link].children[key >> --bit & 1];
    return link;
}

static void add_frames(struct occupancy *occupancy, uint64_t chunk, uint32_t frames)
{
    uint32_t *link = find_link(occupancy, chunk);
    if (!*link) {
        *link = occupancy->first_free ? occupancy->first_free : ++occupancy->used_nodes;
        occupancy->first_free = occupancy->nodes[*link].children[0];
        occupancy->nodes[*link] = (struct chunk_node){.key = key_of(occupancy, chunk)};
    }
    occupancy->nodes[*link].frames += frames;
}

void occupancy_add(struct occupancy *occupancy, uint64_t page)
{
    add_frames(occupancy, page / CHUNK_PAGES, 1);
}

/* NOLINTNEXTLINE(misc-no-recursion): a tree is no deeper than a key is long */
static void copy_tree(struct occupancy *to, const struct occupancy *from, uint64_t region, uint32_t root)
{
    if (!root)
        return;
    const struct chunk_node *node = &from->nodes[root];
    add_frames(to, (region << from->region_bits) + node->key, node->frames);
    copy_tree(to, from, region, node->children[0]);
    copy_tree(to, from, region, node->children[1]);
}

bool occupancy_grow(struct occupancy *occupancy, uint64_t disk_pages, uint32_t most_frames)
{
    struct occupancy larger;
    if (!occupancy_open(&larger, disk_pages, most_frames)) {
        occupancy_close(&larger);
        return false;
    }
    for (uint32_t region = 0; region < occupancy->region_count; region++)
        copy_tree(&larger, occupancy, region, occupancy->roots[region]);
    occupancy_close(occupancy);
    *occupancy = larger;
    return true;
}

void occupancy_remove(struct occupancy *occupancy, uint64_t page)
{
    uint32_t *link = find_link(occupancy, page / CHUNK_PAGES);
    struct chunk_node *emptied = &occupancy->nodes[*link];
    if (--emptied->frames)
        return;
    /* Any leaf below the node came down the same way, so it can take the node's place. */
    struct chunk_node *leaf = emptied;
    while (leaf->children[0] || leaf->children[1]) {
        link = &leaf->children[leaf->children[0] ? 0 : 1];
        leaf = &occupancy->nodes[*link];
    }
    emptied->key = leaf->key;
    emptied->frames = leaf->frames;
    leaf->children[0] = occupancy->first_free;
    occupancy->first_free = *link;
    *link = 0;
}

/* The least key in the tree that is not below `from`, or NO_KEY. */
static uint32_t least_key_from(const struct occupancy *occupancy, uint32_t root, uint32_t from)
{
    uint32_t least = NO_KEY;
    uint32_t greater = 0; /* the deepest subtree beside the way down whose keys are all above `from` */
    unsigned bit = occupancy->region_bits;
    for (uint32_t at = root; at;) {
        const struct chunk_node *node = &occupancy->nodes[at];
        if (node->key == from)
            return from;
        if (node->key > from)
            least = MIN(least, node->key);
        unsigned side = from >> --bit & 1;
        if (side == 0 && node->children[1])
            greater = node->children[1];
        at = node->children[side];
    }
    for (uint32_t at = greater; at;) {
        const struct chunk_node *node = &occupancy->nodes[at];
        least = MIN(least, node->key);
        at = node->children[node->children[0] ? 0 : 1];
    }
    return least;
}

struct span occupancy_next(const struct occupancy *occupancy, struct span pages)
{
    for (uint64_t chunk = pages.start / CHUNK_PAGES; chunk * CHUNK_PAGES < pages.end;) {
        uint64_t region = chunk >> occupancy->region_bits;
        uint32_t key = least_key_from(occupancy, occupancy->roots[region], key_of(occupancy, chunk));
        if (key != NO_KEY) {
            uint64_t first_page = ((region << occupancy->region_bits) + key) * CHUNK_PAGES;
            return (struct span){clamp(first_page, pages.start, pages.end), MIN(first_page + CHUNK_PAGES, pages.end)};
        }
        chunk = (region + 1) << occupancy->region_bits;
    }
    return (struct span){pages.end, pages.end};
}
